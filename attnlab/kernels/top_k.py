"""Attention to each query's best keys within its span, in memory that grows as length times k."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.problem import Problem, Result
from attnlab.kernels.softmax import HIDDEN, LOG2_E, Sums
from attnlab.kernels.tiling import Indices, Sizes, Tile, Tiling, product

_BLOCK = 1024  # selecting costs least per key when a block is much longer than k


class Selection:
    """Each query's best keys. Ties go to the lowest index."""

    def __init__(self, problem: Problem, keep: int) -> None:
        keys = problem.k.shape[1]
        self.tiling = Tiling(problem, Sizes.choose(problem)._replace(block=min(_BLOCK, keys)))
        frozen = Tiling(lax.stop_gradient(problem), self.tiling.sizes)
        self.chosen = lax.map(lambda tile: _select(frozen, tile, min(keep, keys)), frozen.tiles)
        # Each row's keys in one piece, so that a query can gather from any block.
        self.k, self.v = (self.tiling.cut(x, keys) for x in (problem.k, problem.v))

    def gather(self, x: Array, tile: Tile, chosen: Int[Array, "rows share*tile keep"]) -> Array:
        return x[tile.bundle, jnp.arange(len(chosen))[:, None, None], jnp.maximum(chosen, 0)]

    def scores(self, tile: Tile, chosen: Array) -> tuple[Float[Array, "rows share*tile keep"], Indices]:
        tiling, scoring, found = self.tiling, self.tiling.problem.scoring, chosen >= 0
        scores = product("rqd,rqkd->rqk", tile.q, self.gather(self.k, tile, chosen)) * scoring.scale
        where = tiling.indices(tile, tile.first)._replace(key=tiling.split_heads(jnp.maximum(chosen, 0)))
        scores = scoring.modify(tiling.split_heads(jnp.where(found, scores, 0.0)), *where)
        return jnp.where(found, scores.reshape(chosen.shape), HIDDEN), where


def attend(problem: Problem, keep: int) -> Result:
    """Differentiable as it stands."""
    selection, dtype = Selection(problem, keep), problem.v.dtype

    @jax.checkpoint
    def attend_tile(inputs: tuple[Tile, Array]) -> tuple[Array, Array, Array]:
        scores, _ = selection.scores(*inputs)
        p, _, sums = softmax.step(Sums.empty(jnp.zeros(scores.shape[:2])), scores, LOG2_E, entropy=True)
        out = product("rqk,rqkd->rqd", p.astype(dtype), selection.gather(selection.v, *inputs))
        out, lse, bits = softmax.finish(sums, out)
        return out.astype(dtype), lax.stop_gradient(lse), lax.stop_gradient(bits)

    return selection.tiling.join_result(*lax.map(attend_tile, (selection.tiling.tiles, selection.chosen)))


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
