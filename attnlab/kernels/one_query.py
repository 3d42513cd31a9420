"""Attention of one query a sequence, for decoding. It reads keys where a cache keeps them, in any order."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import MASK_VALUE
from attnlab.kernels.tiling import product
from attnlab.kernels.top_k import best


def attend(
    q: Float[Array, "batch 1 heads dim"],
    k: Float[Array, "batch kv_heads keys dim"],
    v: Float[Array, "batch kv_heads keys dim"],
    seen: Bool[Array, "batch keys"],
    query_position: Int[Array, "batch 1"],
    key_positions: Int[Array, "#batch keys"],
    scoring: Scoring,
    keep: int | None,
) -> Result:
    (batch, _, heads, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    scores = product("bgsd,bgkd->bgsk", q.reshape(batch, kv_heads, -1, dim), k).reshape(batch, heads, keys)
    where = (
        jnp.arange(batch)[:, None, None],
        jnp.arange(heads)[:, None],
        query_position[:, None],
        key_positions[:, None],
    )
    scores = jnp.where(
        seen[:, None], scoring.modify(jnp.where(seen[:, None], scores, 0.0) * scoring.scale, *where), MASK_VALUE
    )
    if keep is not None and keep < keys:
        top, index = best(scores, keep)
        scores = jnp.put_along_axis(jnp.full_like(scores, MASK_VALUE), index, top, axis=-1, inplace=False)
    p, sums = softmax.only_step(softmax.in_base_two(scores))
    out = product("bgsk,bgkd->bgsd", p.astype(v.dtype).reshape(batch, kv_heads, -1, keys), v)
    out, lse, bits = softmax.finish(sums, out.reshape(batch, heads, dim), split=not scoring.is_plain)
    return Result(out[:, None].astype(q.dtype), *jax.tree.map(lambda x: x[..., None], (lse, bits)))
