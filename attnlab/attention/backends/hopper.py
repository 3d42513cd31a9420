"""The backend of our Mosaic GPU kernel for Hopper GPUs, and its tunings."""

import dataclasses

from attnlab.attention.backends.fused import FusedBackend
from attnlab.attention.devices import HOPPER, Device
from attnlab.kernels.interface import Kernel
from attnlab.kernels.widths import EqualWidths

# For each tuning, the fields of kernels.hopper.Tuning that differ from the defaults.
_SETTINGS: dict[str, dict] = {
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
        return device.compute_capability == HOPPER  # later GPUs lack the wgmma instruction that it uses

    def span_kernel(self) -> Kernel:
        from attnlab.kernels import hopper

        return EqualWidths(hopper.Hopper(hopper.Tuning(**_SETTINGS[self.tuning])))


TUNINGS = [Hopper(tuning) for tuning in _SETTINGS]
