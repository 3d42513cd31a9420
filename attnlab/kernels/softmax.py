"""The online softmax (Milakov and Gimelshein 2018) with entropy, and its gradient (Dao et al. 2022).

It is plain jnp, and is traced into every kernel. Scores and logarithms are in base 2, since exp2 is the exponential
that accelerators have.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels.interface import Lse, Result, SplitLse

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
# The running max starts at FLOOR, and a masked score lies so far below it that its weight is 0 even when a query sees
# no key. Both are finite, so that 0 * score is never NaN.
FLOOR = -1e20
MASK_VALUE = -1e30
UNDERFLOW = -1e3  # the logarithm of a weight of 0, but small enough to multiply by any cotangent


class SoftmaxState(NamedTuple):
    """Each query's sums over the keys so far, with x = score - running_max and p = 2^x."""

    running_max: Float[Array, "*queries"]
    running_sum: Float[Array, "*queries"]  # the sum of p
    running_moment: Float[Array, "*queries"]  # the sum of p * x, from which the entropy follows

    @classmethod
    def empty(cls, zeros: Float[Array, "*queries"]) -> "SoftmaxState":
        """The state before any key, with the shape and the layout of `zeros`."""
        return cls(zeros + FLOOR, zeros, zeros)


def per_row(values: Float[Array, "*queries"], like: Float[Array, "*queries columns"]) -> Array:
    """Repeats each query's value along its row. Mosaic GPU lowers this form of broadcast and no other."""
    return lax.broadcast_in_dim(values, like.shape, range(values.ndim))


def in_base_two(scores: Float[Array, "*queries keys"]) -> Float[Array, "*queries keys"]:
    """Converts natural scores of any size, -inf included. `step` takes the result with a gain of 1.

    The maximum also keeps a compiler from fusing this product with the subtraction of the running max. Near -1e9, the
    fused and the rounded product differ by up to 64, so that the highest score would no longer equal the running max.
    """
    return jnp.maximum(scores * LOG2_E, MASK_VALUE)


def step(
    state: SoftmaxState, scores: Float[Array, "*queries keys"], gain: float, with_stats: bool
) -> tuple[Float[Array, "*queries keys"], Float[Array, "*queries"], SoftmaxState]:
    """Takes in one block of keys, whose base-2 scores are `gain * scores`. The gain must be positive.

    Returns:
        The block's unnormalised weights `p`, the factor `alpha` that rescales the output so far, and the new state.
    """
    running_max = jnp.maximum(state.running_max, scores.max(axis=-1) * gain)
    alpha = jnp.exp2(state.running_max - running_max)
    x = scores * gain - per_row(running_max, scores)
    p = jnp.exp2(x)
    moment = state.running_moment
    if with_stats:
        # A higher max lowers every earlier x by the same amount.
        moment = alpha * (moment + (state.running_max - running_max) * state.running_sum) + (p * x).sum(axis=-1)
    return p, alpha, SoftmaxState(running_max, alpha * state.running_sum + p.sum(axis=-1), moment)


def only_step(scores: Float[Array, "*queries keys"]) -> tuple[Float[Array, "*queries keys"], SoftmaxState]:
    """The unnormalised weights and the state, from all of each query's base-2 scores. Ordinary autodiff applies."""
    # The output, the log-sum-exp and the entropy are the same whatever is subtracted here, so it needs no gradient.
    running_max = lax.stop_gradient(jnp.maximum(scores.max(axis=-1), FLOOR))
    x = jnp.maximum(scores - per_row(running_max, scores), UNDERFLOW)
    p = jnp.exp2(x)
    return p, SoftmaxState(running_max, p.sum(axis=-1), (p * x).sum(axis=-1))


def dropped(x: Float[Array, "*queries keys"], dropout_factor: Array | None) -> Float[Array, "*queries keys"]:
    """Applies dropout to weights on their way to the values, or to their gradient on its way back."""
    return x if dropout_factor is None else x * dropout_factor


def finish(state: SoftmaxState, out: Float[Array, "*queries dim"], split: bool, with_stats: bool) -> Result:
    """The result of a tile, from its last state and its unnormalised output. A query that saw no key gets zeros.

    Args:
        split: give the log-sum-exp as a `SplitLse`.
        with_stats: give the largest logit too.
    """
    saw_keys = state.running_sum > 0
    total = jnp.where(saw_keys, state.running_sum, 1.0)
    inverse = 1 / total
    log_total = jnp.log(total) * LOG2_E
    return Result(
        out=out * per_row(inverse, out),
        lse=_lse(state.running_max, log_total, split),
        entropy=log_total - state.running_moment * inverse,
        max_logit=jnp.where(saw_keys, state.running_max * LN_2, -jnp.inf) if with_stats else None,
    )


