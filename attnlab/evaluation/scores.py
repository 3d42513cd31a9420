"""A model's loss and attention entropy on rows of data."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from attnlab.attention.documents import document_bounds, positions_in_documents
from attnlab.data.batches import Batch, Rows, evaluation_readers
from attnlab.errors import InputError
from attnlab.evaluation.heads import PerLayer, combine, head_means, sum_heads
from attnlab.evaluation.losses import read_batch, token_losses
from attnlab.models.context import Probe
from attnlab.progress import track
from attnlab.sharding.placement import place_batch, place_weights, replicated


class NonFiniteError(InputError):
    """A score is infinite or not a number."""


@dataclasses.dataclass(frozen=True)
class Scores:
    tokens: int
    byte_count: float  # of the text of those tokens
    real_context: dict[str, float]  # the least, mean and most tokens of its own document that a target's row held
    loss: float  # nats a token
    accuracy: float  # the share of targets that were the likeliest token
    exact: float  # the share of rows in which all were
    position_losses: Float[np.ndarray, "length"]  # summed, by the target's position in its document and row
    position_counts: Float[np.ndarray, "length"]
    layers: list[str]
    heads: dict[str, PerLayer]  # by measure

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf

    @property
    def bits_per_byte(self) -> float:
        return self.loss * self.tokens / math.log(2) / self.byte_count if self.byte_count else math.inf

    def require_finite(self, setting: str) -> None:
        """`setting` begins the message, and says where the scores were taken."""
        values: dict[str, Any] = {"loss": [self.loss], "perplexity": [self.perplexity], **self.heads}
        values.pop("max_logit", None)  # it is -inf for a head that sees no key
        for name, arrays in values.items():
            if not all(array is None or np.isfinite(array).all() for array in arrays):
                raise NonFiniteError(
                    f"{setting}, the model's {name.replace('_', ' ')} is not finite. "
                    "Its weights may have diverged, or a layer may overflow."
                )
        if not self.byte_count:
            raise NonFiniteError(f"{setting}, the targets stand for no text, so they have no bits per byte.")

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("bits_per_byte", "perplexity", "loss", "accuracy", "tokens")}

    def by_position(self, bins: int = 32) -> list[dict[str, Any]]:
        """The mean loss in equal stretches of positions, leaving out those without a target."""
        stretches = np.array_split(np.arange(len(self.position_losses)), bins)
        return [
            {"first": at[0], "last": at[-1], "tokens": count, "loss": self.position_losses[at].sum() / count}
            for at in stretches
            if (count := int(self.position_counts[at].sum()))
        ]


class Scorer:
    """Compiles once for each shape of batch. `byte_lengths` is the tokenizer's."""

    def __init__(
        self,
        structure: nnx.GraphDef,
        mesh: Mesh,
        byte_lengths: Int[np.ndarray, "vocabulary"],
        probe: Probe | None = None,
    ) -> None:
        def sum_batch(weights: Any, batch: Batch) -> dict[str, Any]:
            model = nnx.merge(structure, weights)
            output, targets, scored = read_batch(model, batch, probe=probe)
            losses, guesses = token_losses(output.hidden, model.vocabulary.output_table, targets)
            positions = positions_in_documents(jnp.asarray(batch.segment_ids))[:, -targets.shape[1] :]
            by_position = jnp.zeros(batch.tokens.shape[1]).at[positions]
            wrong = scored & (guesses != targets)
            contexts = real_contexts(model.config.shape, batch)[:, -targets.shape[1] :]
            most_context = batch.tokens.shape[1] + (0 if batch.source is None else batch.source.shape[1])
            return {
                "bytes": (jnp.asarray(byte_lengths)[targets] * scored).sum(),
                "by_context": jnp.zeros(most_context + 1, jnp.int32).at[contexts].add(scored.astype(jnp.int32)),
                "losses": by_position.add(jnp.where(scored, losses, 0.0)),
                "counts": by_position.add(scored.astype(jnp.float32)),
                "wrong": wrong.sum(),
                "rows": scored.any(axis=1).sum(),
                "wrong_rows": wrong.any(axis=1).sum(),
                "heads": sum_heads(model.config, output.stats, scored),
            }

        self._mesh, self._sum_batch = mesh, jax.jit(sum_batch, out_shardings=replicated(mesh))

    def __call__(self, weights: Any, rows: Rows, batch_size: int, limit: int | None = None, label: str = "") -> Scores:
        """Scores all rows, or `limit` of them spread evenly. A `label` asks for a progress bar."""
        weights, readers = place_weights(self._mesh, weights), evaluation_readers(rows, batch_size, limit)
        total, pending = None, None
        with jax.set_mesh(self._mesh):
            for read in track(readers, label, len(readers)):
                sums = self._sum_batch(weights, place_batch(self._mesh, batch_size, read))
                total, pending = _add(total, pending), sums  # a batch behind, so that the device never waits
        total = _add(total, pending)
        if not (tokens := int(total["counts"].sum())):
            raise InputError("The text to evaluate on is too short: it has no token to score.")
        contexts = np.flatnonzero(total["by_context"])
        mean_context = float(np.average(contexts, weights=total["by_context"][contexts]))
        return Scores(
            tokens=tokens,
            byte_count=float(total["bytes"]),
            real_context={"least": int(contexts[0]), "mean": mean_context, "most": int(contexts[-1])},
            loss=float(total["losses"].sum()) / tokens,
            accuracy=1 - float(total["wrong"]) / tokens,
            exact=1 - float(total["wrong_rows"] / total["rows"]),
            position_losses=total["losses"],
            position_counts=total["counts"],
            layers=list(total["heads"]),
            heads=head_means(total["heads"]),
        )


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


def _add(total: Any, sums: Any) -> Any:
    sums = jax.tree.map(lambda x: np.asarray(x, np.float64), sums)
    if total is None:
        return sums
    heads = combine(total["heads"], sums["heads"])
    return {name: heads if name == "heads" else total[name] + sums[name] for name in total}
