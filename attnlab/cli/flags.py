"""The flags that several commands share."""

import argparse
from pathlib import Path

from attnlab.cli.gin_files import Binding, Statement, import_module, read_flag


def flag_statements(options: argparse.Namespace) -> list[Statement]:
    """--import, --data and --set, and a trainer's --model, as the gin statements that they stand for."""
    shorthands = {("Data", "source", "--data"): "data", ("Training", "start_from", "--model"): "start_from"}
    given = [
        Binding("", kind, parameter, value, f"{flag}={value}", from_flag=True)
        for (kind, parameter, flag), name in shorthands.items()
        if (value := getattr(options, name, None)) is not None
    ]
    return [*map(import_module, options.imports), *given, *map(read_flag, options.set)]


def default_workdir(options: argparse.Namespace) -> Path:
    names = [*options.config, *(Path(name).resolve() for name in (options.start_from, options.data) if name)]
    return Path("runs", "-".join(Path(name).stem for name in names))
