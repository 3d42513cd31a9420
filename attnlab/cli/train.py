"""`attnlab train`: trains or resumes a run, or with --dry-run shows what one of its steps needs."""

import argparse
import contextlib
import logging

import jax

from attnlab.cli.cluster import join_hosts, leaving_on_failure
from attnlab.cli.config import Config, read_configs
from attnlab.cli.flags import default_workdir, flag_statements
from attnlab.reports.tables import Table
from attnlab.sharding.hosts import is_leader
from attnlab.sharding.mesh import make_mesh
from attnlab.storage.runs import Run
from attnlab.training import resuming
from attnlab.training.compiling import CompiledStep, advice_on_memory
from attnlab.training.experiment import Experiment
from attnlab.training.loop import train
from attnlab.training.plan import Plan
from attnlab.training.signals import Stopped

logger = logging.getLogger(__name__)


@leaving_on_failure()
def run(options: argparse.Namespace) -> int:
    join_hosts(options)
    # A dry run looks at a folder only if it is given one, so that it can try settings which no stored run has.
    workdir = options.workdir or (None if options.dry_run else default_workdir(options))
    flags = flag_statements(options)  # first, so that a config's `import` finds the file that --import names
    config = Config([*read_configs(options.config), *flags], workdir=workdir)
    experiment = config.experiment()
    config.require_flags_read()
    if workdir is None or options.dry_run:
        _dry_run(experiment, options.workdir)
        return 0
    try:
        train(experiment, workdir, config.text(), options.profile)
    except Stopped as stop:
        logger.info("%s", stop)
        return 128 + stop.signal_number
    logger.info("Watch it:  tensorboard --logdir=%s\nScore it:  attnlab eval --model=%s", workdir, workdir)
    return 0


def _dry_run(experiment: Experiment, workdir: str | None) -> None:
    """Compiles the step that training in `workdir` would take, and prints what it needs. It writes nothing there."""
    training = experiment.training.anchored()
    stored_run = Run.at(workdir, training.checkpoint_folder) if workdir else None
    plan = Plan.of(experiment, stored_run)
    if stored_run:
        plan = resuming.require_same_run(plan, stored_run)
    with advice_on_memory(), resuming.backend_policy(stored_run) if stored_run else contextlib.nullcontext():
        summary = CompiledStep(plan, make_mesh(training.mesh, experiment.work)).summary()
    if is_leader():
        print(Table(f"A step on {jax.devices()[0].device_kind}", ["", "value"], [*summary.items()]).text())
