"""Cross-entropy over the vocabulary, a chunk of the sequence at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attnlab.attention.documents import positions_in_documents
from attnlab.data.batches import Batch
from attnlab.models.layers import logits
from attnlab.models.transformer import Output, Transformer
from attnlab.sharding import chunks
from attnlab.sharding.own_tokens import on_own_tokens

CHUNK_LOGITS = 2**26  # on each device

type Hidden = Float[Array, "batch length width"]
type Table = Float[Array, "vocabulary width"]
type Targets = Int[Array, "batch length"]
type PerToken = Float[Array, "batch length"]


def read_batch(
    model: Transformer, batch: Batch, key: PRNGKeyArray | None = None, **options: Any
) -> tuple[Output, Targets, Bool[Array, "batch length"]]:
    """The model's output, with the targets that it lines up with and which of them count. Takes `read`'s options."""
    tokens, segment_ids, targets, scored = (jnp.asarray(x) for x in batch[:4])
    if batch.source is not None:
        options |= {"source": batch.source, "source_segment_ids": batch.source_segment_ids}
    output = model.read(tokens, segment_ids, key=key, **options)
    if prefix := model.config.unscored_prefix:
        scored &= positions_in_documents(segment_ids) >= prefix
    outputs = output.hidden.shape[1]
    return output, targets[:, -outputs:], scored[:, -outputs:]


def token_losses(hidden: Hidden, table: Table, targets: Targets) -> tuple[PerToken, Targets]:
    """Each target's loss in nats, and the likeliest token in its place."""
    return _on_each_device(_token_losses, hidden, table, targets)


def total_loss(hidden: Hidden, table: Table, targets: Targets, weights: PerToken) -> Float[Array, ""]:
    """The weighted sum of the targets' losses. The weights get no gradient."""

    def own_sum(*arrays: Array) -> Float[Array, "1 1"]:
        return _total_loss(*arrays).reshape(1, 1)

    return _on_each_device(own_sum, hidden, table, targets, weights).sum()


def _on_each_device[T](function: Callable[..., T], hidden: Hidden, table: Table, *per_token: Array) -> T:
    def run(weights: dict[str, Table], hidden: Hidden, *per_token: Array) -> T:
        return function(hidden, weights["unembedding"], *per_token)

    return on_own_tokens(run, {"unembedding": table}, hidden.dtype, hidden, *per_token)


def _token_losses(hidden: Hidden, table: Table, targets: Targets) -> tuple[PerToken, Targets]:
    def score(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        h, target = chunk
        scores = logits(h, table)
        return _cross_entropy(scores, target)[0], scores.argmax(axis=-1)

    losses, guesses = lax.map(score, _chunks(table, hidden, targets))
    return chunks.join(losses, hidden.shape[1]), chunks.join(guesses, hidden.shape[1])


@jax.custom_vjp
def _total_loss(hidden: Hidden, table: Table, targets: Targets, weights: PerToken) -> Float[Array, ""]:
    return (_token_losses(hidden, table, targets)[0] * weights).sum()


def _loss_and_gradients(hidden: Hidden, table: Table, targets: Targets, weights: PerToken) -> tuple[Array, tuple]:
    """Takes the gradients while each chunk's logits are at hand, which saves computing them twice."""

    def visit(d_table: Table, chunk: tuple) -> tuple[Table, Any]:
        h, target, weight = chunk
        scores = logits(h, table)
        losses, lse = _cross_entropy(scores, target)
        d_scores = (jnp.exp(scores - lse[..., None]) - jax.nn.one_hot(target, len(table))) * weight[..., None]
        d_scores = d_scores.astype(h.dtype)
        d_table += jnp.einsum("btv,btw->vw", d_scores, h, preferred_element_type=jnp.float32)
        return d_table, ((losses * weight).sum(), d_scores @ table)

    zeros = jnp.zeros_like(table, jnp.float32)
    d_table, (losses, d_hidden) = lax.scan(visit, zeros, _chunks(table, hidden, targets, weights))
    return losses.sum(), (chunks.join(d_hidden, hidden.shape[1]), d_table.astype(table.dtype))


def _scale_gradients(gradients: tuple[Hidden, Table], d_loss: Array) -> tuple:
    return *((gradient * d_loss).astype(gradient.dtype) for gradient in gradients), None, None


_total_loss.defvjp(_loss_and_gradients, _scale_gradients)


def _cross_entropy(scores: Float[Array, "*tokens vocabulary"], targets: Int[Array, "*tokens"]) -> tuple[Array, Array]:
    lse = jax.nn.logsumexp(scores, axis=-1)
    return lse - jnp.take_along_axis(scores, targets[..., None], axis=-1)[..., 0], lse


def _chunks(table: Table, *arrays: Array) -> tuple:
    batch, length, *_ = arrays[0].shape
    count = chunks.chunk_count(batch, length, max(CHUNK_LOGITS // len(table), 1))
    return tuple(chunks.cut(x, count) for x in arrays)
