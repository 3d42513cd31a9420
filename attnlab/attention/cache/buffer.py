"""Keys and values in the form in which a cache stores them: heads before tokens, and optionally in FP8."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

FP8 = jnp.float8_e4m3fn


class KVBuffer(NamedTuple):
    """Rows of keys and values, a row for each token.

    In FP8, each head's vector for each token has its own scale. A row is therefore quantised once, when it is written.
    """

    k: Float[Array, "batch kv_heads rows dim"]
    v: Float[Array, "batch kv_heads rows value_dim"]
    k_scale: Float[Array, "batch kv_heads rows 1"] | None = None
    v_scale: Float[Array, "batch kv_heads rows 1"] | None = None

    @classmethod
    def of(
        cls, k: Float[Array, "batch rows kv_heads dim"], v: Float[Array, "batch rows kv_heads value_dim"], fp8: bool
    ) -> "KVBuffer":
        """The buffer that stores keys and values which are laid out as `attend` takes them."""
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if not fp8:
            return cls(k, v)
        k, k_scale = _quantise(k)
        v, v_scale = _quantise(v)
        return cls(k, v, k_scale, v_scale)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.k.shape[2]

    @property
    def is_fp8(self) -> bool:
        return self.k_scale is not None

    def values(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The keys and the values. FP8 ones are dequantised to `dtype`."""
        if self.k_scale is None or self.v_scale is None:
            return self.k, self.v
        k = self.k.astype(dtype) * self.k_scale.astype(dtype)
        v = self.v.astype(dtype) * self.v_scale.astype(dtype)
        return k, v

    def blank(self, size: int) -> "KVBuffer":
        """A buffer like this one, with `size` rows of zeros."""

        def zeros(x: Array) -> Array:
            batch, kv_heads, _, width = x.shape
            return jnp.zeros((batch, kv_heads, size, width), x.dtype)

        return jax.tree.map(zeros, self)

    def take(self, index: Int[Array, "#batch rows"]) -> "KVBuffer":
        """The rows with these indices. An index out of range takes the nearest row."""
        return jax.tree.map(lambda x: jnp.take_along_axis(x, index[:, None, :, None], axis=2, mode="clip"), self)

    def slice(self, first: Int[Array, ""], size: int) -> "KVBuffer":
        """The `size` rows from `first` on."""
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size, axis=2), self)

    def put(self, new: "KVBuffer", first: Int[Array, ""]) -> "KVBuffer":
        """This buffer with `new` written over its rows from `first` on."""
        return jax.tree.map(lambda x, rows: lax.dynamic_update_slice_in_dim(x, rows, first, axis=2), self, new)

    def followed_by(self, later: "KVBuffer") -> "KVBuffer":
        return jax.tree.map(lambda x, rows: jnp.concatenate([x, rows], axis=2), self, later)


def _quantise(x: Float[Array, "*vectors dim"]) -> tuple[Float[Array, "*vectors dim"], Float[Array, "*vectors 1"]]:
    """Each vector in FP8, and the bfloat16 scale that maps FP8's largest number to the vector's largest magnitude."""
    x = x.astype(jnp.float32)
    largest = float(jnp.finfo(FP8).max)
    scale = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True) / largest, 1e-30)
    scale = lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=7)  # Divide by the scale as it will be stored.
    return jnp.clip(x / scale, -largest, largest).astype(FP8), scale.astype(jnp.bfloat16)
