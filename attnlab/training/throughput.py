"""The floating-point operations that a model needs, and the share of a device's peak that they come to (MFU)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float

from attnlab.attention.stats import Stats
from attnlab.evaluation.by_layer import ByLayer
from attnlab.models.config import Model

PEAK_BFLOAT16_TFLOPS = {"NVIDIA H100 80GB HBM3": 989.0, "NVIDIA H200": 989.0}  # by JAX's device_kind


@dataclasses.dataclass(frozen=True)
class FlopCount:
    """What a model's shapes say about its FLOPs. Attention's depend on the data too, through the visible pairs."""

    matmul_flops: int  # of one row's forward pass, outside attention
    head_widths: Mapping[str, float]  # for each attention layer, the mean of its keys' and its values' width

    def of_step(self, rows: int, pairs: Mapping[str, Float[Array, ""]]) -> float:
        """Three times the forward pass. What is rematerialised does not count. `pairs` is from `visible_pairs`."""
        attention = sum(pair_flops(1, self.head_widths[layer], float(count)) for layer, count in pairs.items())
        return 3 * (rows * self.matmul_flops + attention)


def matmul_flops(jaxpr: Any) -> int:
    """The FLOPs of the matrix products outside `run_attention`, which is counted by its visible pairs."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            left, _ = equation.invars
            [result] = equation.outvars
            total += 2 * result.aval.size * math.prod(left.aval.shape[axis] for axis in contracted_axes)
        elif equation.params.get("name") != "run_attention":
            iterations = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += iterations * sum(map(matmul_flops, core.jaxprs_in_params(equation.params)))
    return total


def visible_pairs(config: Model, stats: Mapping[str, Stats]) -> ByLayer[Float[Array, ""]]:
    """For each layer, the (query, key) pairs that its pattern allows, summed over its heads."""

    def count(layer_stats: Stats) -> Float[Array, ""]:
        _, heads, _ = layer_stats.entropy.shape
        return heads * layer_stats.visible.sum(dtype=jnp.float32)

    return ByLayer.map(count, stats, together=config.scans_layers)


def pair_flops(heads: int, head_width: float, pairs: float) -> float:
    """The FLOPs of attention's forward pass, where `pairs` sums the visible keys of one head's queries."""
    return 4.0 * heads * head_width * pairs


def peak_tflops(config: Model, device_kind: str) -> float | None:
    """The device's peak in the model's type, where that is known."""
    return PEAK_BFLOAT16_TFLOPS.get(device_kind) if config.dtype == "bfloat16" else None
