"""What a sweep records of each finished run, and when that record still holds."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attnlab.data.loading import load_splits
from attnlab.evaluation.evaluator import Evaluator
from attnlab.evaluation.provenance import model_record
from attnlab.reports.comparability import training_record
from attnlab.reports.tables import to_json
from attnlab.storage import user_code
from attnlab.storage.runs import Run, replace_text
from attnlab.training.experiment import Experiment
from attnlab.training.metrics_writer import read_metrics

type Result = dict[str, Any]

# Raise this whenever the same weights and settings would give another result.json. Stored runs are then scored again.
SCORING_VERSION = 3
_CURVES = ("step", "loss", "entropy_bits")
_DESCRIPTIONS = ("model", "objective", "optimizer", "data_fingerprint", "schedule_steps")


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The sweep's settings for scoring a run. A count of None is the whole validation text."""

    score_tokens: int | None
    sample_tokens: int | None
    multiples: tuple[int, ...]  # the longer contexts, as multiples of the run's SEQ_LEN
    contexts: tuple[int, ...]  # every length at which any arm is scored, so that the arms can share their targets


def result_file(run: Run) -> Path:
    return run.folder / "result.json"


def read_result(run: Run) -> Result:
    """The stored result. It is empty if the file is missing or damaged, and the run is then scored again."""
    try:
        return dict(json.loads(result_file(run).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def current_result(run: Run, experiment: Experiment, scoring: Scoring) -> Result | None:
    """The stored result, if scoring again would repeat it. The folder must be known to hold this experiment."""
    result = read_result(run)
    if not result or not run.has_results():
        return None
    inputs = _inputs(run, experiment, experiment.training.steps, scoring)
    return result if result.get("computed_from") == json.loads(to_json(inputs)) else None


def measure_run(run: Run, experiment: Experiment, scoring: Scoring) -> Result:
    """Scores a finished run, and adds what its training log says."""
    model = run.on_host()
    tokenizer = run.tokenizer()
    continued = experiment.continuing(run.manifest())
    objective = continued.objective
    text = load_splits(continued.data, objective, model.config, tokenizer).validation
    evaluator = Evaluator(model, tokenizer, objective, mesh=experiment.training.mesh, record=model_record(run, model))
    lengths = [multiple * objective.seq_len for multiple in scoring.multiples]
    extrapolation = evaluator.extrapolation(text, scoring.sample_tokens, lengths, scoring.contexts) if lengths else []
    lines = read_metrics(run)
    curves = {name: [line.get(name) for line in lines] for name in _CURVES}  # without attention there is no entropy
    return {
        **evaluator.score(text, scoring.score_tokens),
        "heads": evaluator.heads(text, scoring.sample_tokens),
        "extrapolation": extrapolation,
        "training": training_record(run, experiment),
        "parameters": run.manifest()["parameters"],
        "tokens_per_second": np.median([line["tokens_per_second"] for line in lines]),
        "memory_bytes": lines[-1]["memory_bytes"],
        "curves": curves,
        "device": _training_device(run),
        "computed_from": _inputs(run, experiment, run.revision(), scoring),
    }


def write_result(run: Run, result: Result) -> None:
    replace_text(result_file(run), to_json(result))


def _inputs(run: Run, experiment: Experiment, step: int, scoring: Scoring) -> dict[str, Any]:
    """Everything that a result is computed from."""
    manifest = run.manifest()
    return {
        "scoring_version": SCORING_VERSION,
        "scoring": dataclasses.asdict(scoring),
        "step": step,
        **{name: manifest[name] for name in _DESCRIPTIONS},
        "batch_size": manifest["training"]["batch_size"],
        "seed": manifest["training"]["seed"],
        "tokenizer": manifest["tokenizer"]["fingerprint"],
        "base": manifest["start"] and manifest["start"]["fingerprint"],
        "sources": user_code.digests(experiment.users_classes()),  # as the code is now, since that is what scores
    }


def _training_device(run: Run) -> str:
    """A run that is only scored again keeps the device that its speed was measured on."""
    earlier = read_result(run)
    logged_steps = earlier.get("curves", {}).get("step")
    if logged_steps and logged_steps[-1] == run.revision():
        return earlier["device"]
    return jax.devices()[0].device_kind
