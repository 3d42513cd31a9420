"""Keys and values as a cache stores them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

FP8 = jnp.float8_e4m3fn


class KVBuffer(NamedTuple):
    """In FP8, a block is one head's vector for one token, so that a block is written once and never rescaled."""

    k: Float[Array, "batch kv_heads rows dim"]
    v: Float[Array, "batch kv_heads rows dim"]
    k_scale: Float[Array, "batch kv_heads rows 1"] | None = None
    v_scale: Float[Array, "batch kv_heads rows 1"] | None = None

    @classmethod
    def of(
        cls, k: Float[Array, "batch rows kv_heads dim"], v: Float[Array, "batch rows kv_heads dim"], fp8: bool
    ) -> "KVBuffer":
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if not fp8:
            return cls(k, v)
        (k, k_scale), (v, v_scale) = _quantise(k), _quantise(v)
        return cls(k, v, k_scale, v_scale)

    @property
    def size(self) -> int:
        return self.k.shape[2]

    def values(self, dtype: DTypeLike) -> tuple[Array, Array]:
        if self.k_scale is None or self.v_scale is None:
            return self.k, self.v
        return self.k.astype(dtype) * self.k_scale.astype(dtype), self.v.astype(dtype) * self.v_scale.astype(dtype)

    def blank(self, size: int) -> "KVBuffer":
        return jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], size, x.shape[3]), x.dtype), self)

    def take(self, index: Int[Array, "#batch rows"]) -> "KVBuffer":
        return jax.tree.map(lambda x: jnp.take_along_axis(x, index[:, None, :, None], axis=2, mode="clip"), self)

    def slice(self, first: Int[Array, ""], size: int) -> "KVBuffer":
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size, axis=2), self)

    def put(self, new: "KVBuffer", first: Int[Array, ""]) -> "KVBuffer":
        return jax.tree.map(lambda x, rows: lax.dynamic_update_slice_in_dim(x, rows, first, axis=2), self, new)


def _quantise(x: Float[Array, "*blocks dim"]) -> tuple[Float[Array, "*blocks dim"], Float[Array, "*blocks 1"]]:
    x, largest = x.astype(jnp.float32), float(jnp.finfo(FP8).max)
    scale = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True) / largest, 1e-30)
    scale = lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=7)  # as it will be stored
    return jnp.clip(x / scale, -largest, largest).astype(FP8), scale.astype(jnp.bfloat16)
