"""Turns each step's metrics into progress, logs, validation scores and pictures."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from attnlab.data.batches import evaluation_batches
from attnlab.errors import InputError, cause_of
from attnlab.evaluation.heads import PerLayer, head_means
from attnlab.evaluation.maps import MapDrawer
from attnlab.evaluation.scores import Scorer, Scores
from attnlab.models.weights import Weights
from attnlab.training import throughput
from attnlab.training.callbacks import Callbacks, Scalars
from attnlab.training.compiling import CompiledStep
from attnlab.training.display import Display
from attnlab.training.metrics_writer import MetricsWriter
from attnlab.training.step import Metrics

logger = logging.getLogger(__name__)

_MUST_BE_FINITE = ("loss", "total_loss", "learning_rate", "gradient_norm", "weight_norm")
_VALIDATION_SCORES = ("loss", "bits_per_byte", "accuracy")


class Reporter:
    """Every host has one, as all take part in validation. `writer` is None on all hosts but the leader."""

    def __init__(
        self, compiled: CompiledStep, display: Display, writer: MetricsWriter | None, callbacks: Callbacks | None = None
    ) -> None:
        self._compiled = compiled
        self._plan = compiled.plan
        self._training = compiled.plan.experiment.training
        self._display = display
        self._writer = writer
        self._callbacks = callbacks
        self._scorer = Scorer(compiled.spec.stacking.graphdef, compiled.mesh, self._plan.tokenizer.byte_lengths)
        self._map_drawer: MapDrawer | None = MapDrawer(compiled.spec.stacking.graphdef, compiled.mesh)
        self.restart_clock(0)

    def restart_clock(self, step: int) -> None:
        """Speed is measured from here on."""
        self._timed_from_step = step
        self._timed_from_time = time.perf_counter()

    def report(self, step: int, metrics: Metrics, weights_to_validate: Weights | None = None) -> Scores | None:
        """Shows a step's progress, and logs the step if that is due. Returns the validation scores, if any."""
        scalars = finite_scalars(metrics, step)
        seconds = (time.perf_counter() - self._timed_from_time) / (step - self._timed_from_step)
        tokens_per_second = self._training.batch_size * self._plan.experiment.objective.seq_len / seconds
        self._display.update(step, scalars["train/loss"], tokens_per_second, seconds)
        if not self._training.logs_at(step):
            return None

        self.restart_clock(step)
        metrics = jax.device_get(metrics)
        scalars["train/tokens_per_second"] = tokens_per_second
        scalars |= self._flop_rates(metrics, seconds)
        scalars |= _attention_scalars(list(metrics.heads), head_means(metrics.heads))
        scores = None
        try:
            if weights_to_validate is not None:
                scores = self._validate(step, weights_to_validate)
                scalars |= {f"validation/{name}": getattr(scores, name) for name in _VALIDATION_SCORES}
                # cuDNN gives no largest logit, but validation runs on a backend that does.
                for tag, value in _max_logit_scalars(scores.layers, scores.heads).items():
                    scalars.setdefault(tag, value)
        finally:  # the step is logged even if its validation fails
            if self._writer:
                self._writer.log_step(step, scalars, self._compiled.memory_bytes)
            if self._callbacks:
                self._callbacks.on_step(step, scalars)
        return scores

    def draw(self, step: int, weights: Weights, scores: Scores) -> None:
        """Logs the pictures of a validation: each head's entropy and its attention map."""
        if not scores.layers:
            return
        maps = self._attention_maps(weights)
        if self._writer:
            self._writer.entropy_picture(step, scores.layers, scores.heads)
            if maps is not None:
                self._writer.picture(step, "attention_maps/layers_by_heads", maps)

    def _flop_rates(self, metrics: Metrics, seconds: float) -> Scalars:
        tflops = self._plan.flops.of_step(self._training.batch_size, metrics.pairs) / seconds / 1e12
        rates = {"train/model_tflops": tflops}
        device_kind = jax.devices()[0].device_kind
        if peak := self._training.peak_tflops or throughput.peak_tflops(self._plan.experiment.model, device_kind):
            rates["train/mfu"] = tflops / peak / self._compiled.mesh.size
        return rates

    def _validate(self, step: int, weights: Weights) -> Scores:
        rows = math.ceil(self._training.validation_tokens / self._plan.experiment.objective.seq_len)
        scores = self._scorer(weights, self._plan.validation_rows, self._training.microbatch_size, rows)
        scores.require_finite(f"In validation at step {step}")
        logger.info("Step %d  validation loss %.3f, %.3f bits per byte", step, scores.loss, scores.bits_per_byte)
        return scores

    def _attention_maps(self, weights: Weights) -> np.ndarray | None:
        if self._map_drawer is None:
            return None
        first_row = next(evaluation_batches(self._plan.validation_rows, 1, 1))
        try:
            return self._map_drawer(weights, first_row)
        except Exception as error:  # the maps are optional, so a probe that fails must not end the run
            self._map_drawer = None
            logger.warning("Training goes on without attention maps, as drawing them failed: %s.", cause_of(error))
            return None


def finite_scalars(metrics: Metrics, step: int) -> Scalars:
    """Waits for a step's scalars, and raises if training has diverged."""
    scalars = {tag: float(value) for tag, value in jax.device_get(metrics.scalars).items()}
    for name in _MUST_BE_FINITE:
        if not math.isfinite(value := scalars.get(f"train/{name}", 0.0)):
            raise InputError(
                f"Training diverged at step {step}: the {name.replace('_', ' ')} is {value}. "
                "Nothing was saved from it. Try a lower LEARNING_RATE, in a new --workdir."
            )
    return scalars


def _attention_scalars(layers: Sequence[str], heads: Mapping[str, PerLayer]) -> Scalars:
    bits = _by_layer_and_head("attention_entropy/bits", layers, heads.get("entropy_bits"), np.mean)
    share = _by_layer_and_head("attention_entropy/share", layers, heads.get("entropy_share"), np.mean)
    return bits | share | _max_logit_scalars(layers, heads)


def _max_logit_scalars(layers: Sequence[str], heads: Mapping[str, PerLayer]) -> Scalars:
    return _by_layer_and_head("attention_max_logit", layers, heads.get("max_logit"), np.max)


def _by_layer_and_head(prefix: str, layers: Sequence[str], measure: PerLayer | None, reduce: Callable) -> Scalars:
    """A measure's value for each head, and its mean or max for each layer and for the model. Gaps get no tag."""
    if measure is None:
        return {}
    by_layer = {layer: values for layer, values in zip(layers, measure, strict=True) if values is not None}
    if not by_layer:
        return {}
    scalars = {f"{prefix}/{reduce.__name__}": float(reduce(np.concatenate(list(by_layer.values()))))}
    for layer, values in by_layer.items():
        scalars[f"{prefix}/{layer}/{reduce.__name__}"] = float(reduce(values))
        for head, value in enumerate(values):
            scalars[f"{prefix}/{layer}/head_{head}"] = float(value)
    return scalars
