"""attnlab sweep"""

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


def run(options: argparse.Namespace) -> int:
    jax.config.update("jax_platforms", "cpu")  # this process only checks and reports; accelerators are the jobs'
    workdir = Path(options.workdir or default_workdir(options)).expanduser()
    flags = flag_statements(options)  # first, so that a config's `import` finds the file that --import names
    sweep, arms = expand(read_configs(options.config), flags, workdir)
    require_free_folder(workdir)
    runs = [Run(workdir.resolve() / arm.folder) for arm in arms]
    kept = kept_settings([arm.experiment for arm in arms], runs)
    sizes = [_check(arm, run, kept) for arm, run in zip(arms, runs, strict=True)]
    scoring = _scoring(sweep, arms, sizes)
    results = [current_result(run, arm.experiment, scoring) for arm, run in zip(arms, runs, strict=True)]
    rows = [
        [arm.name, arm.seed, size.parameters, _state(arm, run, result), str(workdir / arm.folder)]
        for arm, size, run, result in zip(arms, sizes, runs, results, strict=True)
    ]
    header = ["arm", "seed", "parameters", "state", "folder"]
    listing = Table(f"{len(arms)} runs", header, rows, _foreseen_groups(arms, runs)).text()
    if options.dry_run:
        print(listing)
        return 0
    logger.info("%s\n", listing)

    pending = [index for index, result in enumerate(results) if result is None]
    jobs = [_job(arms[index], runs[index], scoring, kept) for index in pending]
    failures = {}
    ended = run_jobs(jobs, workdir / "logs", sweep.slurm if options.slurm else None)
    with _interrupted_by_sigterm(), Run(workdir).locked(), contextlib.closing(ended):  # type: ignore[type-var]
        for count, (place, failure) in enumerate(ended, 1):
            index = pending[place]
            if failure is None and (result := read_result(runs[index])):
                results[index] = result
                outcome = f"{result['bits_per_byte']:.3f} bits per byte"
            else:
                failures[index] = failure or f"It left no {result_file(runs[index])}."
                outcome = f"FAILED: {failures[index]}"
            logger.info("[%d/%d] %s, seed %d: %s", count, len(pending), arms[index].name, arms[index].seed, outcome)
        outcomes = [_outcome(arm, results[index], failures.get(index)) for index, arm in enumerate(arms)]
        print(write_report(workdir, outcomes))
    logger.info("\nThe report: %s", workdir / "report.html")
    return int(bool(failures))


@dataclasses.dataclass(frozen=True)
class _Sizes:
    parameters: int
    validation_rows: int


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """As by Ctrl-C, so that the jobs are cancelled too."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check(arm: Arm, run: Run, kept: KeptSettings) -> _Sizes:
    """Everything that training would refuse, short of the devices."""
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
    return _Sizes(plan.parameters, len(plan.validation_rows))


def _scoring(sweep: Sweep, arms: Sequence[Arm], sizes: Sequence[_Sizes]) -> Scoring:
    multiples = tuple(sorted(set(sweep.multiples))) if arms[0].experiment.model.shape == "decoder" else ()
    contexts = tuple(sorted({multiple * arm.experiment.objective.seq_len for multiple in multiples for arm in arms}))
    if len({size.validation_rows for size in sizes}) > 1:
        # The arms pack the text differently, as a Linformer encoder does, so samples of rows would hold other targets.
        return Scoring(None, None, multiples, contexts)
    return Scoring(sweep.score_tokens, sweep.sample_tokens, multiples, contexts)


def _foreseen_groups(arms: Sequence[Arm], runs: Sequence[Run]) -> list[str]:
    """Says before any job starts if the runs will not all compare, as after a change of STEPS or of the base."""

    @functools.cache
    def present_base(name: str | None) -> dict[str, str] | None:
        return {"fingerprint": fingerprint(open_model(name).weights())} if name else None

    is_begun = [run.latest_step() is not None or result_file(run).exists() for run in runs]
    if not any(is_begun):
        return []
    conditions = []
    for arm, run, begun in zip(arms, runs, is_begun, strict=True):
        if begun:
            training = training_record(run, arm.experiment)
        else:
            base = present_base(arm.experiment.training.start_from)
            training = {"earlier_schedules": [], "base": base, "dtype": "auto"}
        conditions.append(training_conditions(arm.experiment, training))
    return [groups_in_words(conditions)] if disagreements(conditions) else []


def _job(arm: Arm, run: Run, scoring: Scoring, kept: KeptSettings) -> Job:
    modules = list(map(import_name, arm.config.modules))
    return Job(run.folder, arm.config.text(), modules, dataclasses.asdict(scoring), kept)


def _state(arm: Arm, run: Run, result: Result | None) -> str:
    if result:
        return "done"
    step = run.latest_step()
    return "new" if step is None else "to score" if step == arm.experiment.training.steps else f"at step {step}"


def _outcome(arm: Arm, result: Result | None, failure: str | None) -> Outcome:
    conditions = result_conditions(arm.experiment, result) if result else {}
    return Outcome(arm.name, arm.settings, arm.seed, arm.folder, result, conditions, failure)
