"""attnlab train"""

import argparse
import logging

from attnlab.cli.config import Config, read_configs
from attnlab.cli.flags import default_workdir, flag_statements
from attnlab.training.loop import train
from attnlab.training.signals import Stopped

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> int:
    config = Config([*read_configs(options.config), *flag_statements(options)])
    experiment, workdir = config.experiment(), options.workdir or default_workdir(options)
    config.require_flags_read()
    try:
        train(experiment, workdir, config.text(), options.profile)
    except Stopped as stop:
        logger.info("%s", stop)
        return 128 + stop.signal_number
    logger.info("Watch it:  tensorboard --logdir=%s\nScore it:  attnlab eval --model=%s", workdir, workdir)
    return 0