def _lse(running_max: Float[Array, "*queries"], log_total: Float[Array, "*queries"], split: bool) -> Lse:
    if not split:
        return running_max + log_total
    # As in `in_base_two`, the maximum prevents fusion, so that both lines below read the same rounded value.
    log_total = jnp.maximum(log_total, MASK_VALUE)
    rounded = running_max + log_total
    return SplitLse(rounded, log_total - (rounded - running_max))


def log_weights(scores: Float[Array, "*queries keys"], lse: Lse) -> Float[Array, "*queries keys"]:
    """The log2 of the final weights, from base-2 scores."""
    rounded, remainder = SplitLse.parts_of(lse)
    log_p = scores - per_row(rounded, scores)
    return log_p if remainder is None else log_p - per_row(remainder, scores)


def score_gradient(p: Array, log_p: Array, dp: Array, delta: Array, d_entropy: Array | None = None) -> Array:
    """The gradient of the scores, from the weights `p`, their log2 and their gradient `dp`. All broadcast together.

    With the entropy H and the log-sum-exp in bits, and the scores in nats, it is

        ds = p * (dp - out . d_out + d_lse * log2(e) - d_entropy * (log2(p) + H))

    `delta` holds the terms that do not depend on the key, so only the entropy adds any work for each score.
    """
    if d_entropy is None:
        return p * (dp - delta)
    return p * (dp - (delta + d_entropy * jnp.maximum(log_p, UNDERFLOW)))


def backward_step(
    log_p: Array, dp: Array, dropout_factor: Array | None, delta: Array, d_entropy: Array | None = None
) -> tuple[Array, Array]:
    """The weights that multiplied the values, which give dv, and the gradient of the scores. `dp` is d_out . v.

    With a dropout factor m, the output is sum(p * m * v), so the gradient of p is m * dp. `delta` needs no change,
    since sum(p * m * dp) is still out . d_out.
    """
    p = jnp.exp2(log_p)
    ds = score_gradient(p, log_p, dropped(dp, dropout_factor), delta, d_entropy)
    return dropped(p, dropout_factor), ds


def through_score_mod(ds: Array, slope: Array) -> Array:
    """The gradient of the scores before score_mod, from `ds` after it. A masked score's slope may be NaN."""
    return jnp.where(ds == 0, 0.0, ds * slope)


def nothing_seen(out_shape: tuple[int, ...], split: bool = False, with_stats: bool = True) -> Result:
    """The result over no keys, in float32, from which a running merge starts. The flags are those of `finish`."""
    batch, queries, heads, _ = out_shape
    zeros = jnp.zeros((batch, heads, queries), jnp.float32)
    return Result(
        out=jnp.zeros(out_shape, jnp.float32),
        lse=SplitLse(zeros + FLOOR, zeros) if split else zeros + FLOOR,
        entropy=zeros,
        max_logit=zeros - jnp.inf if with_stats else None,
    )


def merge(results: Sequence[Result]) -> Result:
    """The exact result over the union of disjoint sets of keys.

    With w_i = 2^(lse_i - lse), the fraction of a query's weight that falls on set i:

        out = sum(w_i * out_i)        H = sum(w_i * (H_i - log2(w_i)))

    Either all the log-sum-exps are split, or none is. The largest logit is None unless every result has it.
    """
    if len(results) == 1:
        return results[0]
    stacked_lse = jax.tree.map(lambda *x: jnp.stack(x), *(result.lse for result in results))
    lses, remainders = SplitLse.parts_of(stacked_lse)
    highest = lax.stop_gradient(lses.max(axis=0))  # the result does not depend on it
    from_highest = lses - highest if remainders is None else lses - highest + remainders
    log_total = jnp.log2(jnp.exp2(from_highest).sum(axis=0))
    log_fractions = from_highest - log_total
    fractions = jnp.exp2(log_fractions)

    out = sum(fraction.mT[..., None] * result.out for fraction, result in zip(fractions, results, strict=True))
    entropies = jnp.stack([result.entropy for result in results])
    entropy = (fractions * (entropies - log_fractions)).sum(axis=0)
    max_logits = [result.max_logit for result in results if result.max_logit is not None]
    return Result(
        out=jnp.asarray(out, results[0].out.dtype),
        lse=_lse(highest, log_total, split=remainders is not None),
        entropy=jnp.where(highest > FLOOR, entropy, 0.0),
        max_logit=functools.reduce(jnp.maximum, max_logits) if len(max_logits) == len(results) else None,
    )
