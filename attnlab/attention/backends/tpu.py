"""The backend of our Pallas kernel for TPUs."""

import dataclasses

from attnlab.attention.backends.fused import FusedBackend
from attnlab.attention.devices import Device
from attnlab.kernels.interface import Kernel


@dataclasses.dataclass(frozen=True)
class Tpu(FusedBackend):
    name = "pallas"
    hardware = "a TPU"
    dtypes = ("bfloat16", "float32")
    max_head_dim = 256
    lowering_platform = "tpu"

    def runs_on(self, device: Device) -> bool:
        return device.platform == "tpu"

    def span_kernel(self) -> Kernel:
        from attnlab.kernels import tpu

        return tpu
