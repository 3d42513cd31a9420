"""What a sweep records of each finished run."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from attnlab.data.loading import load_splits
from attnlab.evaluation.evaluator import Evaluator
from attnlab.storage.runs import Run
from attnlab.training.experiment import Experiment
from attnlab.training.records import read_metrics


def measure_run(
    run: Run, experiment: Experiment, score_tokens: int | None, sample_tokens: int, multiples: Sequence[int]
) -> dict[str, Any]:
    evaluator = Evaluator(run.on_host(), run.tokenizer(), experiment.objective, mesh=experiment.training.mesh)
    lines = read_metrics(run)
    text = load_splits(experiment.data, experiment.objective, evaluator.config, evaluator.tokenizer).validation
    return {
        **evaluator.score(text, score_tokens),
        "heads": evaluator.heads(text, sample_tokens),
        "extrapolation": evaluator.extrapolation(text, sample_tokens, multiples)
        if evaluator.config.shape == "decoder"
        else [],
        "parameters": run.manifest()["parameters"],
        "tokens_per_second": np.median([line["tokens_per_second"] for line in lines]),
        "memory_bytes": lines[-1]["memory_bytes"],
        "curves": {name: [line[name] for line in lines] for name in ("step", "loss", "entropy_bits")},
        "device": jax.devices()[0].device_kind,
    }
