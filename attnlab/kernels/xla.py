"""Blockwise span attention in plain XLA. It runs anywhere, and skips the blocks that no query of a tile sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels import softmax
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Lse, Result
from attnlab.kernels.matmul import product
from attnlab.kernels.softmax import SoftmaxState, per_row
from attnlab.kernels.tiling import Bundle, Sizes, Tiling


def forward(inputs: KernelInputs, with_stats: bool) -> Result:
    tiling = Tiling(inputs, Sizes.choose(inputs))
    dtype = inputs.q.dtype

    def attend_bundle(bundle: Bundle) -> Result:
        def visit_block(step: Array, carry: tuple[Array, SoftmaxState]) -> tuple[Array, SoftmaxState]:
            out, state = carry
            scores, gain = tiling.scores_and_gain(bundle, step)
            p, alpha, state = softmax.step(state, scores, gain, with_stats)
            p = softmax.dropped(p, tiling.dropout_factor(bundle, step))
            v = tiling.v[tiling.blocks(bundle, step)]
            return out * per_row(alpha, out) + product("tqk,tkd->tqd", p.astype(dtype), v), state

        tiles, rows, _ = bundle.q.shape
        zeros = jnp.zeros((tiles, rows, inputs.v.shape[3]), jnp.float32)
        out, state = lax.fori_loop(0, bundle.steps, visit_block, (zeros, SoftmaxState.empty(zeros[..., 0])))
        result = softmax.finish(state, out, split=not inputs.scoring.is_plain, with_stats=with_stats)
        return result._replace(out=result.out.astype(dtype))

    return tiling.unbundle_result(lax.map(attend_bundle, tiling.bundles))


def weights(tiling: Tiling, bundle: Bundle, step: Array, lse: Lse) -> Float[Array, "tiles rows block_kv"]:
    """One step's final attention weights before dropout, recomputed from the log-sum-exp."""
    return jnp.exp2(_log_weights(tiling, bundle, step, lse))


def _log_weights(tiling: Tiling, bundle: Bundle, step: Array, lse: Lse) -> Float[Array, "tiles rows block_kv"]:
    scores, gain = tiling.scores_and_gain(bundle, step)
    return softmax.log_weights(scores * gain, lse)


class _Accumulators(NamedTuple):
    """The gradients to which every bundle adds.

    A CPU multiplies slowly when it must transpose the large operand, so dk and dv are accumulated transposed.
    """

    dk_t: Float[Array, "blocks*batch_heads dim block_kv"]
    dv_t: Float[Array, "blocks*batch_heads value_dim block_kv"]
    d_bias: Array | None


def backward(inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
    tiling = Tiling(inputs, Sizes.choose(inputs))
    scoring = inputs.scoring
    dtype = inputs.q.dtype

    def backward_bundle(totals: _Accumulators, bundled: tuple[Bundle, Cotangents]) -> tuple[_Accumulators, Array]:
        bundle, cotangents = bundled
        q_t, d_out_t = lax.optimization_barrier((bundle.q.mT, cotangents.d_out.mT))

        def visit_block(step: Array, carry: tuple[Array, _Accumulators]) -> tuple[Array, _Accumulators]:
            dq, (dk_t, dv_t, d_bias) = carry
            blocks = tiling.blocks(bundle, step)
            log_p = _log_weights(tiling, bundle, step, cotangents.lse)
            dp = product("tqd,tkd->tqk", cotangents.d_out, tiling.v[blocks])
            delta, d_entropy = jax.tree.map(lambda x: per_row(x, dp), (cotangents.delta, cotangents.d_entropy))
            p, ds = softmax.backward_step(log_p, dp, tiling.dropout_factor(bundle, step), delta, d_entropy)

            if d_bias is not None:
                d_bias = _add_bias_gradient(tiling, bundle, step, ds, d_bias)
            if scoring.score_mod is not None:
                ds = softmax.through_score_mod(ds, _score_mod_slope(tiling, bundle, step))
            ds = ds.astype(dtype)
            dk_t = dk_t.at[blocks].add(product("tdq,tqk->tdk", q_t, ds), mode="promise_in_bounds")
            dv_t = dv_t.at[blocks].add(product("tdq,tqk->tdk", d_out_t, p.astype(dtype)), mode="promise_in_bounds")
            dq += product("tqk,tkd->tqd", ds, tiling.k[blocks])
            return dq, _Accumulators(dk_t, dv_t, d_bias)

        dq, totals = lax.fori_loop(0, bundle.steps, visit_block, (jnp.zeros(bundle.q.shape, jnp.float32), totals))
        return totals, (dq * scoring.scale).astype(dtype)

    totals = _Accumulators(
        dk_t=cotangents.accumulator(tiling.k.mT.shape),
        dv_t=cotangents.accumulator(tiling.v.mT.shape),
        d_bias=None if scoring.bias is None else jnp.zeros(scoring.bias.values.shape, jnp.float32),
    )
    bundled = cotangents._replace(out=None).folded(tiling.bundle, tiling.bundle_per_query)
    totals, dq = lax.scan(backward_bundle, totals, (tiling.bundles, bundled))
    return Gradients(
        q=tiling.unbundle(dq),
        k=tiling.join((totals.dk_t * scoring.scale).mT.astype(dtype), inputs.k),
        v=tiling.join(totals.dv_t.mT.astype(dtype), inputs.v),
        bias=totals.d_bias,
    )


def _add_bias_gradient(tiling: Tiling, bundle: Bundle, step: Array, ds: Array, d_bias: Array) -> Array:
    """Adds each score's gradient to the entry of the bias that the score read."""
    bias = tiling.inputs.scoring.bias
    assert bias is not None
    ds = tiling.split_heads(ds)
    index = tuple(jnp.broadcast_to(i, ds.shape) for i in bias.index(*tiling.indices(bundle, step)))
    return d_bias.at[index].add(ds)


def _score_mod_slope(tiling: Tiling, bundle: Bundle, step: Array) -> Float[Array, "tiles rows block_kv"]:
    scoring = tiling.inputs.scoring
    indices = tiling.indices(bundle, step)
    scaled = tiling.split_heads(tiling.dot_products(bundle, step)) * scoring.scale
    _, slope = jax.jvp(lambda s: scoring.apply_score_mod(s, *indices), (scaled,), (jnp.ones_like(scaled),))
    return tiling.join_heads(slope)
