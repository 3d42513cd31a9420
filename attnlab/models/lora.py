"""Low-rank adapters on a model's projections (Hu et al. 2021)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from attnlab.models.variants import Lora


class AdaptedLinear(nnx.Linear):
    """Adds `scale * x @ a @ b`. Since `b` starts as zeros, training starts from the base model."""

    def __init__(self, lora: Lora, inputs: int, outputs: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(inputs, outputs, rngs=rngs, **options)
        self.scale = lora.scale
        self.lora_a = nnx.LoRAParam(jax.random.normal(rngs.params(), (inputs, lora.rank)) / inputs**0.5)
        self.lora_b = nnx.LoRAParam(jnp.zeros((lora.rank, outputs)))

    def __call__(self, inputs: Float[Array, "*tokens inputs"], out_sharding: Any = None) -> Array:
        a, b = (weights[...].astype(self.dtype) for weights in (self.lora_a, self.lora_b))
        return super().__call__(inputs, out_sharding) + self.scale * (inputs.astype(self.dtype) @ a @ b)


def merge_adapters(weights: Any, lora: Lora) -> Any:
    """The weights of the model without adapters that computes the same."""
    if not isinstance(weights, dict):
        return weights
    merged = {name: merge_adapters(each, lora) for name, each in weights.items()}
    if "lora_a" in merged:
        merged["kernel"] = merged["kernel"] + lora.scale * np.matmul(merged.pop("lora_a"), merged.pop("lora_b"))
    return merged
