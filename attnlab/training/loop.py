"""The training loop."""

import contextlib
import functools
import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from attnlab.attention import selection
from attnlab.attention.devices import current_device
from attnlab.data.batches import Batch, evaluation_batches
from attnlab.errors import InputError
from attnlab.evaluation.heads import head_means
from attnlab.evaluation.maps import MapDrawer
from attnlab.evaluation.scores import Scorer
from attnlab.sharding import hosts
from attnlab.sharding.mesh import make_mesh
from attnlab.sharding.placement import place_batch, place_weights
from attnlab.storage import checkpoints
from attnlab.storage.runs import OPTIMIZER, WEIGHTS, Run
from attnlab.training import throughput
from attnlab.training.compiling import CompiledStep, advice_on_memory
from attnlab.training.display import Display
from attnlab.training.experiment import Experiment
from attnlab.training.plan import Plan
from attnlab.training.records import Records
from attnlab.training.signals import Stopped, stop_requests
from attnlab.training.start import read_start
from attnlab.training.step import Metrics, State

logger = logging.getLogger(__name__)

PROFILED_STEPS = 5
_SUMS = ("heads", "pairs")  # the metrics that are not logged as they are


def train(experiment: Experiment, workdir: str | os.PathLike, config: str | None = None, profile: bool = False) -> None:
    """Trains in `workdir`, from its newest checkpoint if it has one. `config` is saved there as config.gin.

    With `profile`, a few steps after the first are traced.
    """
    training, device = experiment.training.anchored(), current_device()
    mesh = make_mesh(training.mesh, experiment.work)
    selection.require_device(experiment.model.backend, device)
    run = Run(Path(workdir).expanduser(), checkpoint_folder=training.checkpoint_folder)
    plan = Plan.of(experiment.continuing(run.begun()))
    plan.require_same_run(run)
    with run.locked() if hosts.is_leader() else contextlib.nullcontext(), advice_on_memory():
        plan.require_same_run(run)  # again, now that no other process can change the answer
        if (step := _starting_step(run, training.steps)) >= training.steps:
            logger.info("%s has reached step %d. Raise STEPS to go on.", run.folder, step)
            return
        size, dtype = f"{plan.parameters:,}", plan.experiment.model.dtype
        logger.info("%s parameters on %d x %s, in %s.", size, mesh.size, device.name, dtype)
        logger.info("%s %s.", f"Resuming from step {step} in" if step else "Training in", run.folder)
        recorded = (run.begun() or {}).get("backends", {})  # for each device, the order of backends for each call
        choosing = selection.policy(hosts_agree=True, preferred=recorded.get(device.name, {}))
        with jax.set_mesh(mesh), Display(step, training.steps) as display, choosing as policy:
            trainer = Trainer(plan, mesh, run, step)
            logger.info("Attention runs on %s.", "; and on ".join(map(str, trainer.compiled.backends)) or "your layers")
            manifest = plan.manifest() | {"start": trainer.start_record}
            manifest["backends"] = recorded | ({device.name: policy.record()} if policy.record() else {})
            hosts.wait_for_all("every host has read the folder")
            if hosts.is_leader():
                run.write(manifest, config, plan.tokenizer)
                checkpoints.set_aside(run.checkpoints, after=trainer.step)
            hosts.wait_for_all("the folder is ready")
            saver = checkpoints.Saver(run.checkpoints, training.keep_checkpoints)
            with stop_requests() as stops, saver, Records(run, trainer.step, config) as records:
                advance = functools.partial(trainer.run, records, saver, display, stops)
                if profile:
                    advance(until=min(trainer.step + 2, training.steps - 1))
                    with _traced(run) if hosts.is_leader() else contextlib.nullcontext():
                        advance(until=trainer.step + PROFILED_STEPS)
                advance(until=training.steps)
        if stops or trainer.stopped:
            raise Stopped(trainer.step, stops[0] if stops else signal.SIGTERM)


def _starting_step(run: Run, steps: int) -> int:
    """A run counts as finished only if its last weights can be read."""
    if (latest := run.latest_step() or 0) < steps or not run.manifest_file.exists():
        return latest
    (finished := Run(run.folder)).weights()
    return finished.revision()


@contextlib.contextmanager
def _traced(run: Run) -> Iterator[None]:
    with jax.profiler.trace(run.profile, create_perfetto_trace=True):
        yield
    logger.info("Open %s at ui.perfetto.dev.", max(run.profile.rglob("perfetto_trace.json.gz")))


