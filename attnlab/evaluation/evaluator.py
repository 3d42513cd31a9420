"""The evaluations of one model, each as plain data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab.data.batches import Rows
from attnlab.data.loading import Objective, Text
from attnlab.data.synthetic import Copy, Passkey, Recall, Task, TaskRows
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation import reach
from attnlab.evaluation.scores import Scorer, Scores
from attnlab.models.build import abstract_model
from attnlab.models.config import Model, as_tuple
from attnlab.models.positions import LinearScaling, Llama3Scaling, Rope, YarnScaling
from attnlab.models.transformer import Transformer
from attnlab.models.weights import weights_of
from attnlab.sharding.mesh import BATCH, DATA, Sizes, Work, make_mesh
from attnlab.sharding.placement import place_weights, ways

MULTIPLES = (1, 2, 4, 8)
DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
SCALINGS: dict[str, Callable[[int, int], Any]] = {
    "linear": lambda factor, length: LinearScaling(factor),
    "yarn": YarnScaling,
    "llama3": Llama3Scaling,
}


class Evaluator:
    """`objective` gives the context and stride. `limit` arguments count scored tokens, spread over the text."""

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        objective: Objective,
        batch_size: int | None = None,
        mesh: Sizes | None = None,
    ) -> None:
        self.config, self.tokenizer, self.objective, self.batch_size = model.config, tokenizer, objective, batch_size
        if not mesh and batch_size and jax.process_count() == 1:
            mesh = {DATA: math.gcd(batch_size, jax.device_count())}
        self.mesh = make_mesh(mesh or {}, Work(batch_size or 0, objective.seq_len, self.config.key_heads))
        self.weights = place_weights(self.mesh, weights_of(model))
        self._scorer = functools.cache(self._make_scorer)

    def score(self, text: Text, limit: int | None = None) -> dict[str, Any]:
        scores = self._on_text(self.config, self.objective, text, limit, "Scoring")
        window = {"seq_len": self.objective.seq_len, "stride": self.objective.stride(self.config)}
        return {
            **scores.summary(),
            **window,
            "layers": scores.layers,
            **scores.heads,
            "loss_by_position": scores.by_position(),
        }

    def heads(self, text: Text, limit: int | None) -> dict[str, Any]:
        """For each measure, [layer][head]. NaN where a layer has no distances."""
        scores = self._on_text(self.config, self.objective, text, limit, "Measuring heads", reach.measure_reach)
        for name in reach.BY_DISTANCE:
            for layer, values in zip(scores.layers, scores.heads[name], strict=True):
                values *= 1 if reach.has_distances(self.config, layer) else np.nan
        bins = max(profile.shape[1] for profile in scores.heads["distance_profile"])
        profiles = [
            np.pad(each, ((0, 0), (0, bins - each.shape[1])), "constant", constant_values=each[0, 0] * 0)
            for each in scores.heads["distance_profile"]
        ]
        return {"tokens": scores.tokens, **scores.heads, "distance_profile": np.stack(profiles)}

    def extrapolation(
        self, text: Text, limit: int | None, multiples: Sequence[int] = MULTIPLES, scaling: str | None = None
    ) -> list[dict[str, Any]]:
        """The same targets at each multiple of the context. Even the shortest leaves each half a context to read."""
        stride = min(self.objective.stride(self.config), max(self.objective.seq_len // 2, 1))

        def measure(config: Model, length: int) -> dict[str, Any]:
            objective = dataclasses.replace(self.objective, seq_len=length, scored=stride)
            scores = self._on_text(config, objective, text, limit, f"Scoring at {length:,} tokens")
            return {**scores.summary(), "entropy_bits": np.mean(scores.heads["entropy_bits"])}

        return self._at_each_length(measure, multiples, scaling)

    def tasks(self, examples: int, multiples: Sequence[int] = MULTIPLES, scaling: str | None = None) -> dict[str, Any]:
        """Accuracy by length, and for the passkey by depth too. A model trained on a task is tested on its settings."""

        def accuracy(task: Task, config: Model, length: int) -> float:
            stride = dataclasses.replace(self.objective, seq_len=length, scored=None).stride(config)
            rows = TaskRows(task, self.tokenizer, length, stride, examples)
            return getattr(
                self._on_rows(config, rows, length, None, f"{type(task).__name__} at {length:,}"), task.metric
            )

        def measure(task: Task, config: Model, length: int) -> dict[str, Any]:
            if not isinstance(task, Passkey):
                return {"accuracy": accuracy(task, config, length)}
            by_depth = [accuracy(Passkey(depth), config, length) for depth in DEPTHS]
            return {"accuracy": np.mean(by_depth), "accuracy_by_depth": by_depth}

        results: dict[str, Any] = {}
        for default in (Passkey(), Recall(), Copy()):
            task = self.objective.task if isinstance(self.objective.task, type(default)) else default
            lengths = self._at_each_length(functools.partial(measure, task), multiples, scaling)
            results[type(task).__name__.lower()] = {"chance": task.chance, "examples": examples, "lengths": lengths}
        results["passkey"]["depths"] = DEPTHS
        return results

    def _at_each_length(
        self, measure: Callable[[Model, int], dict[str, Any]], multiples: Sequence[int], scaling: str | None
    ) -> list[dict[str, Any]]:
        require_long_context(self.config, scaling)
        results = []
        for multiple in multiples:
            length = multiple * self.objective.seq_len
            try:
                result = measure(self._stretched(scaling, multiple), length)
            except InputError as reason:  # such as a learned table that ends sooner
                result = {"unsupported": str(reason)}
            results.append({"multiple": multiple, "context": length, **result})
        return results

    def _stretched(self, scaling: str | None, factor: int) -> Model:
        if scaling is None or factor == 1:
            return self.config
        stretch = SCALINGS[scaling](factor, self.objective.seq_len)
        each = as_tuple(self.config.positions)
        positions: Any = tuple(dataclasses.replace(x, scaling=stretch) if isinstance(x, Rope) else x for x in each)
        return dataclasses.replace(self.config, positions=positions)

    def _on_text(
        self, config: Model, objective: Objective, text: Text, limit: int | None, label: str, probe: Any = None
    ) -> Scores:
        rows = objective.rows(text, config, self.tokenizer)
        row_limit = limit and math.ceil(limit / objective.stride(config))
        return self._on_rows(config, rows, objective.seq_len, row_limit, label, probe)

    def _on_rows(
        self, config: Model, rows: Rows, length: int, limit: int | None, label: str, probe: Any = None
    ) -> Scores:
        tokens_at_a_time = 2**12 if jax.default_backend() == "cpu" else 2**15
        size = self.batch_size or ways(self.mesh, BATCH) * max(tokens_at_a_time // length, 1)
        return self._scorer(config, probe)(self.weights, rows, size, limit, label)

    def _make_scorer(self, config: Model, probe: Any) -> Scorer:
        return Scorer(nnx.graphdef(abstract_model(config)), self.mesh, probe)


def require_long_context(config: Model, scaling: str | None) -> None:
    if config.shape != "decoder":
        raise InputError(f"Longer contexts and retrieval tasks are for decoders, and this is an {config.shape}.")
    if scaling is not None and not any(isinstance(each, Rope) for each in as_tuple(config.positions)):
        raise InputError(f"A RoPE scaling needs a model with RoPE, and this one has {config.positions}.")
