"""attnlab view"""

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
    stored, model, config = open_stored(options)
    data, text, target = config.override(Data()), options.text, options.target
    config.require_flags_read()
    if options.data is not None:
        source = Source(data, paired=False, held_out=True)
        has_tables = not source.files or any(source.format_of(path) != "text" for path in source.files)
        paired = has_tables and target is None and model.shape == "encoder_decoder"
        row = _read_row(Source(data, paired=True, held_out=True) if paired else source, options.document)
        text, target = row[0], "".join(row[1]) if paired else target
    title = f"Attention of {Path(stored.name).resolve().name}" + (
        f" on {Path(options.data).name}" if options.data else ""
    )
    page = view(
        stored.model(model), stored.tokenizer(), text, target, tokens=options.tokens, focus=options.focus, title=title
    )
    logger.info("Wrote %s (%.1f MB). Open it in a browser.", page.save(out), out.stat().st_size / 1e6)


def _read_row(source: Source, number: int) -> tuple[Document, ...]:
    if (row := next(itertools.islice(source.rows(), number - 1, None), None)) is None:
        raise InputError(f"{source.name} has fewer than {number} documents. Choose a lower --document.")
    return row
