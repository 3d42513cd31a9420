"""Textbook attention on the full matrix. It shares no softmax with the kernels, so that it can judge them.

The matrix has a column for each key of the sequence, and then one for each row of every part's `Memory`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attnlab.attention import padding
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Memory, Viewpoint
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import PairBias
from attnlab.kernels.softmax import FLOOR, LOG2_E, MASK_VALUE

type Matrix = Float[Array, "batch heads queries columns"]


class Softmax(NamedTuple):
    """Each query's softmax, before dropout."""

    weights: Matrix  # They sum to 1 with the weight of a learned sink, which has no column here.
    lse: Float[Array, "batch heads queries"]  # in natural units
    entropy: Float[Array, "batch heads queries"]  # in bits
    max_logit: Float[Array, "batch heads queries"]


def attend(inputs: AttentionInputs) -> Result:
    softmax = weights(inputs)
    v = _for_each_query_head(inputs, [source.v for source in _key_sources(inputs)])
    out = jnp.einsum("bhqk,bkhd->bqhd", _dropped(inputs, softmax.weights), v, precision="highest")
    result = Result(out.astype(inputs.q.dtype), softmax.lse * LOG2_E, softmax.entropy, softmax.max_logit)
    return padding.ignore_cotangents(result, inputs.queries) if inputs.packed else result


def weights_after_dropout(inputs: AttentionInputs) -> Matrix:
    return _dropped(inputs, weights(inputs).weights)


def weights(inputs: AttentionInputs) -> Softmax:
    """The softmax over the keys that each query sees, and over any learned sink."""
    is_visible = mask(inputs)[:, None]
    logits = _logits(inputs, Viewpoint(inputs.q, inputs.queries.position), is_visible)
    for index, part in enumerate(inputs.parts):
        if part.viewpoint is not None:
            in_part = mask(inputs, only=index)[:, None]
            logits = jnp.where(in_part, _logits(inputs, part.viewpoint, in_part), logits)
    if (pair_mask := inputs.full_scoring.mask) is not None:
        rows = inputs.queries.position[0] - pair_mask.query_offset
        is_visible &= jnp.take(pair_mask.values, rows, axis=2, mode="clip")
    is_visible &= ~(logits * LOG2_E < FLOOR)  # Written so, a NaN stays visible.
    if inputs.top_k is not None:
        best_first = jnp.argsort(jnp.where(is_visible, -logits, jnp.inf), axis=-1, stable=True)
        rank = jnp.argsort(best_first, axis=-1)
        is_visible &= rank < inputs.top_k
    max_logit = jnp.where(is_visible, logits, -jnp.inf).max(axis=-1)

    columns = logits.shape[-1]
    if inputs.sink_logits is not None:
        sink = jnp.broadcast_to(inputs.sink_logits[:, None, None], (*logits.shape[:-1], 1))
        logits = jnp.concatenate([logits, sink], axis=-1)
        is_visible = jnp.concatenate([is_visible, is_visible.any(axis=-1, keepdims=True)], axis=-1)
    logits = jnp.where(is_visible, logits, MASK_VALUE)
    p = jnp.where(is_visible, jax.nn.softmax(logits, axis=-1), 0.0)
    entropy = -(p * jnp.log2(jnp.where(p > 0, p, 1.0))).sum(axis=-1)  # log2(0) would make the gradient NaN.
    return Softmax(p[..., :columns], jax.nn.logsumexp(logits, axis=-1), entropy, max_logit)


def mask(inputs: AttentionInputs, only: int | None = None) -> Bool[Array, "batch queries columns"]:
    """The keys that lie in each query's spans: those of every part, or `only` those of the part with that index."""
    position = inputs.queries.position
    in_sequence = jnp.zeros((*position.shape, inputs.k.shape[1]), bool)
    in_memories = []
    for index, part in enumerate(inputs.parts):
        _, keys, _, _ = inputs.key_shape(part)
        in_part = part.dense_mask(position, jnp.arange(keys)) & (only in (None, index))
        if part.memory is None:
            in_sequence |= in_part
        else:
            in_memories.append(in_part)
    return jnp.concatenate([in_sequence, *in_memories], axis=-1)


def _logits(inputs: AttentionInputs, viewpoint: Viewpoint, is_visible: Bool[Array, "batch 1 queries keys"]) -> Matrix:
    """score_mod(scale * q . k) + bias, for the queries of `viewpoint`."""
    scoring = inputs.scoring
    sources = _key_sources(inputs)
    k = _for_each_query_head(inputs, [source.k for source in sources])
    scaled = jnp.einsum("bqhd,bkhd->bhqk", viewpoint.q.astype(k.dtype), k, precision="highest") * scoring.scale
    batch, head = _batch_and_head(inputs)
    query = viewpoint.positions[:, None, :, None]
    key = jnp.concatenate([source.positions for source in sources], axis=1)[:, None, None, :]
    logits = scoring.apply_score_mod(jnp.where(is_visible, scaled, 0.0), batch, head, query, key)
    if scoring.bias is None:
        return logits
    if isinstance(scoring.bias, PairBias):  # Its rows belong to the queries themselves, whatever the viewpoint.
        query = inputs.queries.position[:, None, :, None]
    return logits + scoring.bias.values[scoring.bias.index(batch, head, query, key)].astype(jnp.float32)


def _dropped(inputs: AttentionInputs, p: Matrix) -> Matrix:
    """The weights after dropout, with the drops that the kernels draw."""
    dropout = inputs.scoring.dropout
    if dropout is None:
        return p
    batch, head = _batch_and_head(inputs)
    query = inputs.queries.position[:, None, :, None]
    factors = [dropout.factor(batch, head, query, jnp.arange(inputs.k.shape[1]))]
    for part in inputs.parts:
        if part.memory is not None:
            folded_row = jnp.arange(part.memory.k.shape[1]) // part.step
            factors.append(dataclasses.replace(dropout, salt=part.dropout_salt).factor(batch, head, query, folded_row))
    return p * jnp.concatenate(factors, axis=-1)


def _batch_and_head(inputs: AttentionInputs) -> tuple[Array, Array]:
    """Indices that broadcast against the matrix."""
    batch, _, heads, _ = inputs.q.shape
    return jnp.arange(batch)[:, None, None, None], jnp.arange(heads)[:, None, None]


def _key_sources(inputs: AttentionInputs) -> list[Memory]:
    """The keys and values, in the order of the matrix's columns."""
    return [inputs.sequence, *(part.memory for part in inputs.parts if part.memory)]


def _for_each_query_head(inputs: AttentionInputs, arrays: list[Array]) -> Float[Array, "batch columns heads dim"]:
    """Keys or values, joined, in float32 or wider, and with a head for each query head."""
    x = jnp.concatenate(arrays, axis=1)
    q_heads_per_kv_head = inputs.q.shape[2] // x.shape[2]
    return jnp.repeat(x.astype(jnp.promote_types(x.dtype, jnp.float32)), q_heads_per_kv_head, axis=2)
