"""A model's loss, attention statistics and layer metrics on rows of data."""

import dataclasses
import math
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from attnlab.attention.documents import document_bounds, positions_in_documents
from attnlab.data.batches import Batch, Rows, evaluation_readers
from attnlab.errors import InputError
from attnlab.evaluation.by_layer import ByLayer
from attnlab.evaluation.heads import HeadSums, PerLayer, combine, head_means, sum_heads
from attnlab.evaluation.losses import read_batch, token_losses
from attnlab.models.context import Probe
from attnlab.models.transformer import Transformer
from attnlab.progress import track
from attnlab.sharding.placement import place_batch, replicated

_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


class NonFiniteError(InputError):
    """A score is infinite or not a number."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """What `Scorer` measures on the targets of some rows."""

    tokens: int  # the number of targets
    byte_count: float  # the size of the text that those targets stand for
    real_context: dict[str, float]  # the least, mean and most tokens of its own document that a target's row held
    loss: float  # in nats per token
    accuracy: float  # the fraction of targets that were the likeliest token
    exact: float  # the fraction of rows in which every target was
    position_losses: Float[np.ndarray, "length"]  # summed, by the target's position in its document and row
    position_counts: Float[np.ndarray, "length"]
    layers: list[str]  # those that gave statistics, so it may be empty
    heads: dict[str, PerLayer]  # as `head_means` gives them, in the order of `layers`
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # the layers' own, as in `Output.metrics`

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < _LARGEST_EXPONENT else math.inf

    @property
    def bits_per_byte(self) -> float:
        total_bits = self.loss * self.tokens / math.log(2)
        return total_bits / self.byte_count if self.byte_count else math.inf

    def require_finite(self, setting: str) -> None:
        """Refuses scores that are not finite. `setting` begins the message, and says where they were taken."""
        measures: dict[str, Any] = {"loss": [self.loss], "perplexity": [self.perplexity], **self.heads}
        measures.pop("max_logit", None)  # it is rightly -inf for a head whose keys are all masked
        for name, per_layer in measures.items():
            if not all(values is None or np.isfinite(values).all() for values in per_layer):
                raise NonFiniteError(
                    f"{setting}, the model's {name.replace('_', ' ')} is not finite. "
                    "Its weights may have diverged, or a layer may overflow."
                )
        if not self.byte_count:
            raise NonFiniteError(f"{setting}, the targets stand for no text, so they have no bits per byte.")

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("bits_per_byte", "perplexity", "loss", "accuracy", "tokens")}

    def by_position(self, bins: int = 32) -> list[dict[str, Any]]:
        """The mean loss in equal ranges of positions, leaving out those without a target."""
        ranges = []
        for positions in np.array_split(np.arange(len(self.position_losses)), bins):
            if tokens := int(self.position_counts[positions].sum()):
                loss = self.position_losses[positions].sum() / tokens
                ranges.append({"first": positions[0], "last": positions[-1], "tokens": tokens, "loss": loss})
        return ranges


class Scorer:
    """Scores a model of one structure, with any weights. It compiles once for each shape of batch.

    Args:
        structure: the model without its weights.
        mesh: the devices on which the weights lie, and on which the batches are placed.
        byte_lengths: the size of each token's text, from the tokenizer.
        probe: gives a dict of further measures for each query, whose means join `Scores.heads`.
    """

    def __init__(
        self,
        structure: nnx.GraphDef,
        mesh: Mesh,
        byte_lengths: Int[np.ndarray, "vocabulary"],
        probe: Probe | None = None,
    ) -> None:
        def sum_batch(weights: Any, batch: Batch) -> _Totals:
            return _sum_batch(nnx.merge(structure, weights), batch, byte_lengths, probe)

        self._mesh = mesh
        self._sum_batch = jax.jit(sum_batch, out_shardings=replicated(mesh))

    def __call__(self, weights: Any, rows: Rows, batch_size: int, limit: int | None = None, label: str = "") -> Scores:
        """Scores all rows, or `limit` of them spread evenly. A `label` asks for a progress bar."""
        readers = evaluation_readers(rows, batch_size, limit)
        totals = None
        previous = None
        with jax.set_mesh(self._mesh):
            for read in track(readers, label, len(readers)):
                current = self._sum_batch(weights, place_batch(self._mesh, batch_size, read))
                # The host fetches the previous batch while the device computes this one, so the device never waits.
                totals = _accumulate(totals, previous)
                previous = current
        totals = _accumulate(totals, previous)
        if totals is None or not totals.position_counts.any():
            raise InputError("The text to evaluate on is too short: it has no token to score.")
        return _scores_of(totals)


def real_contexts(shape: str, batch: Batch) -> Int[Array, "batch length"]:
    """How many tokens the row offers to each prediction, whichever of them the attention then reads.

    A decoder has its document up to the target. An encoder has both sides, and a translation has its source too.
    """
    segment_ids = jnp.asarray(batch.segment_ids)
    if shape == "encoder":
        start, end = document_bounds(segment_ids)
        return end - start
    before_target = positions_in_documents(segment_ids) + 1
    if batch.source_segment_ids is None:
        return before_target
    source_ids = jnp.asarray(batch.source_segment_ids)
    source_lengths = jax.vmap(lambda ids: jnp.bincount(ids, length=source_ids.shape[1] + 1))(source_ids)
    return before_target + jnp.take_along_axis(source_lengths, segment_ids, axis=1)


class _Totals(NamedTuple):
    """Sums over the targets of one or more batches."""

    byte_count: Array
    position_losses: Float[Array, "length"]
    position_counts: Float[Array, "length"]
    context_counts: Int[Array, "contexts"]  # how many targets have each length of real context
    wrong_targets: Array
    rows: Array  # those that have a target
    wrong_rows: Array
    input_tokens: Array  # all that are not padding, whether they are scored or not
    metrics: dict[str, Array]  # each batch's mean, times its `input_tokens`
    heads: ByLayer[HeadSums]


def _sum_batch(model: Transformer, batch: Batch, byte_lengths: np.ndarray, probe: Probe | None) -> _Totals:
    output, targets, scored = read_batch(model, batch, probe=probe)
    losses, predictions = token_losses(output.hidden, model.vocabulary.output_table, targets)
    wrong = scored & (predictions != targets)

    # A model may have outputs for only the last positions of a row.
    outputs = targets.shape[1]
    positions = positions_in_documents(jnp.asarray(batch.segment_ids))[:, -outputs:]
    contexts = real_contexts(model.config.shape, batch)[:, -outputs:]

    length = batch.tokens.shape[1]
    longest_context = length + (0 if batch.source is None else batch.source.shape[1])
    input_tokens = jnp.count_nonzero(batch.segment_ids)
    return _Totals(
        byte_count=(jnp.asarray(byte_lengths)[targets] * scored).sum(),
        position_losses=jnp.zeros(length).at[positions].add(jnp.where(scored, losses, 0.0)),
        position_counts=jnp.zeros(length).at[positions].add(scored.astype(jnp.float32)),
        context_counts=jnp.zeros(longest_context + 1, jnp.int32).at[contexts].add(scored.astype(jnp.int32)),
        wrong_targets=wrong.sum(),
        rows=scored.any(axis=1).sum(),
        wrong_rows=wrong.any(axis=1).sum(),
        input_tokens=input_tokens,
        metrics=OrderedDict((name, mean * input_tokens) for name, mean in output.metrics.items()),
        heads=sum_heads(model.config, output.stats, scored),
    )


def _accumulate(totals: _Totals | None, batch: _Totals | None) -> _Totals | None:
    """Fetches a batch's sums from the device, and adds them to the totals in float64."""
    if batch is None:
        return totals
    on_host: _Totals = jax.tree.map(lambda x: np.asarray(x, np.float64), batch)
    if totals is None:
        return on_host
    added = jax.tree.map(np.add, totals, on_host)
    return added._replace(heads=combine(totals.heads, on_host.heads))  # the largest logits do not add


def _scores_of(totals: _Totals) -> Scores:
    tokens = int(totals.position_counts.sum())
    contexts = np.flatnonzero(totals.context_counts)
    mean_context = float(np.average(contexts, weights=totals.context_counts[contexts]))
    return Scores(
        tokens=tokens,
        byte_count=float(totals.byte_count),
        real_context={"least": int(contexts.min()), "mean": mean_context, "most": int(contexts.max())},
        loss=float(totals.position_losses.sum()) / tokens,
        accuracy=1 - float(totals.wrong_targets) / tokens,
        exact=1 - float(totals.wrong_rows / totals.rows),
        position_losses=np.asarray(totals.position_losses),
        position_counts=np.asarray(totals.position_counts),
        layers=list(totals.heads),
        heads=head_means(totals.heads),
        metrics={name: float(total / totals.input_tokens) for name, total in totals.metrics.items()},
    )
