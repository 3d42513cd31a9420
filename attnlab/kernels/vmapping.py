"""`jax.vmap` for the kernels that have no batching rule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result


@dataclasses.dataclass(frozen=True)
class Vmappable:
    """Folds the mapped axis into the batch. The inputs must have no bias and no mask, which may lack a batch axis."""

    kernel: Kernel

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        return _with_batching_rule(lambda inputs: self.kernel.forward(inputs, with_stats), inputs)

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        return _with_batching_rule(self.kernel.backward, inputs, cotangents)


def _with_batching_rule(function: Callable[..., Any], inputs: KernelInputs, *others: Any) -> Any:
    if inputs.scoring.dropout is None:
        return _folding_into_batch(function)(inputs, *others)
    # Dropout depends on the batch row, which folding would change, and the seed may be mapped too. So this is a loop.
    return jax.custom_batching.sequential_vmap(function)(inputs, *others)


def _folding_into_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every array that `function` takes or gives must be a scalar or begin with the batch axis."""
    mappable = jax.custom_batching.custom_vmap(function)

    @mappable.def_vmap
    def rule(size: int, mapped: Any, *arguments: Any) -> tuple[Any, Any]:
        def fold(x: Array, is_mapped: bool) -> Array:
            if jnp.ndim(x) == 0:
                return x
            return jax.lax.collapse(x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)), 0, 2)

        results = mappable(*jax.tree.map(fold, list(arguments), mapped))
        unfolded = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return unfolded, jax.tree.map(lambda _: True, results)

    return mappable
