"""The evaluations of one model, each as plain data that says what it was computed from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from attnlab.data.batches import Rows, rows_for_targets
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.full_windows import FullWindows, document_tokens
from attnlab.data.loading import Objective, Text
from attnlab.data.synthetic import Copy, Passkey, Recall, Task, TaskRows
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation import reach
from attnlab.evaluation.heads import mean_over_heads
from attnlab.evaluation.provenance import Record, task_record, text_record
from attnlab.evaluation.rope_scaling import scaling_in_words, stretched
from attnlab.evaluation.scores import NonFiniteError, Scorer, Scores
from attnlab.models.build import abstract_model
from attnlab.models.config import Model
from attnlab.models.context import Probe
from attnlab.models.stacking import LayerStacking
from attnlab.models.transformer import Transformer
from attnlab.models.weights import weights_of
from attnlab.sharding.mesh import BATCH, MeshConstraints, Sizes, make_mesh
from attnlab.sharding.placement import place_weights, ways

PASSKEY_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_HEAD_STATISTICS = ("entropy_bits", "entropy_share", "max_logit")  # what a layer's Stats give without a probe


class Evaluator:
    """Evaluates one model. In every method, `limit` is about how many targets to score, spread over the text.

    Args:
        model: its weights are placed on the mesh once.
        tokenizer: the model's own.
        objective: gives the length of the context, and the stride.
        batch_size: the rows in a batch. By default it follows from the length and the devices.
        mesh: the sizes of the mesh's axes. Those that are left out are chosen as in training.
        record: the model's `model_record`, which every result carries. Without one, the model counts as trained on
            the objective's length.
        rope_scaling: the name of the scaling for every context that is longer than the trained one.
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
        # Without a batch size the batch is made to fit the mesh, and any number of devices divides 0.
        self.mesh = make_mesh(mesh or {}, MeshConstraints(batch_size or 0, objective.seq_len, self.config.key_heads))
        weights = weights_of(model)
        # Copies that were made only to be stacked can be freed one by one. The caller's own arrays must stay.
        are_copied = not any(isinstance(x, jax.Array) for x in jax.tree.leaves(weights))
        self.weights = _stacking(self.config).stack(place_weights(self.mesh, weights), consume=are_copied)
        self._scorer = functools.cache(self._make_scorer)

    def score(self, text: Text, limit: int | None = None) -> dict[str, Any]:
        """The loss and what follows from it, each head's statistics, and the layers' own metrics."""
        scores = self._on_text(self.objective, text, limit, "Scoring")
        return {
            **scores.summary(),
            **self._provenance(scores, self._text_record(text), self.objective.seq_len),
            "seq_len": self.objective.seq_len,
            "stride": self.objective.stride(self.config),
            "layers": scores.layers,
            **{name: _by_layer_and_head(scores, name) for name in _HEAD_STATISTICS},
            "metrics": scores.metrics,
            "loss_by_position": scores.by_position(),
        }

    def heads(self, text: Text, limit: int | None, stride: int | None = None) -> dict[str, Any]:
        """Each head's statistics and reach, as [layer][head]. A `stride` replaces the objective's.

        Reach is NaN for a layer that has no attention map, and so is a distance for a layer that has no distances.
        """
        objective = dataclasses.replace(self.objective, scored=stride or self.objective.scored)
        scores = self._on_text(objective, text, limit, "Measuring heads", reach.measure_reach)
        measures = {name: _by_layer_and_head(scores, name) for name in (*_HEAD_STATISTICS, *reach.MEASURES)}
        measures["distance_profile"] = reach.with_equal_bins(measures["distance_profile"])

        model = abstract_model(self.config)
        for index, layer in enumerate(scores.layers):
            if not model.site(layer).has_distances:
                for name in reach.BY_DISTANCE:
                    measures[name][index] = np.full_like(measures[name][index], np.nan)
        provenance = self._provenance(scores, self._text_record(text), self.objective.seq_len)
        return {**provenance, "layers": scores.layers, **measures}

    def extrapolation(
        self, text: Text, limit: int | None, lengths: Sequence[int], other_lengths: Sequence[int] = ()
    ) -> list[dict[str, Any]]:
        """Scores the same targets with each of `lengths` as context.

        The targets are those whose own document fills the longest context that any document fills. A longer context
        gets no figure. Even in the shortest context, each target has at least half of it to read. `other_lengths` are
        those at which other models are to score these same targets.
        """
        require_decoder(self.config)
        every_length = [*lengths, *other_lengths]

        def measure(length: int) -> dict[str, Any]:
            label = f"Scoring at {length:,} tokens"
            if isinstance(text, Corpus):
                rows = self._full_windows(text, length, every_length, limit)
                row_limit = limit and math.ceil(limit / rows.stride)
                scores = self._on_rows(rows, length, row_limit, label)
            else:  # a task, whose examples fill a row of any length
                scores = self._on_text(dataclasses.replace(self.objective, seq_len=length), text, limit, label)
            return {
                **scores.summary(),
                "entropy_bits": mean_over_heads(scores.heads.get("entropy_bits", [])),
                **self._provenance(scores, self._text_record(text), length),
            }

        return self._at_each_length(measure, lengths)

    def tasks(self, examples: int, lengths: Sequence[int]) -> dict[str, Any]:
        """Accuracy by length, and for the passkey by depth too. A model trained on a task is tested on its settings."""
        require_decoder(self.config)

        def by_length(task: Task, depths: Sequence[Task] = ()) -> dict[str, Any]:
            measure = functools.partial(self._task_accuracy, task, depths, examples)
            return {"chance": task.chance, "examples": examples, "lengths": self._at_each_length(measure, lengths)}

        def as_trained(default: Task) -> Task:
            trained = self.objective.task
            return trained if isinstance(trained, type(default)) else default

        # The passkey is tried at every depth, whichever it was trained on.
        passkey = by_length(Passkey(), depths=[Passkey(depth) for depth in PASSKEY_DEPTHS])
        return {
            "passkey": {**passkey, "depths": PASSKEY_DEPTHS},
            "recall": by_length(as_trained(Recall())),
            "copy": by_length(as_trained(Copy())),
        }

    def _task_accuracy(self, task: Task, depths: Sequence[Task], examples: int, length: int) -> dict[str, Any]:
        """One task at one length. `depths` holds the task with its clue at each depth, if it is tried at several."""
        stride = dataclasses.replace(self.objective, seq_len=length, scored=None).stride(self.config)
        label = f"{type(task).__name__} at {length:,}"
        scores = [
            self._on_rows(TaskRows(setting, self.tokenizer, length, stride, examples), length, None, label)
            for setting in depths or [task]
        ]
        accuracies = [getattr(each, task.metric) for each in scores]
        result: dict[str, Any] = {"accuracy": np.mean(accuracies)}
        if depths:
            result["accuracy_by_depth"] = accuracies
        result |= self._provenance(scores[0], task_record(task, self.tokenizer), length)
        result["tokens"] = sum(each.tokens for each in scores)
        return result

    def _at_each_length(self, measure: Callable[[int], dict[str, Any]], lengths: Sequence[int]) -> list[dict[str, Any]]:
        """A length that the model or the text cannot serve gets the reason in place of a result."""
        results = []
        for length in lengths:
            try:
                result = measure(length)
            except NonFiniteError:
                raise
            except InputError as reason:  # such as a table of learned positions that ends sooner
                result = {"unsupported": str(reason)}
            ratio = length / self.trained_length
            results.append({"multiple": int(ratio) if ratio.is_integer() else ratio, "context": length, **result})
        return results

    def _full_windows(self, text: Corpus, length: int, every_length: Sequence[int], limit: int | None) -> FullWindows:
        """Rows of `length` tokens, whose targets are the same for each of `every_length`."""
        longest_document = int(document_tokens(text).max())
        if length > longest_document:
            raise InputError(f"The longest document of this text has {longest_document:,} tokens.")
        shortest = min(every_length)
        objective = dataclasses.replace(self.objective, seq_len=max(shortest, self.objective.seq_len))
        stride = min(
            objective.stride(self.config),
            shortest // 2,  # so that every target has the other half as context
            shortest - self.config.unscored_prefix,
            limit or shortest,
        )
        longest_context = max(each for each in every_length if each <= longest_document)
        return FullWindows(text, length, max(stride, 1), longest_context)

    def _config_at(self, length: int) -> Model:
        """The model's description, with RoPE stretched for that length if a scaling was asked for."""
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
        """Here `limit` counts rows."""
        tokens_per_device = 2**12 if jax.default_backend() == "cpu" else 2**15
        batch_size = self.batch_size or ways(self.mesh, BATCH) * max(tokens_per_device // length, 1)
        scorer = self._scorer(self._config_at(length), probe)
        scores = scorer(self.weights, rows, batch_size, limit, label)
        scores.require_finite(f"With a context of {length:,} tokens")
        return scores

    def _make_scorer(self, config: Model, probe: Probe | None) -> Scorer:
        return Scorer(_stacking(config).graphdef, self.mesh, self.tokenizer.byte_lengths, probe)


def _stacking(config: Model) -> LayerStacking:
    return LayerStacking.of(abstract_model(config), config.scans_layers)


def require_decoder(config: Model) -> None:
    if config.shape != "decoder":
        raise InputError(f"Longer contexts and retrieval tasks are for decoders, and this is an {config.shape}.")


def _by_layer_and_head(scores: Scores, measure: str) -> list[Float[np.ndarray, "heads *bins"]]:
    """One measure for every layer that gave statistics. A layer that lacks it gets NaN for each of its heads."""
    missing = [None] * len(scores.layers)
    filled = []
    for values, entropy in zip(scores.heads.get(measure, missing), scores.heads.get("entropy_bits", []), strict=True):
        heads = 0 if entropy is None else len(entropy)
        filled.append(np.full(heads, np.nan) if values is None else values)
    return filled


def _target_count(text: Corpus | Pairs) -> int:
    """The number of targets in a whole text. The end of a translation is a target too."""
    return int(text.target.offsets[-1] if isinstance(text, Pairs) else document_tokens(text).sum())
