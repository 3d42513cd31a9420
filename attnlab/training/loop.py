"""`train`, which starts or resumes a run in its folder, and the loop over steps."""

import contextlib
import functools
import logging
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from attnlab.attention import selection
from attnlab.attention.devices import current_device
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.loading import corpora_of
from attnlab.models.stacking import LayerStacking
from attnlab.sharding import hosts
from attnlab.sharding.mesh import make_mesh
from attnlab.sharding.placement import place_batch
from attnlab.storage import checkpoints
from attnlab.storage.runs import OPTIMIZER, WEIGHTS, Run
from attnlab.training import resuming
from attnlab.training.base import report_changes
from attnlab.training.callbacks import Callbacks
from attnlab.training.compiling import CompiledStep, advice_on_memory
from attnlab.training.display import Display
from attnlab.training.experiment import Experiment
from attnlab.training.metrics_writer import MetricsWriter
from attnlab.training.plan import Plan
from attnlab.training.reporting import Reporter, finite_scalars
from attnlab.training.signals import Stopped, stop_requests
from attnlab.training.step import State

logger = logging.getLogger(__name__)

WARM_UP_STEPS = 2  # before profiling starts
PROFILED_STEPS = 5


class Progress(NamedTuple):
    state: State
    step: int  # the number of steps that have been taken
    stopped: bool = False  # whether a request to stop has ended training


def train_loop(
    compiled: CompiledStep,
    reporter: Reporter,
    saver: checkpoints.Saver,
    should_stop: Callable[[], bool],
    progress: Progress,
    until: int,
) -> Progress:
    """Trains up to step `until`, and logs, validates and saves as each falls due. Stopping sooner saves too."""
    plan = compiled.plan
    training = plan.experiment.training
    stacking = compiled.spec.stacking
    state, step, stopped = progress
    unreported = None  # the metrics of the last step
    reporter.restart_clock(step)

    while step < min(until, training.steps) and not stopped:
        train_step = compiled.logged if training.logs_at(step + 1) else compiled.unlogged
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            batch = place_batch(compiled.mesh, training.batch_size, functools.partial(plan.batch, step))
            state, metrics = train_step(state, batch, np.int32(training.seed), np.int32(step))
        if unreported is not None:  # Reporting runs one step behind, so that the device always has work queued.
            reporter.report(step, unreported)
        unreported = metrics
        step += 1

        stopped = should_stop()
        validating = training.validates_at(step)
        saving = stopped or training.saves_at(step)
        if validating or saving or step == until:
            finite_scalars(metrics, step)  # weights that have diverged are never saved
            # A step is logged before it is saved, so that a resumed run lacks no line. The slow pictures come last.
            try:
                scores = reporter.report(step, metrics, state.all_weights if validating else None)
            except Exception:
                # The weights are sound, whatever went wrong in scoring or logging them.
                _save(saver, step, state, stacking)
                raise
            if saving:
                state = _save(saver, step, state, stacking)
            if scores is not None:
                reporter.draw(step, state.all_weights, scores)
            unreported = None
            reporter.restart_clock(step)
        saver.check()
    return Progress(state, step, stopped)


def _save(saver: checkpoints.Saver, step: int, state: State, stacking: LayerStacking) -> State:
    """Starts to write a checkpoint. Returns the state again, as its arrays are given up to save memory."""
    items = stacking.unstack({WEIGHTS: state.weights, OPTIMIZER: state.optimizer}, consume=True)
    saver.save(step, items)  # it has copied them to the host by the time that it returns
    items = stacking.stack(items, consume=True)
    return State(items[WEIGHTS], items[OPTIMIZER], state.frozen)


