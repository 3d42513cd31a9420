"""The command `attnlab view`, which writes a page that shows a stored model's attention."""

import argparse
import itertools
import logging
from pathlib import Path

from attnlab.cli.stored import open_stored
from attnlab.data.sources import Data, Document, Source
from attnlab.errors import InputError
from attnlab.reports.viewer import view

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> None:
    out = Path(options.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must name an .html file, not {options.out}.")
    stored, model_config, config = open_stored(options)
    data = config.override(Data())
    config.require_flags_read()

    title = f"Attention of {Path(stored.name).resolve().name}"
    if options.data is None:
        text, target = options.text, options.target
    else:
        text, target = _read_texts(data, options, reads_pairs=model_config.shape == "encoder_decoder")
        title += f" on {Path(options.data).name}"
    model = stored.model(model_config)
    page = view(model, stored.tokenizer(), text, target, tokens=options.tokens, focus=options.focus, title=title)
    page.save(out)
    logger.info("Wrote %s (%.1f MB). Open it in a browser.", out, out.stat().st_size / 1e6)


def _read_texts(data: Data, options: argparse.Namespace, reads_pairs: bool) -> tuple[Document, str | None]:
    """The chosen document, and its target. That is the one in its row of a table, unless --target gives another."""
    source = Source(data, paired=False, held_out=True)
    has_tables = not source.files or any(source.format_of(path) != "text" for path in source.files)
    if reads_pairs and has_tables and options.target is None:
        text, target = _read_row(Source(data, paired=True, held_out=True), options.document)
        return text, "".join(target)
    [text] = _read_row(source, options.document)
    return text, options.target


def _read_row(source: Source, number: int) -> tuple[Document, ...]:
    """The row with that number, counting from 1."""
    row = next(itertools.islice(source.rows(), number - 1, None), None)
    if row is None:
        raise InputError(f"{source.name} has fewer than {number} documents. Choose a lower --document.")
    return row
