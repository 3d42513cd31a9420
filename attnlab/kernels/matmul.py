"""The matrix product of the XLA and TPU kernels."""

import jax.numpy as jnp
from jaxtyping import Array


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum that accumulates in float32. Float32 inputs keep their precision on accelerators too."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)
