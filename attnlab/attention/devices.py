"""What hardware a call will run on."""

import dataclasses
import functools
import operator
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

# Compute capabilities.
AMPERE = 80
HOPPER = 90


@dataclasses.dataclass(frozen=True)
class Device:
    """What the choice of a backend needs to know about a device."""

    platform: str  # "cpu", "gpu" or "tpu"
    name: str
    compute_capability: int = 0  # of an NVIDIA GPU, such as 90 for 9.0
    ordinal: int | None = None  # among this process's devices, or None if it is only a target to compile for
    runtime: str = ""  # the versions of the libraries that drive it

    @property
    def has_bfloat16(self) -> bool:
        """Whether its matrix units multiply bfloat16."""
        is_before_ampere = 0 < self.compute_capability < AMPERE
        return self.platform != "cpu" and not is_before_ampere

    def as_target(self) -> AbstractMesh:
        """A mesh under which functions are traced and lowered for one such device."""
        return AbstractMesh((1,), ("target",), abstract_device=AbstractDevice(self.name, None, self.platform))


def device_of(x: jax.Array) -> Device:
    """The device that holds an array. For a tracer or a shape, it is the device that is being traced for."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return _present(min(x.sharding.addressable_devices, key=operator.attrgetter("id")))
    return _resolve(jax.typeof(x).sharding.mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device)


def current_device() -> Device:
    """The device of the current mesh, or else JAX's default one."""
    return _resolve(jax.sharding.get_abstract_mesh().abstract_device)


def _resolve(abstract: AbstractDevice | None) -> Device:
    """JAX's default device, unless a mesh names another kind of device."""
    chosen = jax.config.jax_default_device  # a device, a platform's name or None
    default = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    if abstract is None or abstract.device_kind == default.device_kind:
        return _present(default)
    return _absent(abstract)


@functools.cache
def _present(device: Any) -> Device:
    """Describes a device that this process has."""
    runtime = device.client.platform_version
    capability = 0
    if device.platform == "gpu" and "cuda" in runtime:
        from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

        capability = int(device.compute_capability.replace(".", ""))
        runtime += f", cuDNN {check_cudnn_version()}"
    return Device(device.platform, device.device_kind, capability, device.local_hardware_id or 0, runtime)


@functools.cache
def _absent(device: AbstractDevice) -> Device:
    """Describes a device that is not here. It has only a product name, whose compute capability JAX knows."""
    if device.platform in ("cpu", "tpu"):
        return Device(device.platform, device.device_kind)
    from jax._src.pallas.triton import gpu_info

    version = gpu_info.gpu_version_from_device_kind(device.device_kind)
    capability = gpu_info.get_gpu_info_from_version(version).compute_capability if version else 0
    return Device("gpu", device.device_kind, capability)
