"""The frequencies and the angles that sinusoidal positions and RoPE share."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def geometric_frequencies(base: float, dim: int) -> Float[np.ndarray, "dim//2"]:
    """base^(-2i / dim) for each pair of channels i, in radians a token."""
    return base ** (-np.arange(0, dim, 2) / dim)


def angles_at(positions: Int[Array, "*shape"], frequencies: Float[np.ndarray, "pairs"]) -> Float[Array, "*shape pairs"]:
    """The angles are float32 whatever the model's type, since bfloat16 cannot tell neighbouring positions apart."""
    return positions[..., None].astype(jnp.float32) * frequencies.astype(np.float32)
