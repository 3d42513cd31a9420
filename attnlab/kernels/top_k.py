"""Attention to each query's best keys within its span, in memory that grows as length times k."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.problem import Problem, Result
from attnlab.kernels.softmax import HIDDEN, LOG2_E, Sums
from attnlab.kernels.tiling import Sizes, Tile, Tiling, product

_BLOCK = 1024  # selecting costs least per key when a block is much longer than k


def attend(problem: Problem, keep: int) -> Result:
    """Differentiable. Ties go to the lowest index."""
    keys = problem.k.shape[1]
    keep = min(keep, keys)
    tiling = Tiling(problem, Sizes.choose(problem)._replace(block=min(_BLOCK, keys)))
    frozen = Tiling(lax.stop_gradient(problem), tiling.sizes)
    chosen = lax.map(lambda tile: _select(frozen, tile, keep), frozen.tiles)
    # Each row's keys in one piece, so that a query can gather from any block.
    k, v = (tiling.cut(x, keys) for x in (problem.k, problem.v))
    scoring, row = problem.scoring, jnp.arange(tiling.sizes.rows)[:, None, None]

    @jax.checkpoint
    def attend_tile(inputs: tuple[Tile, Int[Array, "rows share*tile keep"]]) -> tuple[Array, Array, Array]:
        tile, index = inputs
        found, index = index >= 0, jnp.maximum(index, 0)
        scores = product("rqd,rqkd->rqk", tile.q, k[tile.bundle, row, index]) * scoring.scale
        # A slot without a key repeats the query's best, where score_mod and its slope are finite.
        batch, head, query, _ = tiling.indices(tile, tile.first)
        key = tiling.split_heads(jnp.where(found, index, index[..., :1]))
        scores = scoring.modify(tiling.split_heads(jnp.where(found, scores, 0.0)), batch, head, query, key)
        scores = jnp.where(found, scores.reshape(index.shape), HIDDEN)
        p, _, sums = softmax.step(Sums.empty(jnp.zeros(index.shape[:2])), scores, LOG2_E, entropy=True)
        out, lse, bits = softmax.finish(sums, product("rqk,rqkd->rqd", p.astype(v.dtype), v[tile.bundle, row, index]))
        return out.astype(v.dtype), lax.stop_gradient(lse), lax.stop_gradient(bits)

    out, lse, bits = lax.map(attend_tile, (tiling.tiles, chosen))
    return Result(tiling.join(out, problem.q), tiling.join_per_query(lse), tiling.join_per_query(bits))


def _select(tiling: Tiling, tile: Tile, keep: int) -> Int[Array, "rows share*tile keep"]:
    """The best keys, best first; -1 where a query sees fewer than `keep`."""

    def visit(block: Int[Array, ""], best: tuple[Float[Array, "rows queries keep"], Array]) -> tuple[Array, Array]:
        scores, _ = tiling.scores(tile, block)
        scores = jnp.where(scores == 0, 0.0, scores)  # top_k ranks -0.0 under 0.0
        top, place = lax.top_k(jnp.concatenate([best[0], scores], axis=-1), keep)  # stable: earlier keys win ties
        kept = jnp.take_along_axis(best[1], place, axis=-1, mode="clip")
        return top, jnp.where(place < keep, kept, block % tiling.block_count * tiling.sizes.block + place - keep)

    shape = (*tile.q.shape[:2], keep)
    return lax.fori_loop(tile.first, tile.last, visit, (jnp.full(shape, HIDDEN, jnp.float32), jnp.full(shape, -1)))[1]
