"""Blockwise span attention in plain XLA. It runs anywhere, and skips the blocks that no query of a tile sees."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.problem import Gradients, Problem, Result, Upstream
from attnlab.kernels.softmax import LOG2_E, Sums, per_row
from attnlab.kernels.tiling import Sizes, Tile, Tiling, product


def forward(problem: Problem, entropy: bool) -> Result:
    tiling, dtype = Tiling(problem, Sizes.choose(problem)), problem.q.dtype

    def attend_tile(tile: Tile) -> tuple[Array, Array, Array]:
        def visit(block: Int[Array, ""], carry: tuple[Array, Sums]) -> tuple[Array, Sums]:
            out, sums = carry
            scores, scale = tiling.scores(tile, block)
            p, fade, sums = softmax.step(sums, scores, scale * LOG2_E, entropy)
            return out * per_row(fade, out) + product("rqk,rkd->rqd", p.astype(dtype), tiling.v[block]), sums

        zeros = jnp.zeros(tile.q.shape, jnp.float32)
        out, sums = lax.fori_loop(tile.first, tile.last, visit, (zeros, Sums.empty(zeros[..., 0])))
        out, lse, bits = softmax.finish(sums, out)
        return out.astype(dtype), lse, bits

    return tiling.join_result(*lax.map(attend_tile, tiling.tiles))


def weights(
    tiling: Tiling, tile: Tile, block: Int[Array, ""], lse: Float[Array, "rows share*tile"]
) -> Float[Array, "rows share*tile block"]:
    """One step's final attention weights, recomputed."""
    scores, scale = tiling.scores(tile, block)
    return jnp.exp2(scores * (scale * LOG2_E) - per_row(lse, scores))


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    tiling, scoring, dtype = Tiling(problem, Sizes.choose(problem)), problem.scoring, problem.q.dtype
    type Totals = tuple[Array, Array, Array | None]  # the gradients of k, v and the bias

    def through_scoring(ds: Array, d_bias: Array | None, tile: Tile, block: Array) -> tuple[Array, Array | None]:
        where = tiling.indices(tile, block)
        if d_bias is not None:
            index = jnp.broadcast_arrays(*scoring.bias_index(*where), tiling.split_heads(ds))[:-1]
            d_bias = d_bias.at[tuple(index)].add(tiling.split_heads(ds))
        if scoring.score_mod is not None:
            scaled = tiling.split_heads(product("rqd,rkd->rqk", tile.q, tiling.k[block])) * scoring.scale
            _, slope = jax.jvp(lambda s: scoring.modify(s, *where), (scaled,), (jnp.ones_like(scaled),))
            ds = jnp.where(ds == 0, 0.0, ds * slope.reshape(ds.shape))  # a hidden score's slope may be NaN
        return ds, d_bias

    def pull_tile(totals: Totals, inputs: tuple[Tile, Array, Array, Array]) -> tuple[Totals, Array]:
        tile, d_out, lse, delta = inputs
        # A CPU multiplies slowly when it must transpose the large operand, so dk and dv are summed transposed.
        q_t, d_out_t = lax.optimization_barrier((tile.q.mT, d_out.mT))

        def visit(block: Int[Array, ""], carry: tuple[Array, Totals]) -> tuple[Array, Totals]:
            dq, (dk_t, dv_t, d_bias) = carry
            p = weights(tiling, tile, block, lse)
            ds = p * (product("rqd,rkd->rqk", d_out, tiling.v[block]) - per_row(delta, p))
            ds, d_bias = through_scoring(ds, d_bias, tile, block)
            p, ds = p.astype(dtype), ds.astype(dtype)
            dk_t = _add_at(dk_t, block, product("rdq,rqk->rdk", q_t, ds))
            dv_t = _add_at(dv_t, block, product("rdq,rqk->rdk", d_out_t, p))
            return dq + product("rqk,rkd->rqd", ds, tiling.k[block]), (dk_t, dv_t, d_bias)

        dq, totals = lax.fori_loop(tile.first, tile.last, visit, (jnp.zeros(tile.q.shape, jnp.float32), totals))
        return totals, (dq * scoring.scale).astype(dtype)

    zeros = jnp.zeros(tiling.k.mT.shape, jnp.float32)
    d_bias = None if scoring.bias is None else jnp.zeros(scoring.bias.values.shape, jnp.float32)
    d_out = tiling.cut(upstream.d_out, tiling.sizes.tile)
    inputs = (tiling.tiles, d_out, tiling.cut_per_query(upstream.lse), tiling.cut_per_query(upstream.delta))
    (dk_t, dv_t, d_bias), dq = lax.scan(pull_tile, (zeros, zeros, d_bias), inputs)
    dk, dv = (tiling.join(x.mT.astype(dtype), problem.k) for x in (dk_t * scoring.scale, dv_t))
    return Gradients(tiling.join(dq, problem.q), dk, dv, d_bias)


def _add_at(totals: Array, index: Int[Array, ""], addend: Array) -> Array:
    return lax.dynamic_update_index_in_dim(totals, totals[index] + addend, index, 0)
