"""Attention for one query in each sequence, as in decoding. It reads keys where a cache keeps them, in any order."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.interface import Result
from attnlab.kernels.matmul import product
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import MASK_VALUE
from attnlab.kernels.tiling import Indices
from attnlab.kernels.top_k import best


def attend(
    q: Float[Array, "batch 1 heads dim"],
    k: Float[Array, "batch kv_heads keys dim"],
    v: Float[Array, "batch kv_heads keys value_dim"],
    mask: Bool[Array, "batch keys"],
    query_position: Int[Array, "batch 1"],
    key_positions: Int[Array, "#batch keys"],
    scoring: Scoring,
    top_k: int | None,
) -> Result:
    """Attention to the keys where `mask` is True, with all statistics. Ordinary autodiff applies.

    With `top_k`, only that many of the highest-scoring keys are attended to.
    """
    batch, _, heads, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    indices = Indices(
        batch=jnp.arange(batch)[:, None, None],
        head=jnp.arange(heads)[:, None],
        query=query_position[:, None],
        key=key_positions[:, None],
    )
    dot_products = product("bgsd,bgkd->bgsk", q.reshape(batch, kv_heads, -1, dim), k).reshape(batch, heads, keys)
    scaled = jnp.where(mask[:, None], dot_products, 0.0) * scoring.scale
    scores = jnp.where(mask[:, None], scoring.modify(scaled, *indices), MASK_VALUE)
    if top_k is not None and top_k < keys:
        best_scores, places = best(scores, top_k)
        scores = jnp.put_along_axis(jnp.full_like(scores, MASK_VALUE), places, best_scores, axis=-1, inplace=False)

    p, state = softmax.only_step(softmax.in_base_two(scores))
    p = softmax.dropped(p, scoring.dropout_factor(*indices, key_row=jnp.arange(keys)))
    out = product("bgsk,bgkd->bgsd", p.astype(v.dtype).reshape(batch, kv_heads, -1, keys), v)
    result = softmax.finish(state, out.reshape(batch, heads, value_dim), split=not scoring.is_plain, with_stats=True)
    return result.map(lambda out: out[:, None].astype(q.dtype), lambda x: x[..., None])
