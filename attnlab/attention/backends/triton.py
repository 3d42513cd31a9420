"""The backend of our Triton kernel for NVIDIA GPUs."""

import dataclasses
import importlib.util

from attnlab.attention.backends.base import Backend
from attnlab.attention.backends.fused import FusedBackend
from attnlab.attention.devices import AMPERE, Device
from attnlab.attention.inputs import AttentionInputs
from attnlab.kernels.interface import Kernel


@dataclasses.dataclass(frozen=True)
class Triton(FusedBackend):
    name = "triton"
    hardware = "an NVIDIA GPU from Ampere on"
    dtypes = ("bfloat16", "float16", "float32")
    max_head_dim = 256
    lowering_platform = None
    serves_dropout = True

    compute_capability: int = AMPERE

    def runs_on(self, device: Device) -> bool:
        return device.compute_capability >= AMPERE

    def unsupported_reason(self, inputs: AttentionInputs, device: Device) -> str | None:
        if importlib.util.find_spec("jax_triton") is None:
            return "needs jax-triton, which the cuda extra installs"
        return super().unsupported_reason(inputs, device)

    def bound_to(self, device: Device, fallback: Backend) -> Backend:
        return dataclasses.replace(self, compute_capability=device.compute_capability)

    def span_kernel(self) -> Kernel:
        from attnlab.kernels import triton

        return triton.Triton(self.compute_capability)
