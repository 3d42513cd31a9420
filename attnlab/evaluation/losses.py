"""Runs a model on a batch, and scores its targets a chunk at a time so that the full logits never exist."""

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

CHUNK_LOGITS = 2**26  # the most logits that one device holds at a time

type Hidden = Float[Array, "batch length width"]
type Table = Float[Array, "vocabulary width"]  # the output embeddings
type Targets = Int[Array, "batch length"]
type PerToken = Float[Array, "batch length"]


def read_batch(
    model: Transformer, batch: Batch, key: PRNGKeyArray | None = None, **options: Any
) -> tuple[Output, Targets, Bool[Array, "batch length"]]:
    """Returns the model's output, the targets that line up with it, and which of those are scored.

    `options` are passed on to `model.read`.
    """
    segment_ids = jnp.asarray(batch.segment_ids)
    if batch.source is not None:
        options |= {"source": batch.source, "source_segment_ids": batch.source_segment_ids}
    output = model.read(jnp.asarray(batch.tokens), segment_ids, key=key, **options)

    scored = jnp.asarray(batch.scored)
    if prefix := model.config.unscored_prefix:
        scored &= positions_in_documents(segment_ids) >= prefix
    outputs = output.hidden.shape[1]  # a model may have outputs for only the last positions
    return output, jnp.asarray(batch.targets)[:, -outputs:], scored[:, -outputs:]


def token_losses(hidden: Hidden, table: Table, targets: Targets) -> tuple[PerToken, Targets]:
    """Returns each target's cross-entropy in nats, and the likeliest token at its position."""

    def on_one_device(hidden: Hidden, table: Table, targets: Targets) -> tuple[PerToken, Targets]:
        def score_chunk(chunk: tuple[Hidden, Targets]) -> tuple[PerToken, Targets]:
            chunk_hidden, chunk_targets = chunk
            chunk_logits = logits(chunk_hidden, table)
            losses, _ = cross_entropy(chunk_logits, chunk_targets)
            return losses, chunk_logits.argmax(axis=-1)

        losses, predictions = lax.map(score_chunk, cut_into_chunks(table, hidden, targets))
        length = hidden.shape[1]
        return chunks.join(losses, length), chunks.join(predictions, length)

    return on_each_device(on_one_device, hidden, table, targets)


def cross_entropy(scores: Float[Array, "*tokens vocabulary"], targets: Int[Array, "*tokens"]) -> tuple[Array, Array]:
    """Returns each target's cross-entropy, and the log-sum-exp of its logits."""
    lse = jax.nn.logsumexp(scores, axis=-1)
    target_scores = jnp.take_along_axis(scores, targets[..., None], axis=-1)[..., 0]
    return lse - target_scores, lse


def on_each_device[T](function: Callable[..., T], hidden: Hidden, table: Table, *per_token: Array) -> T:
    """Calls `function(hidden, table, *per_token)` on each device's own tokens, with the table gathered once."""

    def run(weights: dict[str, Table], hidden: Hidden, *per_token: Array) -> T:
        return function(hidden, weights["unembedding"], *per_token)

    return on_own_tokens(run, {"unembedding": table}, hidden.dtype, hidden, *per_token)


def cut_into_chunks(table: Table, hidden: Hidden, *per_token: Array) -> tuple[Array, ...]:
    """Cuts each array along the sequence, into chunks that give at most about `CHUNK_LOGITS` logits."""
    batch, length, _ = hidden.shape
    tokens_in_a_chunk = max(CHUNK_LOGITS // len(table), 1)
    count = chunks.chunk_count(batch, length, tokens_in_a_chunk)
    return tuple(chunks.cut(x, count) for x in (hidden, *per_token))
