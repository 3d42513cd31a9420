"""The flags that several commands share."""

import argparse
from pathlib import Path

from attnlab.cli.gin_files import Binding, Statement, read_flag
from attnlab.cli.importing import import_module


def flag_statements(options: argparse.Namespace) -> list[Statement]:
    """--import, --data and --set, and a trainer's --model, as the gin statements that they stand for."""
    given = []
    if sources := _sources(options):
        origin = " ".join(f"--data={source}" for source in sources)
        value = sources[0] if len(sources) == 1 else sources
        given.append(Binding("", "Data", "source", value, origin, from_flag=True))
    if (start := getattr(options, "start_from", None)) is not None:
        given.append(Binding("", "Training", "start_from", start, f"--model={start}", from_flag=True))
    return [*map(import_module, options.imports), *given, *map(read_flag, options.set)]


def default_workdir(options: argparse.Namespace) -> Path:
    names = [*options.config, *(Path(name).resolve() for name in (options.start_from, *_sources(options)) if name)]
    return Path("runs", "-".join(Path(name).stem for name in names))


def _sources(options: argparse.Namespace) -> list[str]:
    """The values of --data, which `view` takes once and the other commands any number of times."""
    data = getattr(options, "data", None)
    return [data] if isinstance(data, str) else data or []
