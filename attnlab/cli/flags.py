"""The flags that several commands share."""

import argparse
from pathlib import Path

from attnlab.cli.gin_files import Binding, Statement, import_module, read_flag


def flag_statements(options: argparse.Namespace) -> list[Statement]:
    """--import, --data and --set, as the gin statements that they stand for."""
    data = [] if options.data is None else [Binding("", "Data", "source", options.data, f"--data={options.data}", True)]
    return [*map(import_module, options.imports), *data, *map(read_flag, options.set)]


def default_workdir(options: argparse.Namespace) -> Path:
    names = [*options.config, *([Path(options.data).resolve()] if options.data else [])]
    return Path("runs", "-".join(Path(name).stem for name in names))
