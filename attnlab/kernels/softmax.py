"""The online softmax, with entropy, and its gradient. Plain jnp, traced into every kernel. Logarithms are base 2."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels.interface import Lse, Result, SplitLse

LOG2_E = math.log2(math.e)
# Both are finite, so that 0 * score is never NaN. A hidden score lies so far under the floor that it weighs 0.
MASK_VALUE, FLOOR = -1e30, -1e20
_UNDERFLOW = -1e3  # the logarithm of a weight of 0, but small enough to multiply by any cotangent


class SoftmaxState(NamedTuple):
    """Per query, over the keys so far, with x = score - peak and p = 2^x."""

    peak: Float[Array, "*queries"]
    total: Float[Array, "*queries"]  # sum of p
    moment: Float[Array, "*queries"]  # sum of p * x

    @classmethod
    def empty(cls, zeros: Float[Array, "*queries"]) -> "SoftmaxState":
        return cls(zeros + FLOOR, zeros, zeros)


def per_row(values: Float[Array, "*queries"], like: Float[Array, "*queries columns"]) -> Array:
    """Broadcasts in the one way that Mosaic GPU lowers."""
    return lax.broadcast_in_dim(values, like.shape, range(values.ndim))


def in_base_two(scores: Float[Array, "*queries keys"]) -> Float[Array, "*queries keys"]:
    """For scores of any size, -inf included. Their `gain` is then 1.

    The maximum also keeps a compiler from fusing this product with the subtraction of the peak. Near -1e9, the fused
    and the rounded product differ by up to 64, so that the highest score would no longer equal the peak.
    """
    return jnp.maximum(scores * LOG2_E, MASK_VALUE)


def step(
    sums: SoftmaxState, scores: Float[Array, "*queries keys"], gain: float, entropy: bool
) -> tuple[Float[Array, "*queries keys"], Float[Array, "*queries"], SoftmaxState]:
    """Takes in a block whose base-2 scores are `gain * scores`, with `gain` positive.

    Returns the block's unnormalised weights, the factor by which earlier output fades, and the new sums.
    """
    peak = jnp.maximum(sums.peak, scores.max(axis=-1) * gain)
    fade = jnp.exp2(sums.peak - peak)
    x = scores * gain - per_row(peak, scores)
    p = jnp.exp2(x)
    moment = sums.moment
    if entropy:
        moment = fade * (moment + (sums.peak - peak) * sums.total) + (p * x).sum(axis=-1)
    return p, fade, SoftmaxState(peak, fade * sums.total + p.sum(axis=-1), moment)


def only_step(scores: Float[Array, "*queries keys"]) -> tuple[Float[Array, "*queries keys"], SoftmaxState]:
    """The unnormalised weights and the sums, from all of each query's base-2 scores. Autodiff applies to it."""
    peak = lax.stop_gradient(jnp.maximum(scores.max(axis=-1), FLOOR))  # nothing that `finish` gives depends on it
    x = jnp.maximum(scores - per_row(peak, scores), _UNDERFLOW)
    p = jnp.exp2(x)
    return p, SoftmaxState(peak, p.sum(axis=-1), (p * x).sum(axis=-1))


def finish(
    sums: SoftmaxState, out: Float[Array, "*queries dim"], split: bool = False
) -> tuple[Float[Array, "*queries dim"], Lse, Float[Array, "*queries"]]:
    """The normalised output, the log-sum-exp, which may be `split`, and the entropy. No keys give zeros."""
    total = jnp.where(sums.total > 0, sums.total, 1.0)
    inverse, log_total = 1 / total, jnp.log(total) * LOG2_E
    return out * per_row(inverse, out), _lse(sums.peak, log_total, split), log_total - sums.moment * inverse


def _lse(peak: Float[Array, "*queries"], log_total: Float[Array, "*queries"], split: bool) -> Lse:
    if not split:
        return peak + log_total
    log_total = jnp.maximum(
        log_total, MASK_VALUE
    )  # as in `in_base_two`, so that both lines below read one rounded value
    rounded = peak + log_total
    return SplitLse(rounded, log_total - (rounded - peak))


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
    return p * (dp - (delta + d_entropy * jnp.maximum(log_p, _UNDERFLOW)))


def nothing_seen(shape: tuple[int, ...], split: bool = False) -> Result:
    """For queries of that shape: what a running merge starts from, in float32."""
    zeros = jnp.zeros(shape[:3], jnp.float32).mT
    return Result(jnp.zeros(shape, jnp.float32), SplitLse(zeros + FLOOR, zeros) if split else zeros + FLOOR, zeros)


def merge(results: Sequence[Result]) -> Result:
    """The exact result over the union of disjoint sets of keys. Either all their log-sum-exps are split, or none."""
    if len(results) == 1:
        return results[0]
    lses, remainders = SplitLse.parts_of(jax.tree.map(lambda *x: jnp.stack(x), *(result.lse for result in results)))
    peak = lses.max(axis=0)
    from_peak = lses - peak if remainders is None else lses - peak + remainders
    log_total = jnp.log2(jnp.exp2(from_peak).sum(axis=0))
    log_shares = from_peak - log_total
    shares = jnp.exp2(log_shares)
    out = sum(share.mT[..., None] * result.out for share, result in zip(shares, results, strict=True))
    entropy = (shares * (jnp.stack([result.entropy for result in results]) - log_shares)).sum(axis=0)
    lse = _lse(peak, log_total, split=remainders is not None)
    return Result(jnp.asarray(out, results[0].out.dtype), lse, jnp.where(peak > FLOOR, entropy, 0.0))
