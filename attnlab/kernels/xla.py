"""Blockwise span attention in plain XLA. It runs anywhere, and skips the blocks that no query of a tile sees."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels import softmax
from attnlab.kernels.problem import Gradients, Problem, Result, Upstream
from attnlab.kernels.softmax import LOG2_E, Sums, per_row
from attnlab.kernels.tiling import Bundle, Sizes, Tiling, product

type Totals = tuple[Array, Array, Array | None]  # the gradients of k, v and the bias


def forward(problem: Problem, entropy: bool) -> Result:
    tiling, dtype = Tiling(problem, Sizes.choose(problem)), problem.q.dtype

    def attend_bundle(bundle: Bundle) -> tuple[Array, Array, Array]:
        def visit(step: Array, carry: tuple[Array, Sums]) -> tuple[Array, Sums]:
            out, sums = carry
            scores, scale = tiling.scores(bundle, step)
            p, fade, sums = softmax.step(sums, scores, scale * LOG2_E, entropy)
            v = tiling.v[tiling.blocks(bundle, step)]
            return out * per_row(fade, out) + product("tqk,tkd->tqd", p.astype(dtype), v), sums

        zeros = jnp.zeros(bundle.q.shape, jnp.float32)
        out, sums = lax.fori_loop(0, bundle.steps, visit, (zeros, Sums.empty(zeros[..., 0])))
        out, lse, bits = softmax.finish(sums, out)
        return out.astype(dtype), lse, bits

    return tiling.unbundle_result(*lax.map(attend_bundle, tiling.bundles))


def weights(
    tiling: Tiling, bundle: Bundle, step: Array, lse: Float[Array, "tiles share*tile"]
) -> Float[Array, "tiles share*tile block"]:
    """One step's final attention weights, recomputed."""
    scores, scale = tiling.scores(bundle, step)
    return jnp.exp2(scores * (scale * LOG2_E) - per_row(lse, scores))


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    tiling, scoring, dtype = Tiling(problem, Sizes.choose(problem)), problem.scoring, problem.q.dtype

    def through_scoring(ds: Array, d_bias: Array | None, bundle: Bundle, step: Array) -> tuple[Array, Array | None]:
        where = tiling.indices(bundle, step)
        if d_bias is not None:
            index = jnp.broadcast_arrays(*scoring.bias_index(*where), tiling.split_heads(ds))[:-1]
            d_bias = d_bias.at[tuple(index)].add(tiling.split_heads(ds))
        if scoring.score_mod is not None:
            scaled = tiling.split_heads(tiling.dot_products(bundle, step)) * scoring.scale
            _, slope = jax.jvp(lambda s: scoring.modify(s, *where), (scaled,), (jnp.ones_like(scaled),))
            ds = jnp.where(ds == 0, 0.0, ds * slope.reshape(ds.shape))  # a hidden score's slope may be NaN
        return ds, d_bias

    def pull_bundle(totals: Totals, inputs: tuple[Bundle, Array, Array, Array]) -> tuple[Totals, Array]:
        bundle, d_out, lse, delta = inputs
        # A CPU multiplies slowly when it must transpose the large operand, so dk and dv are summed transposed.
        q_t, d_out_t = lax.optimization_barrier((bundle.q.mT, d_out.mT))

        def visit(step: Array, carry: tuple[Array, Totals]) -> tuple[Array, Totals]:
            dq, (dk_t, dv_t, d_bias) = carry
            p, blocks = weights(tiling, bundle, step, lse), tiling.blocks(bundle, step)
            ds = p * (product("tqd,tkd->tqk", d_out, tiling.v[blocks]) - per_row(delta, p))
            ds, d_bias = through_scoring(ds, d_bias, bundle, step)
            p, ds = p.astype(dtype), ds.astype(dtype)
            dk_t = dk_t.at[blocks].add(product("tdq,tqk->tdk", q_t, ds), mode="promise_in_bounds")
            dv_t = dv_t.at[blocks].add(product("tdq,tqk->tdk", d_out_t, p), mode="promise_in_bounds")
            return dq + product("tqk,tkd->tqd", ds, tiling.k[blocks]), (dk_t, dv_t, d_bias)

        dq, totals = lax.fori_loop(0, bundle.steps, visit, (jnp.zeros(bundle.q.shape, jnp.float32), totals))
        return totals, (dq * scoring.scale).astype(dtype)

    zeros = upstream.zeros(tiling.k.mT.shape)
    d_bias = None if scoring.bias is None else jnp.zeros(scoring.bias.values.shape, jnp.float32)
    lse, delta = map(tiling.bundle_per_query, (upstream.lse, upstream.delta))
    inputs = (tiling.bundles, tiling.bundle(upstream.d_out), lse, delta)
    (dk_t, dv_t, d_bias), dq = lax.scan(pull_bundle, (zeros, zeros, d_bias), inputs)
    dk, dv = (tiling.join(x.mT.astype(dtype), problem.k) for x in (dk_t * scoring.scale, dv_t))
    return Gradients(tiling.unbundle(dq), dk, dv, d_bias)
