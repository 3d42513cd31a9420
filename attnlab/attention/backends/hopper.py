"""Our Mosaic GPU kernel."""

import dataclasses

from attnlab.attention.backends.fused import FusedBackend
from attnlab.attention.devices import HOPPER, Device
from attnlab.kernels.interface import Kernel

_SETTINGS: dict[str, dict] = {  # fields of kernels.hopper.Tuning
    "": {},
    "lean": {"lean": True},
    "three stages": {"forward_stages": 3, "lean": True},
    "short blocks": {"block_kv": 64, "forward_stages": 4, "lean": True},
}


@dataclasses.dataclass(frozen=True)
class Hopper(FusedBackend):
    name = "pallas"
    hardware = "a Hopper GPU"
    dtypes = ("bfloat16",)
    max_head_dim = 128
    lowering_platform = "cuda"

    @property
    def is_experimental(self) -> bool:
        return bool(self.tuning)

    def runs_on(self, device: Device) -> bool:
        return device.compute_capability == HOPPER  # later GPUs lack its wgmma instruction

    def span_kernel(self) -> Kernel:
        from attnlab.kernels import hopper

        return hopper.Hopper(hopper.Tuning(**_SETTINGS[self.tuning]))


TUNINGS = [Hopper(tuning) for tuning in _SETTINGS]
