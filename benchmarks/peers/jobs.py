"""The jobs that worker processes are given. This module needs neither JAX nor PyTorch."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Case:
    """Causal attention, or with `layers` a training step of a Llama-shaped model round it."""

    name: str
    batch: int
    length: int
    heads: int = 16
    kv_heads: int | None = None
    dim: int = 128
    dtype: str = "bfloat16"
    window: int = 0
    sinks: int = 0
    stride: int = 0
    packed: bool = False
    layers: int = 0
    hidden: int = 0  # the width of the MLP
    vocabulary: int = 0
    target: float | None = None  # the fastest peer's time over ours

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def is_dense(self) -> bool:
        return not (self.window or self.stride or self.packed)

    def mask(self, query: Any, key: Any, segment_ids: Any) -> Any:
        """Whether each query sees each key, on index arrays of any framework."""
        distance = query - key
        mask = distance >= 0
        if self.packed:
            mask = mask & (segment_ids[query] == segment_ids[key])
        if self.window:
            mask = mask & ((distance < self.window) | (key < self.sinks))
        if self.stride:
            mask = mask & ((distance < self.stride) | (distance % self.stride == 0))
        return mask


@dataclasses.dataclass(frozen=True)
class Job:
    """One contestant on one case."""

    case: Case
    contestant: str
    scratch: str  # a folder that all jobs share
    segment_ids: list[int] | None = None
