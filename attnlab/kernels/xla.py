"""Blockwise span attention in plain XLA. It runs anywhere, and skips the blocks that no query of a tile sees."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels import softmax
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Lse, Result
from attnlab.kernels.softmax import SoftmaxState, per_row
from attnlab.kernels.tiling import Bundle, Sizes, Tiling, product

type Totals = tuple[Array, Array, Array | None]  # the gradients of k, v and the bias


def forward(problem: KernelInputs, entropy: bool) -> Result:
    tiling, dtype = Tiling(problem, Sizes.choose(problem)), problem.q.dtype

    def attend_bundle(bundle: Bundle) -> tuple[Array, Lse, Array]:
        def visit(step: Array, carry: tuple[Array, SoftmaxState]) -> tuple[Array, SoftmaxState]:
            out, sums = carry
            p, fade, sums = softmax.step(sums, *tiling.scores_and_gain(bundle, step), entropy)
            v = tiling.v[tiling.blocks(bundle, step)]
            return out * per_row(fade, out) + product("tqk,tkd->tqd", p.astype(dtype), v), sums

        zeros = jnp.zeros(bundle.q.shape, jnp.float32)
        out, sums = lax.fori_loop(0, bundle.steps, visit, (zeros, SoftmaxState.empty(zeros[..., 0])))
        out, lse, bits = softmax.finish(sums, out, split=not problem.scoring.is_plain)
        return out.astype(dtype), lse, bits

    return tiling.unbundle_result(*lax.map(attend_bundle, tiling.bundles))


def weights(tiling: Tiling, bundle: Bundle, step: Array, lse: Lse) -> Float[Array, "tiles share*tile block"]:
    """One step's final attention weights, recomputed."""
    return jnp.exp2(_log_weights(tiling, bundle, step, lse))


def _log_weights(tiling: Tiling, bundle: Bundle, step: Array, lse: Lse) -> Float[Array, "tiles share*tile block"]:
    scores, gain = tiling.scores_and_gain(bundle, step)
    return softmax.log_weights(scores * gain, lse)


def backward(problem: KernelInputs, upstream: Cotangents) -> Gradients:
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

    def pull_bundle(totals: Totals, inputs: tuple[Bundle, Array, list[Array]]) -> tuple[Totals, Array]:
        bundle, d_out, (lse, *terms) = inputs
        # A CPU multiplies slowly when it must transpose the large operand, so dk and dv are summed transposed.
        q_t, d_out_t = lax.optimization_barrier((bundle.q.mT, d_out.mT))

        def visit(step: Array, carry: tuple[Array, Totals]) -> tuple[Array, Totals]:
            dq, (dk_t, dv_t, d_bias) = carry
            log_p = _log_weights(tiling, bundle, step, lse)
            p, blocks = jnp.exp2(log_p), tiling.blocks(bundle, step)
            dp = product("tqd,tkd->tqk", d_out, tiling.v[blocks])
            ds = softmax.score_gradient(p, log_p, dp, *(per_row(term, p) for term in terms))
            ds, d_bias = through_scoring(ds, d_bias, bundle, step)
            p, ds = p.astype(dtype), ds.astype(dtype)
            dk_t = dk_t.at[blocks].add(product("tdq,tqk->tdk", q_t, ds), mode="promise_in_bounds")
            dv_t = dv_t.at[blocks].add(product("tdq,tqk->tdk", d_out_t, p), mode="promise_in_bounds")
            return dq + product("tqk,tkd->tqd", ds, tiling.k[blocks]), (dk_t, dv_t, d_bias)

        dq, totals = lax.fori_loop(0, bundle.steps, visit, (jnp.zeros(bundle.q.shape, jnp.float32), totals))
        return totals, (dq * scoring.scale).astype(dtype)

    zeros = upstream.zeros(tiling.k.mT.shape)
    d_bias = None if scoring.bias is None else jnp.zeros(scoring.bias.values.shape, jnp.float32)
    per_query = [tiling.bundle_per_query(x) for x in upstream.per_query]
    inputs = (tiling.bundles, tiling.bundle(upstream.d_out), per_query)
    (dk_t, dv_t, d_bias), dq = lax.scan(pull_bundle, (zeros, zeros, d_bias), inputs)
    dk, dv = (tiling.join(x.mT.astype(dtype), problem.k) for x in (dk_t * scoring.scale, dv_t))
    return Gradients(tiling.unbundle(dq), dk, dv, d_bias)
