"""Opens a run for the commands that read one."""

import argparse
from pathlib import Path

from attnlab.cli.gin_files import import_module
from attnlab.storage.runs import Run


def open_run(options: argparse.Namespace) -> Run:
    for module in options.imports:
        import_module(module)
    return Run(Path(options.model).expanduser())
