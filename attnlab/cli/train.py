"""attnlab train"""

import argparse
import logging

import jax

from attnlab.cli.cluster import join_hosts, leaving_on_failure
from attnlab.cli.config import Config, read_configs
from attnlab.cli.flags import default_workdir, flag_statements
from attnlab.reports.tables import Table
from attnlab.sharding.hosts import is_leader
from attnlab.sharding.mesh import make_mesh
from attnlab.training.compiling import CompiledStep, advice_on_memory
from attnlab.training.loop import train
from attnlab.training.plan import Plan
from attnlab.training.signals import Stopped

logger = logging.getLogger(__name__)


@leaving_on_failure()
def run(options: argparse.Namespace) -> int:
    join_hosts(options)
    workdir = options.workdir or default_workdir(options)
    flags = flag_statements(options)  # first, so that a config's `import` finds the file that --import names
    config = Config([*read_configs(options.config), *flags], workdir=None if options.dry_run else workdir)
    experiment = config.experiment()
    config.require_flags_read()
    if options.dry_run:
        with advice_on_memory():
            summary = CompiledStep(Plan.of(experiment), make_mesh(experiment.training.mesh, experiment.work)).summary()
        if is_leader():
            print(Table(f"A step on {jax.devices()[0].device_kind}", ["", "value"], [*summary.items()]).text())
        return 0
    try:
        train(experiment, workdir, config.text(), options.profile)
    except Stopped as stop:
        logger.info("%s", stop)
        return 128 + stop.signal_number
    logger.info("Watch it:  tensorboard --logdir=%s\nScore it:  attnlab eval --model=%s", workdir, workdir)
    return 0