def train(experiment: Experiment, workdir: str | os.PathLike, config: str | None = None, profile: bool = False) -> None:
    """Trains in `workdir`, from its newest checkpoint if it has one.

    Args:
        config: a text to save there as config.gin.
        profile: whether to trace a few steps after the first two.
    """
    training = experiment.training.anchored()
    mesh = make_mesh(training.mesh, experiment.work)
    selection.require_device(experiment.model.backend, current_device())
    run = Run.at(workdir, training.checkpoint_folder)
    step_when_planned = run.latest_step()
    plan = resuming.require_same_run(Plan.of(experiment, run), run)

    with run.locked() if hosts.is_leader() else contextlib.nullcontext(), advice_on_memory():
        if not step_when_planned or run.latest_step() != step_when_planned:
            plan = resuming.require_same_run(plan, run)  # another process may have trained here before the lock
        resuming.follow_base(plan, run, config)
        step = resuming.starting_step(run, training.steps)
        if step >= training.steps:
            logger.info("%s has reached step %d. Raise STEPS to go on.", run.folder, step)
            return
        _log_start(plan, run, step, mesh.size)

        with jax.set_mesh(mesh), Display(step, training.steps) as display, resuming.backend_policy(run) as policy:
            compiled = CompiledStep(plan, mesh)
            compiled.require_memory()
            _log_backends(compiled)
            state, step, base_record = resuming.load_state(compiled, run, step)
            manifest = resuming.prepare_folder(plan, run, step, base_record, policy.record(), config)
            if base_record and plan.experiment.freezes_base:
                run.keep_base(base_record, state.frozen)
            state = compiled.spec.stacking.stack(state, consume=True)
            _run_steps(compiled, run, manifest, config, display, Progress(state, step), profile)


def _run_steps(
    compiled: CompiledStep,
    run: Run,
    manifest: dict[str, Any],
    config: str | None,
    display: Display,
    progress: Progress,
    profile: bool,
) -> None:
    """Runs the loop with its logs and checkpoints open. It raises `Stopped` if a signal asked it to stop."""
    training = compiled.plan.experiment.training
    any_host = hosts.AnyHost(compiled.mesh)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(stop_requests())
        writer = callbacks = None
        if hosts.is_leader():
            writer = stack.enter_context(MetricsWriter(run, progress.step, config))
            callbacks = stack.enter_context(Callbacks(training.callbacks, run.folder, progress.step, manifest))
        reporter = Reporter(compiled, display, writer, callbacks)

        # The saver closes first, so that the last checkpoint is whole when the callbacks hear of the end.
        with checkpoints.Saver(run.checkpoints, training.keep_checkpoints, manifest["protected_steps"]) as saver:
            run_until = functools.partial(train_loop, compiled, reporter, saver, lambda: any_host(bool(signals)))
            if profile:
                progress = run_until(progress, min(progress.step + WARM_UP_STEPS, training.steps - 1))
                with _traced(run) if hosts.is_leader() else contextlib.nullcontext():
                    progress = run_until(progress, progress.step + PROFILED_STEPS)
            progress = run_until(progress, training.steps)
        if signals or progress.stopped:  # a host that got no signal may have been stopped by another that did
            raise Stopped(progress.step, signals[0] if signals else signal.SIGTERM)


@contextlib.contextmanager
def _traced(run: Run) -> Iterator[None]:
    with jax.profiler.trace(run.profile, create_perfetto_trace=True):
        yield
    logger.info("Open %s at ui.perfetto.dev.", max(run.profile.rglob("perfetto_trace.json.gz")))


def _log_start(plan: Plan, run: Run, step: int, device_count: int) -> None:
    model = plan.experiment.model
    parameters = f"{plan.parameters:,}"
    logger.info("%s parameters on %d x %s, in %s.", parameters, device_count, current_device().name, model.dtype)
    if plan.start and not step:
        report_changes(plan.start, model)
    for use, text in (("Training", plan.splits.training), ("Validation", plan.splits.validation)):
        if text is not None:
            logger.info("%s text: %s.", use, _name_and_size(text))
    logger.info("%s %s.", f"Resuming from step {step} in" if step else "Training in", run.folder)


def _log_backends(compiled: CompiledStep) -> None:
    if compiled.backends:
        logger.info("Attention runs on %s.", "; and on ".join(map(str, compiled.backends)))
    else:
        logger.info("No layer reports an attention backend.")


def _name_and_size(text: Corpus | Pairs) -> str:
    sides = corpora_of(text)
    documents = len(sides[0].offsets) - 1
    tokens = sum(int(side.offsets[-1]) - documents for side in sides)  # without each document's start token
    unit = "pair" if isinstance(text, Pairs) else "document"
    plural = "" if documents == 1 else "s"
    return f"{sides[0].name}, with {tokens:,} tokens in {documents:,} {unit}{plural}"
