"""The loop over steps: it logs, validates and saves as each falls due."""

import functools
import logging
import math
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from attnlab.data.batches import Batch, evaluation_batches
from attnlab.errors import InputError, cause_of
from attnlab.evaluation.heads import head_means
from attnlab.evaluation.maps import MapDrawer
from attnlab.evaluation.scores import Scorer, Scores
from attnlab.sharding import hosts
from attnlab.sharding.placement import place_batch, place_weights
from attnlab.storage import checkpoints
from attnlab.storage.runs import OPTIMIZER, WEIGHTS, Run
from attnlab.training import throughput
from attnlab.training.compiling import CompiledStep
from attnlab.training.display import Display
from attnlab.training.metrics_writer import MetricsWriter
from attnlab.training.plan import Plan
from attnlab.training.start import read_start
from attnlab.training.step import Metrics, State

logger = logging.getLogger(__name__)

_SUMS = ("heads", "pairs")  # the metrics that are not logged as they are
_VALIDATED = ("loss", "bits_per_byte", "accuracy")


class Trainer:
    def __init__(self, plan: Plan, mesh: Mesh, run: Run, step: int) -> None:
        self.plan, self.mesh, self.step, self.stopped = plan, mesh, step, False
        self.training, compiled = plan.experiment.training, CompiledStep(plan, mesh)
        compiled.require_room()
        self.compiled, stepper = compiled, compiled.stepper
        adapted = plan.experiment.model.lora is not None
        start, self.start_record = read_start(plan.start, self.training.start_from, adapted)
        start = place_weights(mesh, start)
        if step:
            self.step, items = run.restore({WEIGHTS: compiled.state.weights, OPTIMIZER: compiled.state.optimizer}, step)
            self.state = State(items[WEIGHTS], items[OPTIMIZER], start)
        else:
            initialise = jax.jit(stepper.initial_state, donate_argnums=1, out_shardings=compiled.shardings)
            self.state = initialise(np.int32(self.training.seed), start)
        self.scorer = Scorer(stepper.structure, mesh, plan.tokenizer.byte_lengths)
        self.map_drawer = MapDrawer(stepper.structure, mesh)
        self.draws_maps = True
        self.any_host = hosts.AnyHost(mesh)

    def run(
        self, records: MetricsWriter, saver: checkpoints.Saver, display: Display, stops: list[int], until: int
    ) -> None:
        """Up to step `until`, which is then reported. A request in `stops` ends it sooner, with a checkpoint."""
        training, waiting = self.training, None
        self.timed_from = self.step, time.perf_counter()
        while self.step < min(until, training.steps) and not self.stopped:
            advance = self.compiled.advance if self._is_logged(self.step + 1) else self.compiled.advance_unlogged
            with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                self.state, metrics = advance(*self._arguments())
            if waiting is not None:  # a step behind, so that the device always has work queued
                self._report(records, display, _finite(waiting, self.step))
            self.step, waiting, self.stopped = self.step + 1, metrics, self.any_host(bool(stops))
            validating = self._due(self.step, training.validate_every)
            saving = self.stopped or self._due(self.step, training.checkpoint_every)
            if validating or saving or self.step == until:
                self._report_and_save(records, saver, display, waiting, validating, saving)
                waiting, self.timed_from = None, (self.step, time.perf_counter())
            saver.check()

    def _arguments(self) -> tuple[State, Batch, np.int32, np.int32]:
        batch = place_batch(self.mesh, self.training.batch_size, functools.partial(self.plan.batch, self.step))
        return self.state, batch, np.int32(self.training.seed), np.int32(self.step)

    def _due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.training.steps

    def _is_logged(self, step: int) -> bool:
        return self._due(step, self.training.log_every) or self._due(step, self.training.validate_every)

    def _report_and_save(
        self,
        records: MetricsWriter,
        saver: checkpoints.Saver,
        display: Display,
        metrics: Metrics,
        validating: bool,
        saving: bool,
    ) -> None:
        """A step's line is written before its checkpoint, so that a resumed run lacks none. Pictures come after."""
        metrics = _finite(metrics, self.step)
        items = {WEIGHTS: self.state.weights, OPTIMIZER: self.state.optimizer}
        try:
            scores = self._report(records, display, metrics, validating)
        except Exception:
            saver.save(self.step, items)  # the weights are sound, whatever went wrong in scoring or logging them
            raise
        if saving:
            saver.save(self.step, items)
        if scores is not None:
            self._draw(records, scores)

    def _report(
        self, records: MetricsWriter, display: Display, metrics: Metrics, validating: bool = False
    ) -> Scores | None:
        step = self.step
        line: dict[str, Any] = _scalars(metrics)
        seconds = (time.perf_counter() - self.timed_from[1]) / (step - self.timed_from[0])
        line |= self._rates(seconds, float(metrics.pairs))
        display.update(step, line["loss"], line["tokens_per_second"], seconds)
        if not self._is_logged(step):
            return None
        heads, self.timed_from = head_means(metrics.heads), (step, time.perf_counter())
        records.scalars(step, {f"train/{name}": value for name, value in line.items()})
        records.entropy(step, list(metrics.heads), heads)
        line |= {"entropy_bits": float(np.mean(heads["entropy_bits"])), "memory_bytes": self.compiled.memory_bytes}
        scores = None
        try:
            if validating:
                scores = self._validate(records)
                line |= {f"validation_{name}": getattr(scores, name) for name in _VALIDATED}
        finally:
            records.line({"step": step, **line})
        return scores

    def _rates(self, seconds: float, pairs: float) -> dict[str, float]:
        rows, model = self.training.batch_size, self.plan.experiment.model
        tflops = throughput.step_flops(model, rows * self.plan.products, pairs) / seconds / 1e12
        rates = {"tokens_per_second": rows * self.plan.experiment.objective.seq_len / seconds, "model_tflops": tflops}
        peak = self.training.peak_tflops or throughput.peak_tflops(model, jax.devices()[0].device_kind)
        return rates | ({"mfu": tflops / peak / self.mesh.size} if peak else {})

    def _validate(self, records: MetricsWriter) -> Scores:
        limit = math.ceil(self.training.validation_tokens / self.plan.experiment.objective.seq_len)
        scores = self.scorer(self.state.all_weights, self.plan.validation_rows, self.training.microbatch_size, limit)
        scores.require_finite(f"In validation at step {self.step}")
        records.scalars(self.step, {f"validation/{name}": getattr(scores, name) for name in _VALIDATED})
        logger.info("Step %d  validation loss %.3f, %.3f bits per byte", self.step, scores.loss, scores.bits_per_byte)
        return scores

    def _draw(self, records: MetricsWriter, scores: Scores) -> None:
        records.entropy_picture(self.step, scores.layers, scores.heads)
        if not self.draws_maps:
            return
        sample = next(evaluation_batches(self.plan.validation_rows, 1, 1))
        try:
            pixels = self.map_drawer(self.state.all_weights, sample)
        except Exception as error:  # the maps are optional, so a probe that fails must not end the run
            self.draws_maps = False
            logger.warning("Training goes on without attention maps, as drawing them failed: %s.", cause_of(error))
        else:
            records.picture(self.step, "attention_maps/layers_by_heads", pixels)


def _scalars(metrics: Metrics) -> dict[str, float]:
    return {name: float(value) for name, value in metrics._asdict().items() if name not in _SUMS}


def _finite(metrics: Metrics, step: int) -> Metrics:
    """The metrics in host memory. It raises if training has diverged."""
    metrics = jax.device_get(metrics)
    for name, value in _scalars(metrics).items():
        if not math.isfinite(value):
            raise InputError(
                f"Training diverged at step {step}: the {name.replace('_', ' ')} is {value}. "
                "Nothing was saved from it. Try a lower LEARNING_RATE, in a new --workdir."
            )
    return metrics
