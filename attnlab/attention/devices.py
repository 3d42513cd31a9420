"""What hardware a call will run on."""

from typing import Any

import jax


def device_of(x: jax.Array) -> Any:
    """A device, or the abstract one of a mesh. Either has `device_kind`."""
    if not isinstance(x, jax.core.Tracer):
        return next(iter(x.devices()))
    device = jax.typeof(x).sharding.mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    return device if device and device.device_kind != jax.devices()[0].device_kind else jax.devices()[0]


def is_hopper(device: Any) -> bool:
    return any(card in device.device_kind for card in ("H100", "H200", "H800"))


def is_tpu(device: Any) -> bool:
    return device.device_kind.startswith("TPU")


def is_ampere_or_later(device: Any) -> bool:
    """An abstract device does not tell its compute capability, and is taken to be recent."""
    return device.device_kind.startswith("NVIDIA") and float(getattr(device, "compute_capability", 8)) >= 8
