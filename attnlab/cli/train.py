"""attnlab train"""

import argparse
import logging
from pathlib import Path

from attnlab.cli.config import Config
from attnlab.cli.gin_files import Binding, import_module, read_flag
from attnlab.training.loop import train
from attnlab.training.signals import Stopped

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> int:
    config = Config(options.config, flag_bindings(options), map(import_module, options.imports))
    experiment, workdir = config.experiment(), options.workdir or default_workdir(options)
    try:
        train(experiment, workdir, config.text())
    except Stopped as stop:
        logger.info("%s", stop)
        return 128 + stop.signal_number
    logger.info("Watch it:  tensorboard --logdir=%s\nScore it:  attnlab eval --model=%s", workdir, workdir)
    return 0


def flag_bindings(options: argparse.Namespace) -> list[Binding]:
    data = [] if options.data is None else [Binding("", "Data", "source", options.data, f"--data={options.data}", True)]
    return [*data, *map(read_flag, options.set)]


def default_workdir(options: argparse.Namespace) -> Path:
    names = [*options.config, *([Path(options.data).resolve()] if options.data else [])]
    return Path("runs", "-".join(Path(name).stem for name in names))
