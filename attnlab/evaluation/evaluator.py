"""The evaluations of one model, each as plain data that says what it was computed from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab.data.batches import Rows, rows_for_targets
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.full_windows import FullWindows, document_tokens
from attnlab.data.loading import Objective, Text
from attnlab.data.synthetic import Copy, Passkey, Recall, Task, TaskRows
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation import reach
from attnlab.evaluation.provenance import Record, task_record, text_record
from attnlab.evaluation.rope_scaling import scaling_in_words, stretched
from attnlab.evaluation.scores import NonFiniteError, Scorer, Scores
from attnlab.models.build import abstract_model
from attnlab.models.config import Model
from attnlab.models.context import Probe
from attnlab.models.transformer import Transformer
from attnlab.models.weights import weights_of
from attnlab.sharding.mesh import BATCH, DATA, MeshConstraints, Sizes, make_mesh
from attnlab.sharding.placement import place_weights, ways

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)


class Evaluator:
    """`objective` gives the context and stride. `limit` arguments count scored tokens, spread over the text.

    `record` is the model's `model_record`, which every result carries. Without one, the model counts as trained on the
    objective's length. `rope_scaling` names the scaling for every context that is longer than the trained one.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        objective: Objective,
        batch_size: int | None = None,
        mesh: Sizes | None = None,
        record: Record | None = None,
        rope_scaling: str | None = None,
    ) -> None:
        self.config = model.config
        self.tokenizer = tokenizer
        self.objective = objective
        self.batch_size = batch_size
        self.record = record
        self.rope_scaling = rope_scaling
        self.trained_length = record["trained_length"] if record else objective.seq_len
        if not mesh and batch_size and jax.process_count() == 1:
            mesh = {DATA: math.gcd(batch_size, jax.device_count())}
        self.mesh = make_mesh(mesh or {}, MeshConstraints(batch_size or 0, objective.seq_len, self.config.key_heads))
        self.weights = place_weights(self.mesh, weights_of(model))
        self._scorer = functools.cache(self._make_scorer)

    def score(self, text: Text, limit: int | None = None) -> dict[str, Any]:
        scores = self._on_text(self.objective, text, limit, "Scoring")
        return {
            **scores.summary(),
            **self._provenance(scores, self._text_record(text), self.objective.seq_len),
            "seq_len": self.objective.seq_len,
            "stride": self.objective.stride(self.config),
            "layers": scores.layers,
            **scores.heads,
            "loss_by_position": scores.by_position(),
        }

    def heads(self, text: Text, limit: int | None, stride: int | None = None) -> dict[str, Any]:
        """For each measure, [layer][head]. NaN where a layer has no distances. `stride` replaces the objective's."""
        objective = dataclasses.replace(self.objective, scored=stride or self.objective.scored)
        scores = self._on_text(objective, text, limit, "Measuring heads", reach.measure_reach)
        for name in reach.BY_DISTANCE:
            for layer, values in zip(scores.layers, scores.heads[name], strict=True):
                values *= 1 if reach.has_distances(self.config, layer) else np.nan
        bins = max(profile.shape[1] for profile in scores.heads["distance_profile"])
        profiles = [
            np.pad(each, ((0, 0), (0, bins - each.shape[1])), "constant", constant_values=each[0, 0] * 0)
            for each in scores.heads["distance_profile"]
        ]
        provenance = self._provenance(scores, self._text_record(text), self.objective.seq_len)
        return {**provenance, **scores.heads, "distance_profile": np.stack(profiles)}

    def extrapolation(
        self, text: Text, limit: int | None, lengths: Sequence[int], other_lengths: Sequence[int] = ()
    ) -> list[dict[str, Any]]:
        """The same targets with each of those lengths of context. Even the shortest leaves each half of it to read.

        The targets are those whose own document fills the longest context that any document fills. A longer one gets
        no figure. `other_lengths` are those at which other models are to score these same targets.
        """
        require_decoder(self.config)
        every_length = [*lengths, *other_lengths]

        def measure(length: int) -> dict[str, Any]:
            label = f"Scoring at {length:,} tokens"
            if isinstance(text, Corpus):
                rows = self._full_windows(text, length, every_length, limit)
                scores = self._on_rows(rows, length, limit and math.ceil(limit / rows.stride), label)
            else:  # a task, whose examples fill a row of any length
                scores = self._on_text(dataclasses.replace(self.objective, seq_len=length), text, limit, label)
            return {
                **scores.summary(),
                "entropy_bits": np.mean(scores.heads["entropy_bits"]),
                **self._provenance(scores, self._text_record(text), length),
            }

        return self._at_each_length(measure, lengths)

    def tasks(self, examples: int, lengths: Sequence[int]) -> dict[str, Any]:
        """Accuracy by length, and for the passkey by depth too. A model trained on a task is tested on its settings."""
        require_decoder(self.config)

        def on_task(task: Task, length: int) -> Scores:
            stride = dataclasses.replace(self.objective, seq_len=length, scored=None).stride(self.config)
            rows = TaskRows(task, self.tokenizer, length, stride, examples)
            return self._on_rows(rows, length, None, f"{type(task).__name__} at {length:,}")

        def measure(task: Task, length: int) -> dict[str, Any]:
            variants = [Passkey(depth) for depth in DEPTHS] if isinstance(task, Passkey) else [task]
            scores = [on_task(variant, length) for variant in variants]
            accuracies = [getattr(each, task.metric) for each in scores]
            return {
                "accuracy": np.mean(accuracies),
                **({"accuracy_by_depth": accuracies} if isinstance(task, Passkey) else {}),
                **self._provenance(scores[0], task_record(task, self.tokenizer), length),
                "tokens": sum(each.tokens for each in scores),
            }

        results: dict[str, Any] = {}
        trained = self.objective.task
        for default in (Passkey(), Recall(), Copy()):
            # The passkey is tried at every depth, whichever it was trained on.
            task = trained if isinstance(trained, type(default)) and not isinstance(trained, Passkey) else default
            by_length = self._at_each_length(functools.partial(measure, task), lengths)
            results[type(task).__name__.lower()] = {"chance": task.chance, "examples": examples, "lengths": by_length}
        results["passkey"]["depths"] = DEPTHS
        return results

    def _at_each_length(self, measure: Callable[[int], dict[str, Any]], lengths: Sequence[int]) -> list[dict[str, Any]]:
        results = []
        for length in lengths:
            try:
                result = measure(length)
            except NonFiniteError:
                raise
            except InputError as reason:  # such as a learned table that ends sooner
                result = {"unsupported": str(reason)}
            multiple = length / self.trained_length
            results.append(
                {"multiple": int(multiple) if multiple.is_integer() else multiple, "context": length} | result
            )
        return results

    def _full_windows(self, text: Corpus, length: int, every_length: Sequence[int], limit: int | None) -> FullWindows:
        longest_document = int(document_tokens(text).max())
        if length > longest_document:
            raise InputError(f"The longest document of this text has {longest_document:,} tokens.")
        shortest = min(every_length)
        stride = min(
            dataclasses.replace(self.objective, seq_len=max(shortest, self.objective.seq_len)).stride(self.config),
            shortest // 2,
            shortest - self.config.unscored_prefix,
            limit or shortest,
        )
        history = max(each for each in every_length if each <= longest_document)
        return FullWindows(text, length, max(stride, 1), history)

    def _config_at(self, length: int) -> Model:
        if self.rope_scaling is None:
            return self.config
        return stretched(self.config, self.rope_scaling, self.trained_length, length)

    def _text_record(self, text: Text) -> Record:
        if text is not None:
            return text_record(text)
        assert self.objective.task is not None
        return task_record(self.objective.task, self.tokenizer)

    def _provenance(self, scores: Scores, text: Record, length: int) -> Record:
        return {
            "model": self.record,
            "rope_scaling": scaling_in_words(self._config_at(length)),
            "text": text,
            "tokens": scores.tokens,
            "real_context": scores.real_context,
        }

    def _on_text(
        self, objective: Objective, text: Text, limit: int | None, label: str, probe: Probe | None = None
    ) -> Scores:
        rows = objective.rows(text, self.config, self.tokenizer)
        if limit is None:
            row_limit = None
        elif isinstance(text, Corpus) and self.config.shape == "decoder":
            row_limit = math.ceil(limit / objective.stride(self.config))
        else:  # only the masked tokens, the translations or the answers are targets
            row_limit = rows_for_targets(rows, limit)
        scores = self._on_rows(rows, objective.seq_len, row_limit, label, probe)
        if text is not None and scores.tokens == _target_count(text):
            # The text's own size is exact, where a tokenizer may add a space to each document or normalise it.
            whole = text.target if isinstance(text, Pairs) else text
            return dataclasses.replace(scores, byte_count=whole.byte_count)
        return scores

    def _on_rows(self, rows: Rows, length: int, limit: int | None, label: str, probe: Probe | None = None) -> Scores:
        tokens_at_a_time = 2**12 if jax.default_backend() == "cpu" else 2**15
        size = self.batch_size or ways(self.mesh, BATCH) * max(tokens_at_a_time // length, 1)
        scores = self._scorer(self._config_at(length), probe)(self.weights, rows, size, limit, label)
        scores.require_finite(f"With a context of {length:,} tokens")
        return scores

    def _make_scorer(self, config: Model, probe: Probe | None) -> Scorer:
        return Scorer(nnx.graphdef(abstract_model(config)), self.mesh, self.tokenizer.byte_lengths, probe)


def require_decoder(config: Model) -> None:
    if config.shape != "decoder":
        raise InputError(f"Longer contexts and retrieval tasks are for decoders, and this is an {config.shape}.")


def _target_count(text: Corpus | Pairs) -> int:
    """Of a whole text. The end of a translation is a target too."""
    return int(text.target.offsets[-1] if isinstance(text, Pairs) else document_tokens(text).sum())
