"""RoPE: rotary position embedding (Su et al. 2021)."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least
from attnlab.models.positions.base import PositionEncoding, PositionSpec
from attnlab.models.positions.rope_scalings import RopeScaling
from attnlab.models.positions.waves import angles_at, geometric_frequencies

if TYPE_CHECKING:
    from attnlab.models.config import Model


class RotaryEncoding(PositionEncoding):
    cacheable = True

    def __init__(self, config: Any, *, rngs: nnx.Rngs) -> None:
        self.rope: Rope = config.positions

    def rotate(self, x: Float[Array, "batch length heads dim"], positions: Int[Array, "#batch length"]) -> Array:
        return self.rope.rotate(x, positions)

    @classmethod
    def check(cls, config: "Model") -> None:
        if config.head_width % 2:
            raise InputError(
                f"RoPE rotates pairs of channels, so the head width must be even, not {config.head_width}."
            )


@dataclasses.dataclass(frozen=True)
class Rope(PositionSpec):
    """Rotates queries and keys by angles that grow with their positions. Channel c is paired with c + dim / 2."""

    encoding = RotaryEncoding

    base: float = 10_000.0
    scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(2, self, "base")

    def frequencies(self, dim: int) -> Float[np.ndarray, "dim//2"]:
        """The frequency of each pair of channels, in radians a token."""
        unscaled = geometric_frequencies(self.base, dim)
        if self.scaling is None:
            return unscaled
        scaled = np.asarray(self.scaling.scale_frequencies(unscaled, self.base))
        if scaled.shape != unscaled.shape or not np.isfinite(scaled).all():
            name = type(self.scaling).__name__
            raise InputError(f"{name}.scale_frequencies must return {len(unscaled)} finite numbers, not {scaled}.")
        return scaled

    def rotate(self, x: Float[Array, "batch length heads dim"], positions: Int[Array, "#batch length"]) -> Array:
        angles = angles_at(positions, self.frequencies(x.shape[-1]))[:, :, None]
        gain = 1 if self.scaling is None else self.scaling.gain
        cos = gain * jnp.cos(angles)
        sin = gain * jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)

    def rescaled(self, change: Callable[[RopeScaling | None], RopeScaling | None]) -> Self:
        return dataclasses.replace(self, scaling=change(self.scaling))
