"""ALiBi: attention with linear biases (Press et al. 2022)."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from attnlab.errors import InputError
from attnlab.models.context import Context
from attnlab.models.positions.base import PositionEncoding, PositionSpec

if TYPE_CHECKING:
    from attnlab.models.config import Model


@dataclasses.dataclass(frozen=True)
class AlibiScores:
    """ALiBi as a `score_mod`. The slopes are computed and not looked up, so that every kernel can run it."""

    heads: int

    def __call__(self, score: Array, head: Array, query: Array, key: Array) -> Array:
        # With n heads, for n a power of two, head h has the slope 2^(-8 (h + 1) / n).
        # Any further heads take the slopes that lie halfway between those, on that logarithmic scale.
        n = 2 ** int(math.log2(self.heads))
        half_steps = jnp.where(head < n, 2 * head + 2, 2 * (head - n) + 1)
        slope = jnp.exp2(half_steps * (-4 / n))
        return score - slope * jnp.abs(query - key)


class AlibiEncoding(PositionEncoding):
    cacheable = True

    def attend_options(self, x: Float[Array, "batch queries width"], context: Context) -> dict[str, Any]:
        assert context.heads is not None
        return {"score_mod": AlibiScores(context.heads)}

    @classmethod
    def check(cls, config: "Model") -> None:
        if not config.traits.has_distances:
            raise InputError(f"ALiBi needs distances, and the keys of this {config.shape}'s attention lie at none.")


@dataclasses.dataclass(frozen=True)
class Alibi(PositionSpec):
    """A penalty on each score that grows with the distance, at a fixed slope for each head."""

    encoding = AlibiEncoding
