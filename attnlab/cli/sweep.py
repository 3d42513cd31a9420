"""The command `attnlab sweep`, which trains and scores a grid of configs, and reports on them."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from attnlab.cli.arms import Arm, Sweep, expand
from attnlab.cli.config import read_configs
from attnlab.cli.flags import default_workdir, flag_statements
from attnlab.cli.importing import import_name
from attnlab.cli.jobs import Job, run_jobs
from attnlab.errors import InputError
from attnlab.reports.comparability import (
    KeptSettings,
    disagreements,
    following,
    kept_settings,
    result_conditions,
    training_conditions,
    training_record,
)
from attnlab.reports.sweep import Outcome, groups_in_words, require_free_folder, write_report
from attnlab.reports.sweep_results import Result, Scoring, current_result, read_result, result_file
from attnlab.reports.tables import Table
from attnlab.storage.runs import Run, fingerprint, open_model
from attnlab.training.plan import Plan
from attnlab.training.resuming import require_same_run

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Cell:
    """One run of the sweep, and what is known of it so far."""

    arm: Arm
    run: Run
    parameters: int
    validation_rows: int
    result: Result | None = None
    failure: str | None = None


def run(options: argparse.Namespace) -> int:
    jax.config.update("jax_platforms", "cpu")  # this process only checks and reports; accelerators are the jobs'
    workdir = Path(options.workdir or default_workdir(options)).expanduser()
    flags = flag_statements(options)  # first, so that a config's `import` finds the file that --import names
    sweep, arms = expand(read_configs(options.config), flags, workdir)
    require_free_folder(workdir)

    runs = [Run(workdir.resolve() / arm.folder) for arm in arms]
    kept = kept_settings([arm.experiment for arm in arms], runs)
    cells = [_checked_cell(arm, run, kept) for arm, run in zip(arms, runs, strict=True)]
    scoring = _scoring(sweep, cells)
    for cell in cells:
        cell.result = current_result(cell.run, cell.arm.experiment, scoring)
    if options.dry_run:
        print(_listing(cells, workdir))
        return 0
    logger.info("%s\n", _listing(cells, workdir))

    pending = [cell for cell in cells if cell.result is None]
    jobs = [_job(cell, scoring, kept) for cell in pending]
    endings = run_jobs(jobs, workdir / "logs", sweep.slurm if options.slurm else None)
    with _interrupted_by_sigterm(), Run(workdir).locked(), contextlib.closing(endings):  # type: ignore[type-var]
        for count, (index, failure) in enumerate(endings, start=1):
            cell = pending[index]
            if failure is None and (result := read_result(cell.run)):
                cell.result = result
                ending = f"{result['bits_per_byte']:.3f} bits per byte"
            else:
                cell.failure = failure or f"It left no {result_file(cell.run)}."
                ending = f"FAILED: {cell.failure}"
            logger.info("[%d/%d] %s, seed %d: %s", count, len(pending), cell.arm.name, cell.arm.seed, ending)
        print(write_report(workdir, [_outcome(cell) for cell in cells]))
    logger.info("\nThe report: %s", workdir / "report.html")
    return 1 if any(cell.failure for cell in cells) else 0


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C does, so that the jobs are cancelled too."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _checked_cell(arm: Arm, run: Run, kept: KeptSettings) -> _Cell:
    """Refuses whatever training would refuse, except for what depends on the devices."""
    if arm.experiment.training.checkpoint_folder:
        raise InputError("Training.checkpoint_folder is for one run, and a sweep's runs cannot share it.")
    if result_file(run).exists() and not run.manifest_file.exists():
        raise InputError(f"{run.folder} has a {result_file(run).name} and is no attnlab run. Choose another --workdir.")
    try:
        plan = Plan.of(arm.experiment if run.begun() else following(arm.experiment, kept), run)
        require_same_run(plan, run)
    except InputError as error:
        raise InputError(f"Arm {arm.name}: {error}") from error
    if (step := run.latest_step() or 0) > arm.experiment.training.steps:
        raise InputError(f"Arm {arm.name} has reached step {step}, past STEPS. Raise it, or choose another --workdir.")
    return _Cell(arm, run, plan.parameters, len(plan.validation_rows))


def _scoring(sweep: Sweep, cells: Sequence[_Cell]) -> Scoring:
    experiments = [cell.arm.experiment for cell in cells]
    multiples = tuple(sorted(set(sweep.multiples))) if experiments[0].model.shape == "decoder" else ()
    lengths = {experiment.objective.seq_len for experiment in experiments}
    contexts = tuple(sorted({multiple * length for multiple in multiples for length in lengths}))
    if len({cell.validation_rows for cell in cells}) > 1:
        # The arms pack the text differently, as a Linformer encoder does, so samples of rows would hold other targets.
        return Scoring(score_tokens=None, sample_tokens=None, multiples=multiples, contexts=contexts)
    return Scoring(sweep.score_tokens, sweep.sample_tokens, multiples, contexts)


def _listing(cells: Sequence[_Cell], workdir: Path) -> str:
    """The table of runs that is shown before any job starts."""
    header = ["arm", "seed", "parameters", "state", "folder"]
    rows = [
        [cell.arm.name, cell.arm.seed, cell.parameters, _state(cell), str(workdir / cell.arm.folder)] for cell in cells
    ]
    return Table(f"{len(cells)} runs", header, rows, _foreseen_groups(cells)).text()


def _state(cell: _Cell) -> str:
    if cell.result:
        return "done"
    step = cell.run.latest_step()
    if step is None:
        return "new"
    return "to score" if step == cell.arm.experiment.training.steps else f"at step {step}"


def _foreseen_groups(cells: Sequence[_Cell]) -> list[str]:
    """A warning if the runs will not all compare, as after a change of STEPS or of the base."""

    @functools.cache
    def present_base(name: str | None) -> dict[str, str] | None:
        return {"fingerprint": fingerprint(open_model(name).weights())} if name else None

    def has_begun(cell: _Cell) -> bool:
        return cell.run.latest_step() is not None or result_file(cell.run).exists()

    if not any(map(has_begun, cells)):
        return []
    conditions = []
    for cell in cells:
        experiment = cell.arm.experiment
        if has_begun(cell):
            training = training_record(cell.run, experiment)
        else:
            training = {"earlier_schedules": [], "base": present_base(experiment.training.start_from), "dtype": "auto"}
        conditions.append(training_conditions(experiment, training))
    return [groups_in_words(conditions)] if disagreements(conditions) else []


def _job(cell: _Cell, scoring: Scoring, kept: KeptSettings) -> Job:
    """The job runs in another process, so it is given the config as text, and the user's modules by name."""
    config = cell.arm.config
    modules = [import_name(module) for module in config.modules]
    return Job(cell.run.folder, config.text(), modules, dataclasses.asdict(scoring), kept)


def _outcome(cell: _Cell) -> Outcome:
    arm = cell.arm
    conditions = result_conditions(arm.experiment, cell.result) if cell.result else {}
    return Outcome(arm.name, arm.settings, arm.seed, arm.folder, cell.result, conditions, cell.failure)
