"""Interprets the flags that several commands share."""

import argparse
import re
from pathlib import Path

from attnlab.cli.gin_files import Binding, Statement, read_flag
from attnlab.cli.importing import import_module
from attnlab.data.folders import is_glob

_WILDCARD = re.compile(r"[*?]|\[.*?\]")


def flag_statements(options: argparse.Namespace) -> list[Statement]:
    """The gin statements that --import, --data, a training command's --model, and --set stand for, in that order."""
    statements: list[Statement] = [import_module(name) for name in options.imports]
    if sources := _sources(options):
        origin = " ".join(f"--data={source}" for source in sources)
        value = sources[0] if len(sources) == 1 else sources
        statements.append(Binding("", "Data", "source", value, origin, from_flag=True))
    if (start := getattr(options, "start_from", None)) is not None:
        statements.append(Binding("", "Training", "start_from", start, f"--model={start}", from_flag=True))
    statements += [read_flag(binding) for binding in options.set]
    return statements


def default_workdir(options: argparse.Namespace) -> Path:
    """The folder under runs/ that is named after the configs, the starting model and the data."""
    names = [Path(config).stem for config in options.config]
    names += [_short_name(path) for path in (options.start_from, *_sources(options)) if path]
    return Path("runs", "-".join(names))


def _short_name(name: str) -> str:
    """A path's stem. A glob is named after its last part that has more than wildcards and suffixes.

    So 'data/train-*.parquet' gives "train", and 'shards/**/*.jsonl.zst' gives "shards".
    """
    path = Path(name).resolve()
    if not is_glob(name):
        return path.stem
    for part in (path, *path.parents):
        before_suffixes = _WILDCARD.sub("", part.name).split(".")[0]
        if literal := before_suffixes.strip("-_ "):
            return literal
    return "data"


def _sources(options: argparse.Namespace) -> list[str]:
    """The values of --data, which `view` takes once and the other commands any number of times."""
    data = getattr(options, "data", None)
    return [data] if isinstance(data, str) else data or []
