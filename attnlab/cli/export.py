"""`attnlab export`: writes a model as a folder that transformers loads."""

import argparse
import logging
from pathlib import Path

from attnlab.cli.stored import open_stored
from attnlab.storage.hugging_face.export import export, require_empty
from attnlab.storage.hugging_face.writing_config import write_config

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> None:
    stored, model, config = open_stored(options)
    config.require_flags_read()
    # `export` makes these two checks too, but here they refuse before any weights are read.
    write_config(model)
    require_empty(Path(options.out).expanduser())
    architecture = export(stored.model(model), stored.tokenizer(), options.out)
    logger.info("Wrote %s, a %s.", options.out, architecture)