class Trainer:
    def __init__(self, plan: Plan, mesh: Mesh, run: Run, step: int) -> None:
        self.plan, self.mesh, self.step, self.stopped = plan, mesh, step, False
        self.training, compiled = plan.experiment.training, CompiledStep(plan, mesh)
        compiled.require_room()
        self.compiled, stepper = compiled, compiled.stepper
        adapted = plan.experiment.model.lora is not None
        start, self.start_record = read_start(plan.start, self.training.start_from, run, step, adapted)
        start = place_weights(mesh, start)
        if step:
            self.step, items = run.restore({WEIGHTS: compiled.state.weights, OPTIMIZER: compiled.state.optimizer}, step)
            self.state = State(items[WEIGHTS], items[OPTIMIZER], start)
        else:
            initialise = jax.jit(stepper.initial_state, donate_argnums=1, out_shardings=compiled.shardings)
            self.state = initialise(np.int32(self.training.seed), start)
        self.scorer, self.map_drawer = Scorer(stepper.structure, mesh), MapDrawer(stepper.structure, mesh)
        self.any_host = hosts.Vote(mesh)

    def run(self, records: Records, saver: checkpoints.Saver, display: Display, stops: list[int], until: int) -> None:
        """Up to step `until`, which is then reported. A request in `stops` ends it sooner, with a checkpoint."""
        training, waiting = self.training, None
        self.timed_from = self.step, time.perf_counter()
        while self.step < min(until, training.steps) and not self.stopped:
            advance = self.compiled.advance if self._is_logged(self.step + 1) else self.compiled.advance_unlogged
            with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                self.state, metrics = advance(*self._arguments())
            if waiting is not None:  # a step behind, so that the device always has work queued
                self._report(records, display, self.step, waiting)
            self.step, waiting, self.stopped = self.step + 1, metrics, self.any_host(bool(stops))
            validating = self._due(self.step, training.validate_every)
            saving = self.stopped or self._due(self.step, training.checkpoint_every)
            if validating or saving or self.step == until:
                self._report(records, display, self.step, waiting, validating)
                if saving:
                    saver.save(self.step, {WEIGHTS: self.state.weights, OPTIMIZER: self.state.optimizer})
                waiting, self.timed_from = None, (self.step, time.perf_counter())
            saver.check()

    def _arguments(self) -> tuple[State, Batch, np.int32, np.int32]:
        batch = place_batch(self.mesh, self.training.batch_size, functools.partial(self.plan.batch, self.step))
        return self.state, batch, np.int32(self.training.seed), np.int32(self.step)

    def _due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.training.steps

    def _is_logged(self, step: int) -> bool:
        return self._due(step, self.training.log_every) or self._due(step, self.training.validate_every)

    def _report(
        self, records: Records, display: Display, step: int, metrics: Metrics, validating: bool = False
    ) -> None:
        metrics = jax.device_get(metrics)
        line: dict[str, Any] = {name: float(value) for name, value in metrics._asdict().items() if name not in _SUMS}
        if broken := [name for name, value in line.items() if not math.isfinite(value)]:
            raise InputError(
                f"Training diverged at step {step}: the {broken[0].replace('_', ' ')} is {line[broken[0]]}. "
                "Nothing was saved from it. Try a lower LEARNING_RATE, in a new --workdir."
            )
        seconds = (time.perf_counter() - self.timed_from[1]) / (step - self.timed_from[0])
        line |= self._rates(seconds, float(metrics.pairs))
        display.update(step, line["loss"], line["tokens_per_second"], seconds)
        if not self._is_logged(step):
            return
        heads, self.timed_from = head_means(metrics.heads), (step, time.perf_counter())
        records.scalars(step, {f"train/{name}": value for name, value in line.items()})
        records.entropy(step, list(metrics.heads), heads)
        line |= {"entropy_bits": float(np.mean(heads["entropy_bits"])), "memory_bytes": self.compiled.memory_bytes}
        records.line({"step": step, **line, **(self._validate(records) if validating else {})})

    def _rates(self, seconds: float, pairs: float) -> dict[str, float]:
        rows, model = self.training.batch_size, self.plan.experiment.model
        tflops = throughput.step_flops(model, rows * self.plan.products, pairs) / seconds / 1e12
        rates = {"tokens_per_second": rows * self.plan.experiment.objective.seq_len / seconds, "model_tflops": tflops}
        peak = self.training.peak_tflops or throughput.peak_tflops(model, jax.devices()[0].device_kind)
        return rates | ({"mfu": tflops / peak / self.mesh.size} if peak else {})

    def _validate(self, records: Records) -> dict[str, float]:
        limit = math.ceil(self.training.validation_tokens / self.plan.experiment.objective.seq_len)
        scores = self.scorer(self.state.all_weights, self.plan.validation_rows, self.training.pass_size, limit)
        values = {name: getattr(scores, name) for name in ("loss", "bits_per_byte", "accuracy")}
        records.scalars(self.step, {f"validation/{name}": value for name, value in values.items()})
        records.entropy_picture(self.step, scores.layers, scores.heads)
        sample = next(evaluation_batches(self.plan.validation_rows, 1, 1))
        records.picture(self.step, "attention_maps/layers_by_heads", self.map_drawer(self.state.all_weights, sample))
        logger.info("Step %d  validation loss %.3f, %.3f bits per byte", self.step, scores.loss, scores.bits_per_byte)
        return {f"validation_{name}": value for name, value in values.items()}
