"""LoRA: low-rank adapters on a model's projections (Hu et al. 2021)."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least

Projection = Literal["query", "key", "value", "output", "gate", "up", "down"]


@dataclasses.dataclass(frozen=True)
class Lora:
    """Adapters of this rank on these projections of every layer. The weights that training starts from stay frozen."""

    rank: int = 8
    alpha: float = 16.0
    targets: tuple[Projection, ...] = ("query", "value")

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "rank")
        require_at_least(1e-30, self, "alpha")
        if not self.targets or not set(self.targets) <= set(get_args(Projection)):
            raise InputError(f"Lora.targets must list some of {', '.join(get_args(Projection))}, not {self.targets}.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class AdaptedLinear(nnx.Linear):
    """A projection that adds `scale * x @ a @ b`. Since `b` starts as zeros, training starts from the base model."""

    def __init__(self, lora: Lora, inputs: int, outputs: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(inputs, outputs, rngs=rngs, **options)
        self.scale = lora.scale
        self.lora_a = nnx.LoRAParam(jax.random.normal(rngs.params(), (inputs, lora.rank)) / inputs**0.5)
        self.lora_b = nnx.LoRAParam(jnp.zeros((lora.rank, outputs)))

    def __call__(self, inputs: Float[Array, "*tokens inputs"], out_sharding: Any = None) -> Array:
        a = self.lora_a[...].astype(self.dtype)
        b = self.lora_b[...].astype(self.dtype)
        return super().__call__(inputs, out_sharding) + self.scale * (inputs.astype(self.dtype) @ a @ b)


def merge_adapters(weights: Any, lora: Lora) -> Any:
    """The weights of a model without adapters that computes the same. Each adapter is added into its kernel."""
    if not isinstance(weights, dict):
        return weights
    merged = {name: merge_adapters(each, lora) for name, each in weights.items()}
    if "lora_a" in merged:
        merged["kernel"] = merged["kernel"] + lora.scale * np.matmul(merged.pop("lora_a"), merged.pop("lora_b"))
    return merged
