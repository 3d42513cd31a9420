"""`jax.vmap` for the kernels that have no rule for it: the mapped axis is folded into the batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result


@dataclasses.dataclass(frozen=True)
class Vmappable:
    """For problems with no bias, since a bias has no batch axis to fold into."""

    kernel: Kernel

    def forward(self, problem: KernelInputs, entropy: bool) -> Result:
        return _folding_into_batch(lambda problem: self.kernel.forward(problem, entropy))(problem)

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients:
        return _folding_into_batch(self.kernel.backward)(problem, upstream)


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
