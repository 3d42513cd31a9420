"""Times training, evaluation and the data pipeline, through the code that the commands run."""

import dataclasses
import itertools
import statistics
import tempfile
import time
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attnlab.data.sources import Source
from attnlab.data.writer import RECORD, write_tokens
from attnlab.evaluation.scores import Scorer
from attnlab.models.build import build_model
from attnlab.models.stacking import LayerStacking
from attnlab.models.weights import weights_of
from attnlab.sharding.mesh import make_mesh
from attnlab.sharding.placement import place_weights
from attnlab.storage.checkpoints import Saver
from attnlab.storage.runs import Run
from attnlab.testing import check_matches_reference
from attnlab.timing import median_seconds
from attnlab.training.compiling import CompiledStep
from attnlab.training.display import Display
from attnlab.training.experiment import Experiment
from attnlab.training.loop import Progress, train_loop
from attnlab.training.metrics_writer import MetricsWriter, read_metrics
from attnlab.training.plan import Plan
from attnlab.training.reporting import Reporter
from attnlab.training.resuming import load_state

_LOGGED_STEPS = 4  # training is timed until it has logged this many times
_MAX_LOG_EVERY = 10
_NEVER = 2**30  # a step that is not reached
_CHECKED_LENGTH = 512  # at this length, the reference's full matrix of weights fits in memory


def time_parts(experiment: Experiment, parts: Container[str]) -> dict[str, Any]:
    """Times those of "training", "evaluation" and "data" that `parts` names, after checking the model."""
    plan = Plan.of(experiment)
    if "training" in parts or "evaluation" in parts:
        check_matches_reference(build_model(plan.experiment.model), min(experiment.objective.seq_len, _CHECKED_LENGTH))
    timers = {"training": lambda plan: TrainingTrial(plan).run(), "evaluation": _time_evaluation, "data": _time_data}
    return {name: timer(plan) for name, timer in timers.items() if name in parts}


class TrainingTrial:
    """Times the training loop with its data and logging, but no validation or checkpoint. It compiles when made."""

    def __init__(self, plan: Plan) -> None:
        changes: dict[str, Any] = dict.fromkeys(("steps", "validate_every", "checkpoint_every"), _NEVER)
        changes["log_every"] = min(plan.experiment.training.log_every, _MAX_LOG_EVERY)
        training = dataclasses.replace(plan.experiment.training, **changes)
        self.plan = dataclasses.replace(plan, experiment=dataclasses.replace(plan.experiment, training=training))
        self.mesh = make_mesh(training.mesh, plan.experiment.work)
        with jax.set_mesh(self.mesh):
            self.compiled = CompiledStep(self.plan, self.mesh)
            self.compiled.require_memory()
            state, _, _ = load_state(self.compiled, Run(Path()), 0)
            self.state = self.compiled.spec.stacking.stack(state, consume=True)

    def run(self) -> dict[str, Any]:
        steps = self.plan.experiment.training.log_every * _LOGGED_STEPS
        with tempfile.TemporaryDirectory() as folder, jax.set_mesh(self.mesh), Display(0, steps) as display:
            run = Run(Path(folder))
            with Saver(run.checkpoints, 1) as saver, MetricsWriter(run, 0, None) as writer:
                reporter = Reporter(self.compiled, display, writer)
                train_loop(self.compiled, reporter, saver, lambda: False, Progress(self.state, 0), until=steps)
            lines = read_metrics(run)[1:]  # the first holds the warm-up
        names: list[str] = [name for name in ("tokens_per_second", "model_tflops", "mfu") if name in lines[0]]
        rates = {name: statistics.median(line[name] for line in lines) for name in names}
        step_ms = 1e3 * _tokens_per_step(self.plan) / rates["tokens_per_second"]
        backend = " and ".join(each.label for each in self.compiled.backends) or None  # a model may have no attention
        return {"backend": backend, "step_ms": step_ms, **rates, "peak_mb": self.compiled.memory_bytes / 1e6}


def _time_evaluation(plan: Plan) -> dict[str, Any]:
    """Times scoring with entropy, on as many rows as eight steps train on."""
    training = plan.experiment.training
    model = build_model(plan.experiment.model)
    mesh = make_mesh(training.mesh, plan.experiment.work)
    stacking = LayerStacking.of(model, model.config.scans_layers)
    scorer = Scorer(stacking.graphdef, mesh, plan.tokenizer.byte_lengths)
    weights = stacking.stack(place_weights(mesh, weights_of(model)))
    rows = min(8 * training.batch_size, len(plan.training_rows))
    seconds = median_seconds(lambda: scorer(weights, plan.training_rows, training.microbatch_size, rows), _on_host)
    return {"tokens_per_second": rows * plan.experiment.objective.seq_len / seconds}


def _time_data(plan: Plan) -> dict[str, Any]:
    """Times making batches, and tokenising the whole source afresh."""
    experiment = plan.experiment
    steps = itertools.count()
    batch_seconds = median_seconds(lambda: plan.batch(next(steps)), _on_host)
    result = {"batch_tokens_per_second": _tokens_per_step(plan) / batch_seconds}
    if experiment.objective.task is not None:
        return result
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        source = Source(experiment.data, paired=experiment.model.shape == "encoder_decoder")
        write_tokens(Path(folder), source, plan.tokenizer, np.dtype("<u4"))
        seconds = time.perf_counter() - start
        text_mb = sum(int(np.fromfile(index, RECORD)["bytes"].sum()) for index in Path(folder).glob("*.index")) / 1e6
    return {**result, "text_mb": text_mb, "tokenising_mb_per_second": text_mb / seconds}


def _on_host(result: Any) -> None:
    """Waits for a result that is on the host already, which takes nothing."""


def _tokens_per_step(plan: Plan) -> int:
    return plan.experiment.training.batch_size * plan.experiment.objective.seq_len
