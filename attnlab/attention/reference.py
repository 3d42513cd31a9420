"""Textbook attention on the full matrix. It shares no arithmetic with the kernels, so that it can judge them."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Viewpoint
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import PairBias
from attnlab.kernels.softmax import FLOOR, LOG2_E, MASK_VALUE


def attend(call: AttentionInputs) -> Result:
    p, lse = weights(call)
    out = jnp.einsum("bhqk,bkhd->bqhd", p, _all_keys(call)[1], precision="highest")
    entropy = -(p * jnp.log2(jnp.where(p > 0, p, 1.0))).sum(axis=-1)  # log2(0) would make the gradient NaN
    return call.ignoring_padding_cotangents(Result(out.astype(call.q.dtype), lse * LOG2_E, entropy))


def weights(
    call: AttentionInputs,
) -> tuple[Float[Array, "batch heads queries keys"], Float[Array, "batch heads queries"]]:
    """The weights and their natural log-sum-exp. The keys of parts that bring their own follow the others."""
    seen = mask(call)[:, None]
    scores = _scores(call, Viewpoint(call.q, call.queries.position), seen)
    for index, part in enumerate(call.parts):
        if part.viewpoint is not None:
            in_part = mask(call, only=index)[:, None]
            scores = jnp.where(in_part, _scores(call, part.viewpoint, in_part), scores)
    seen &= ~(scores * LOG2_E < FLOOR)
    if call.top_k is not None:
        order = jnp.argsort(jnp.where(seen, -scores, jnp.inf), axis=-1, stable=True)
        seen &= jnp.argsort(order, axis=-1) < call.top_k
    scores = jnp.where(seen, scores, MASK_VALUE)
    return jnp.where(seen, jax.nn.softmax(scores, axis=-1), 0.0), jax.nn.logsumexp(scores, axis=-1)


def _scores(
    call: AttentionInputs, viewpoint: Viewpoint, seen: Bool[Array, "batch 1 queries keys"]
) -> Float[Array, "batch heads queries keys"]:
    scoring, (k, _, key_positions) = call.scoring, _all_keys(call)
    scores = jnp.einsum("bqhd,bkhd->bhqk", viewpoint.q.astype(k.dtype), k, precision="highest") * scoring.scale
    batch, head = jnp.arange(len(k))[:, None, None, None], jnp.arange(k.shape[2])[:, None, None]
    query, key = viewpoint.positions[:, None, :, None], key_positions[:, None, None, :]
    scores = dataclasses.replace(scoring, bias=None).modify(jnp.where(seen, scores, 0.0), batch, head, query, key)
    if isinstance(scoring.bias, PairBias):  # its rows are the queries themselves, from any viewpoint
        query = call.queries.position[:, None, :, None]
    return dataclasses.replace(scoring, score_mod=None).modify(scores, batch, head, query, key)


def mask(call: AttentionInputs, only: int | None = None) -> Bool[Array, "batch queries keys"]:
    """The keys that each query sees through any part, or through `only` the part with that index."""
    position = call.queries.position[..., None]
    columns = [jnp.zeros((*position.shape[:2], call.k.shape[1]), bool)]
    for index, part in enumerate(call.parts):
        key = jnp.arange(call.key_shape(part)[1])
        start, end = (jnp.expand_dims(bound, -1) for bound in (part.start, part.end))
        seen = (key >= start) & (key < end) & ((position - key) % part.step == 0) & (only in (None, index))
        if part.memory is None:
            columns[0] |= seen
        else:
            columns.append(seen)
    return jnp.concatenate(columns, axis=-1)


def _all_keys(call: AttentionInputs) -> tuple[Array, Array, Array]:
    """Keys and values, in float32 or wider and with one head for each query head, and their positions."""
    own = (call.k, call.v, jnp.broadcast_to(jnp.arange(call.k.shape[1]), call.k.shape[:2]))
    sources = [own, *(part.memory for part in call.parts if part.memory)]
    k, v, positions = (jnp.concatenate(arrays, axis=1) for arrays in zip(*sources, strict=True))
    wide, share = jnp.promote_types(k.dtype, jnp.float32), call.q.shape[2] // k.shape[2]
    return jnp.repeat(k.astype(wide), share, axis=2), jnp.repeat(v.astype(wide), share, axis=2), positions
