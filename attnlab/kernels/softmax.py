"""The online softmax, with entropy. Plain jnp, traced into every kernel. Logarithms are base 2."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels.problem import Result

LOG2_E = math.log2(math.e)
# Both are finite, so that 0 * score is never NaN. A hidden score lies so far under the floor that it weighs 0.
HIDDEN, FLOOR = -1e30, -1e20


class Sums(NamedTuple):
    """Per query, over the keys so far, with x = score - peak and p = 2^x."""

    peak: Float[Array, "*queries"]
    total: Float[Array, "*queries"]  # sum of p
    moment: Float[Array, "*queries"]  # sum of p * x

    @classmethod
    def empty(cls, zeros: Float[Array, "*queries"]) -> "Sums":
        return cls(zeros + FLOOR, zeros, zeros)


def per_row(values: Float[Array, "*queries"], like: Float[Array, "*queries columns"]) -> Array:
    """Broadcasts in the one way that Mosaic GPU lowers."""
    return lax.broadcast_in_dim(values, like.shape, range(values.ndim))


def step(
    sums: Sums, scores: Float[Array, "*queries keys"], gain: float, entropy: bool
) -> tuple[Float[Array, "*queries keys"], Float[Array, "*queries"], Sums]:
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
    return p, fade, Sums(peak, fade * sums.total + p.sum(axis=-1), moment)


def finish(
    sums: Sums, out: Float[Array, "*queries dim"]
) -> tuple[Float[Array, "*queries dim"], Float[Array, "*queries"], Float[Array, "*queries"]]:
    """The normalised output, the log-sum-exp and the entropy. A query that saw nothing gets zeros."""
    total = jnp.where(sums.total > 0, sums.total, 1.0)
    inverse, log_total = 1 / total, jnp.log(total) * LOG2_E
    return out * per_row(inverse, out), sums.peak + log_total, log_total - sums.moment * inverse


def nothing_seen(shape: tuple[int, ...]) -> Result:
    """For queries of that shape: what a running merge starts from, in float32."""
    zeros = jnp.zeros(shape[:3], jnp.float32).mT
    return Result(jnp.zeros(shape, jnp.float32), zeros + FLOOR, zeros)


def merge(results: Sequence[Result]) -> Result:
    """The exact result over the union of disjoint sets of keys."""
    if len(results) == 1:
        return results[0]
    lses = jnp.stack([result.lse for result in results])
    peak = lses.max(axis=0)
    log_total = jnp.log2(jnp.exp2(lses - peak).sum(axis=0))
    log_shares = lses - peak - log_total
    shares = jnp.exp2(log_shares)
    out = sum(share.mT[..., None] * result.out for share, result in zip(shares, results, strict=True))
    entropy = (shares * (jnp.stack([result.entropy for result in results]) - log_shares)).sum(axis=0)
    return Result(jnp.asarray(out, results[0].out.dtype), peak + log_total, jnp.where(peak > FLOOR, entropy, 0.0))
