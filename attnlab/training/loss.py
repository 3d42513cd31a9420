"""The training loss of one microbatch: the cross-entropy, the experiment's loss terms, and the layers' own losses."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attnlab.data.batches import Batch
from attnlab.errors import InputError
from attnlab.evaluation import heads
from attnlab.evaluation.losses import read_batch
from attnlab.models.transformer import Transformer
from attnlab.training.cross_entropy import LsePenalty, summed_loss, vocabulary_lse
from attnlab.training.loss_terms import LossInputs, LossTerm, LseTerm
from attnlab.training.throughput import visible_pairs

CROSS_ENTROPY = "train/loss"

type ByTag = dict[str, Float[Array, ""]]  # the keys are TensorBoard's tags


class BatchSums(NamedTuple):
    """What a step logs. Each mean is kept as a total and a count, so that microbatches combine exactly."""

    totals: ByTag
    counts: ByTag
    heads: dict[str, heads.HeadSums]
    pairs: dict[str, Float[Array, ""]]  # for each layer, the (query, key) pairs that its heads score

    def combine(self, other: "BatchSums") -> "BatchSums":
        return BatchSums(
            totals=optax.tree.add(self.totals, other.totals),
            counts=optax.tree.add(self.counts, other.counts),
            heads=heads.combine(self.heads, other.heads),
            pairs=optax.tree.add(self.pairs, other.pairs),
        )

    def empty_like(self) -> "BatchSums":
        return optax.tree.zeros_like(self)._replace(heads=heads.empty_like(self.heads))

    def means(self) -> ByTag:
        return {tag: total * reciprocal(self.counts[tag]) for tag, total in self.totals.items()}


def microbatch_loss(
    model: Transformer,
    terms: Sequence[LossTerm],
    batch: Batch,
    key: PRNGKeyArray,
    step: Int[Array, ""],
    batch_counts: ByTag | None = None,
) -> tuple[Float[Array, ""], BatchSums]:
    """Returns this microbatch's share of `scored targets * training loss`, and what is to be logged.

    Args:
        batch_counts: the `counts` of the whole batch, where this is one of several microbatches. They are needed
            because a term may be a mean over other things than the scored targets.
    """
    reads_stats = any(term.reads_stats for term in terms)
    output, targets, scored = read_batch(model, batch, key, per_query_entropy=reads_stats)
    table = model.vocabulary.output_table
    target_count = scored.sum().astype(jnp.float32)
    token_count = (jnp.asarray(batch.segment_ids) != 0).sum().astype(jnp.float32)
    lse_terms = {tag: term for tag, term in tagged(terms).items() if isinstance(term, LseTerm)}
    other_terms = {tag: term for tag, term in tagged(terms).items() if tag not in lse_terms}

    penalties = [LsePenalty(term.of_lse, term.weight_at(step)) for term in lse_terms.values()]
    vocabulary = summed_loss(output.hidden, table, targets, scored.astype(jnp.float32), penalties)
    totals = {CROSS_ENTROPY: vocabulary.cross_entropy} | dict(zip(lse_terms, vocabulary.penalties, strict=True))
    counts = dict.fromkeys(totals, target_count)

    weights: dict[str, Any] = {}  # of the means that are yet to be added to the loss
    if other_terms:
        lse = vocabulary_lse(output.hidden, table)  # the compiler drops this unless a term reads it
        inputs = LossInputs(output, targets, scored, lse, step, model.config)
        for tag, term in other_terms.items():
            totals[tag], counts[tag] = _total_and_count(term, term(inputs), scored)
            weights[tag] = term.weight_at(step)
    layer_losses = _with_prefix("layer_losses", output.losses)
    for tag, mean in (layer_losses | _with_prefix("layer_metrics", output.metrics)).items():
        totals[tag] = mean * token_count
        counts[tag] = token_count
    weights |= dict.fromkeys(layer_losses, 1.0)

    loss = vocabulary.total
    batch_counts = lax.stop_gradient(batch_counts or counts)
    for tag, weight in weights.items():
        loss += weight * totals[tag] * reciprocal(batch_counts[tag]) * jnp.maximum(batch_counts[CROSS_ENTROPY], 1)

    head_sums = heads.sum_heads(model.config, output.stats, scored)
    return loss, BatchSums(totals, counts, head_sums, visible_pairs(output.stats))


def has_extra_losses(sums: BatchSums) -> bool:
    """Whether the training loss is more than the cross-entropy."""
    return any(tag.startswith(("loss_terms/", "layer_losses/")) for tag in sums.totals)


def tagged(terms: Sequence[LossTerm]) -> dict[str, LossTerm]:
    """Each term under its tag, such as "loss_terms/ZLoss". A second term of one class gets "loss_terms/ZLoss_2"."""
    occurrences: collections.Counter[str] = collections.Counter()
    by_tag = {}
    for term in terms:
        name = type(term).__name__
        occurrences[name] += 1
        suffix = f"_{occurrences[name]}" if occurrences[name] > 1 else ""
        by_tag[f"loss_terms/{name}{suffix}"] = term
    return by_tag


def reciprocal(count: Float[Array, ""]) -> Float[Array, ""]:
    """1 / count. A total over nothing is 0, and dividing it leaves it so."""
    return 1 / jnp.where(count > 0, count, 1)


def _with_prefix(prefix: str, values: Mapping[str, Array]) -> ByTag:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _total_and_count(term: LossTerm, result: Any, scored: Bool[Array, "batch outputs"]) -> tuple[Array, Array]:
    """Brings each of the forms that a term may return to a total and a count."""
    target_count = scored.sum().astype(jnp.float32)
    if isinstance(result, tuple) and [jnp.shape(each) for each in result] == [(), ()]:
        total, count = result
        return jnp.asarray(total, jnp.float32), jnp.asarray(count, jnp.float32)
    shape = () if isinstance(result, int | float) else getattr(result, "shape", None)
    if shape == scored.shape:
        return result.astype(jnp.float32).sum(where=scored), target_count
    if shape == ():
        return jnp.asarray(result, jnp.float32) * target_count, target_count
    found = type(result).__name__ if shape is None else f"an array of shape {list(shape)}"
    raise InputError(
        f"{type(term).__name__} must return an array [batch, outputs] = {list(scored.shape)}, a pair of scalars "
        f"(total, count), or a scalar, not {found}."
    )
