"""The floating-point operations that a model needs, and the share of a device's peak that they come to (MFU)."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float

from attnlab.attention.attend import Stats
from attnlab.models.config import Model

PEAK_BFLOAT16_TFLOPS = {"NVIDIA H100 80GB HBM3": 989.0, "NVIDIA H200": 989.0}  # by JAX's device_kind


def product_flops(jaxpr: Any) -> int:
    """Of the matrix products outside `run_attention`, which is counted by its visible pairs."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = [equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0]]
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        elif equation.params.get("name") != "run_attention":
            turns = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += turns * sum(map(product_flops, core.jaxprs_in_params(equation.params)))
    return total


def visible_pairs(stats: Mapping[str, Stats]) -> Float[Array, ""]:
    return jnp.stack([each.visible.sum(dtype=jnp.float32) for each in stats.values()]).sum()


def pair_flops(heads: int, head_width: int, pairs: float) -> float:
    """Attention's forward pass, where `pairs` counts each query's visible keys."""
    return 4.0 * heads * head_width * pairs


def step_flops(config: Model, products: float, pairs: float) -> float:
    """Three times the forward pass. What is rematerialised does not count."""
    return 3 * (products + pair_flops(config.heads, config.head_width, pairs))


def peak_tflops(config: Model, device_kind: str) -> float | None:
    return PEAK_BFLOAT16_TFLOPS.get(device_kind) if config.dtype == "bfloat16" else None
