"""Absolute position encodings, which are added to the token embeddings."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.checking import check_types
from attnlab.errors import require_at_least
from attnlab.models.initializers import embedding_table, initial_scale
from attnlab.models.positions.base import PositionEncoding, PositionSpec
from attnlab.models.positions.waves import angles_at, geometric_frequencies
from attnlab.sharding.placement import gathered


class LearnedEncoding(PositionEncoding):
    cacheable = True
    ends_at_max_length = True

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.table = embedding_table(config.max_length, config.width, rngs)

    def embed(self, x: Float[Array, "batch length width"], positions: Int[Array, "#batch length"]) -> Array:
        self.config.require_length(x.shape[1], "Learned positions")
        # Decoding may run past the table's end. Traced code cannot raise, so that gives NaN.
        return x + gathered(self.table[...]).at[positions].get(mode="fill").astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Learned(PositionSpec):
    """A learned table of `Model.max_length` vectors, as in GPT-2."""

    encoding = LearnedEncoding


class SinusoidalEncoding(PositionEncoding):
    cacheable = True

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        self.sinusoidal: Sinusoidal = config.positions

    def embed(self, x: Float[Array, "batch length width"], positions: Int[Array, "#batch length"]) -> Array:
        width = x.shape[-1]
        # A wave's root mean square is 1 / sqrt(2). This gives it that of a fresh learned table, for a fair comparison.
        amplitude = math.sqrt(2) * initial_scale(width)
        return x + (amplitude * self.sinusoidal.table(positions, width)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Sinusoidal(PositionSpec):
    """Fixed sines and cosines of the position (Vaswani et al. 2017)."""

    encoding = SinusoidalEncoding

    base: float = 10_000.0

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(2, self, "base")

    def table(self, positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape width"]:
        """Even channels hold the sines, and odd channels the cosines."""
        angles = angles_at(positions, geometric_frequencies(self.base, width))
        interleaved = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, -1)
        return interleaved[..., :width]
