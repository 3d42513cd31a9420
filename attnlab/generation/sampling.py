"""From logits to a token."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.checking import check_types
from attnlab.errors import InputError


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a token is drawn. The settings apply in this order. With none set, or a temperature of 0, it is greedy."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        check_types(self)
        if not 0 <= (self.temperature or 0) < math.inf:
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be 1 or more, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    def __call__(self, logits: Float[Array, "vocabulary"], key: PRNGKeyArray) -> Int[Array, ""]:
        if self.temperature == 0 or self == Sampling():
            return logits.argmax().astype(jnp.int32)
        tokens = jnp.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            logits, tokens = lax.top_k(logits, self.top_k)
        p = jax.nn.softmax((logits - logits.max()) / max(self.temperature or 1.0, 1e-30))
        if self.top_p is not None and self.top_p < 1:
            p = jnp.where(p >= _nucleus_floor(p, self.top_p), p, 0.0)
        return jax.random.choice(key, tokens, p=p)


def _nucleus_floor(p: Float[Array, "vocabulary"], mass: float) -> Float[Array, ""]:
    """The least probability among the fewest tokens that hold `mass`.

    Positive floats are ordered as their bits are, so a binary search finds it one bit at a time. Sorting the
    vocabulary would cost more than a whole layer does.
    """

    def settle_bit(index: Array, bits: Array) -> Array:
        trial = bits | (1 << (29 - index))
        enough = jnp.where(p >= lax.bitcast_convert_type(trial, jnp.float32), p, 0.0).sum() >= mass
        return jnp.where(enough, trial, bits)

    return lax.bitcast_convert_type(lax.fori_loop(0, 30, settle_bit, jnp.int32(0)), jnp.float32)
