"""attnlab sweep"""

import argparse
import contextlib
import logging
import signal
from collections.abc import Iterator
from pathlib import Path

import jax

from attnlab.cli.arms import Arm, Sweep, expand
from attnlab.cli.config import read_configs
from attnlab.cli.flags import default_workdir, flag_statements
from attnlab.cli.jobs import Job, run_jobs
from attnlab.errors import InputError
from attnlab.reports.sweep import Outcome, write_report
from attnlab.reports.tables import Table
from attnlab.storage.runs import Run
from attnlab.training.plan import Plan

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> int:
    jax.config.update("jax_platforms", "cpu")  # this process only checks and reports; accelerators are the jobs'
    sweep, arms = expand(read_configs(options.config), flag_statements(options))
    workdir = Path(options.workdir or default_workdir(options)).expanduser()
    # Each job chooses the type that suits its device. But once one arm has begun, the others follow it, to be fair.
    stored = (Run(workdir / arm.folder).dtype() for arm in arms if arm.experiment.model.dtype == "auto")
    dtype = next((each for each in stored if each != "auto"), "auto")
    jobs = [_job(sweep, arm, workdir, dtype) for arm in arms]
    rows = [
        [arm.name, arm.seed, _check(arm, job), _state(job), str(workdir / arm.folder)]
        for arm, job in zip(arms, jobs, strict=True)
    ]
    listing = Table(f"{len(arms)} runs", ["arm", "seed", "parameters", "state", "folder"], rows).text()
    if options.dry_run:
        print(listing)
        return 0
    logger.info("%s\n", listing)
    pending, failures = [index for index, job in enumerate(jobs) if job.result() is None], {}
    ended = run_jobs([jobs[index] for index in pending], workdir / "logs", sweep.slurm if options.slurm else None)
    with _interrupted_by_sigterm(), Run(workdir).locked(), contextlib.closing(ended):  # type: ignore[type-var]
        for count, (place, failure) in enumerate(ended, 1):
            index = pending[place]
            failures[index], result = failure, jobs[index].result()
            outcome = f"FAILED: {failure}" if result is None else f"{result['bits_per_byte']:.3f} bits per byte"
            logger.info("[%d/%d] %s, seed %d: %s", count, len(pending), arms[index].name, arms[index].seed, outcome)
        outcomes = [
            Outcome(arm.name, arm.settings, arm.seed, arm.folder, job.result(), failures.get(index))
            for index, (arm, job) in enumerate(zip(arms, jobs, strict=True))
        ]
        print(write_report(workdir, outcomes))
    logger.info("\nThe report: %s", workdir / "report.html")
    return int(any(outcome.result is None for outcome in outcomes))


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """As by Ctrl-C, so that the jobs are cancelled too."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _job(sweep: Sweep, arm: Arm, workdir: Path, dtype: str) -> Job:
    scoring = {
        "score_tokens": sweep.score_tokens,
        "sample_tokens": sweep.sample_tokens,
        "multiples": list(sweep.multiples),
    }
    files = [
        str(module.__file__) if "." not in module.__name__ and not hasattr(module, "__path__") else module.__name__
        for module in arm.config.modules
    ]
    return Job(workdir.resolve() / arm.folder, arm.config.text(), files, scoring, dtype)


def _check(arm: Arm, job: Job) -> int:
    """Everything that training would refuse, short of the devices. Gives the number of parameters."""
    if arm.experiment.training.checkpoint_folder:
        raise InputError("Training.checkpoint_folder is for one run, and a sweep's runs cannot share it.")
    try:
        plan, folder = Plan.of(arm.experiment.defaulting_to(job.dtype)), Run(job.folder)
        plan.require_same_run(folder)
    except InputError as error:
        raise InputError(f"Arm {arm.name}: {error}") from error
    if (step := folder.latest_step() or 0) > arm.experiment.training.steps:
        raise InputError(f"Arm {arm.name} has reached step {step}, past STEPS. Raise it, or choose another --workdir.")
    return plan.parameters


def _state(job: Job) -> str:
    step = Run(job.folder).latest_step()
    return "done" if job.result() else "new" if step is None else f"at step {step}"
