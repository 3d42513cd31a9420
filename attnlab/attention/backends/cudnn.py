"""NVIDIA's fused attention, within the rules that JAX states for it."""

import dataclasses
from typing import cast

from attnlab.attention.backends.base import MAX_ELEMENTS, Backend, KernelBackend
from attnlab.attention.backends.xla import Xla
from attnlab.attention.devices import AMPERE, HOPPER, Device
from attnlab.attention.distributed import Split
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels import cudnn
from attnlab.kernels.interface import Kernel
from attnlab.kernels.vmapping import Vmappable

UNPACKED = "unpacked"  # the tuning that gives cuDNN only batches in which each row is one document
MAX_SEGMENTS = 32


@dataclasses.dataclass(frozen=True)
class CuDnn(KernelBackend):
    name = "cudnn"
    hardware = "an NVIDIA GPU from Ampere on"
    exact_entropy = False

    fallback: KernelBackend = dataclasses.field(default_factory=Xla)

    def __str__(self) -> str:
        return f"{self.label}, with {self.fallback} for the packings that it cannot take"

    @property
    def serves_packed_rows(self) -> bool:
        return self.tuning != UNPACKED

    @property
    def for_statistics(self) -> KernelBackend:
        """cuDNN's backward pass takes the output's cotangent alone."""
        return self.fallback

    def runs_on(self, device: Device) -> bool:
        return device.compute_capability >= AMPERE

    def unsupported_reason(self, call: AttentionInputs, device: Device) -> str | None:
        head_dim = call.q.shape[3]
        max_head_dim = 256 if device.compute_capability >= HOPPER else 128
        if call.q.dtype.name not in ("bfloat16", "float16"):
            return f"needs bfloat16 or float16, not {call.q.dtype}"
        if head_dim > max_head_dim or head_dim % 8:
            return f"serves heads whose width is a multiple of 8 up to {max_head_dim}, not {head_dim}"
        if not call.scoring.is_plain:
            return "serves no score_mod, no bias, and only a positive scale"
        if call.scoring.dropout is not None or call.v.shape[3] != head_dim:
            return "serves no dropout and no separate value width"
        if call.mask is None:
            return "serves Full, and in self-attention Causal and a causal Window without sinks"
        if (split := Split.of(call)) and split.queries:
            return "does not split sequences among devices"
        if self.serves_packed_rows and call.packed and device.compute_capability < HOPPER:
            return "packs documents only from Hopper on"
        if not self.serves_packed_rows and not call.packed:
            return "has this tuning only for calls with segment ids"
        return None

    def bound_to(self, device: Device, fallback: Backend) -> Backend:
        return dataclasses.replace(self, fallback=cast(KernelBackend, fallback))

    def kernel(self, call: AttentionInputs, part: Part) -> Kernel:
        assert call.mask is not None
        max_segments = None
        if call.packed:
            most = MAX_SEGMENTS if self.serves_packed_rows else 1
            # To cuDNN, each segment that a row may have is a sequence of the full length, with its own scratch memory.
            max_segments = min(most, MAX_ELEMENTS // call.q.size)
        fallback = self.fallback.kernel(call, part)
        return Vmappable(cudnn.CuDnn(call.mask.causal, call.mask.window, max_segments, fallback))


TUNINGS = [CuDnn(), CuDnn(UNPACKED)]
