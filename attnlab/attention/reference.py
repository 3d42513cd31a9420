"""Textbook attention on the full matrix. It shares no arithmetic with the kernels, so that it can judge them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attnlab.attention.call import Call
from attnlab.kernels.problem import Result
from attnlab.kernels.softmax import HIDDEN, LOG2_E


def attend(call: Call) -> Result:
    p, lse = weights(call)
    out = jnp.einsum("bhqk,bkhd->bqhd", p, _all_keys(call)[1], precision="highest")
    entropy = -(p * jnp.log2(jnp.where(p > 0, p, 1.0))).sum(axis=-1)  # log2(0) would make the gradient NaN
    return Result(out.astype(call.q.dtype), lse * LOG2_E, entropy)


def weights(call: Call) -> tuple[Float[Array, "batch heads queries keys"], Float[Array, "batch heads queries"]]:
    """The weights and their natural log-sum-exp. The keys of parts that bring their own follow the others."""
    k, _, key_positions = _all_keys(call)
    seen = mask(call)[:, None]
    scores = jnp.einsum("bqhd,bkhd->bhqk", call.q.astype(k.dtype), k, precision="highest") * call.scoring.scale
    batch, head = jnp.arange(len(k))[:, None, None, None], jnp.arange(k.shape[2])[:, None, None]
    query, key = call.queries.position[:, None, :, None], key_positions[:, None, None, :]
    scores = call.scoring.modify(jnp.where(seen, scores, 0.0), batch, head, query, key)
    seen &= ~(scores <= HIDDEN)
    if call.keep is not None:
        order = jnp.argsort(jnp.where(seen, -scores, jnp.inf), axis=-1, stable=True)
        seen &= jnp.argsort(order, axis=-1) < call.keep
    scores = jnp.where(seen, scores, HIDDEN)
    return jnp.where(seen, jax.nn.softmax(scores, axis=-1), 0.0), jax.nn.logsumexp(scores, axis=-1)


def mask(call: Call) -> Bool[Array, "batch queries keys"]:
    position = call.queries.position[..., None]
    columns = [jnp.zeros((*position.shape[:2], call.k.shape[1]), bool)]
    for part in call.parts:
        key = jnp.arange(call.key_shape(part)[1])
        start, end = (jnp.expand_dims(bound, -1) for bound in (part.start, part.end))
        seen = (key >= start) & (key < end) & ((position - key) % part.step == 0)
        if part.memory is None:
            columns[0] |= seen
        else:
            columns.append(seen)
    return jnp.concatenate(columns, axis=-1)


def _all_keys(call: Call) -> tuple[Array, Array, Array]:
    """Keys and values, in float32 or wider and with one head for each query head, and their positions."""
    own = (call.k, call.v, jnp.broadcast_to(jnp.arange(call.k.shape[1]), call.k.shape[:2]))
    sources = [own, *(part.memory for part in call.parts if part.memory)]
    k, v, positions = (jnp.concatenate(arrays, axis=1) for arrays in zip(*sources, strict=True))
    wide, share = jnp.promote_types(k.dtype, jnp.float32), call.q.shape[2] // k.shape[2]
    return jnp.repeat(k.astype(wide), share, axis=2), jnp.repeat(v.astype(wide), share, axis=2), positions
