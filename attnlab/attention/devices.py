"""What hardware a call will run on."""

import dataclasses
import functools
import operator
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

AMPERE, HOPPER = 80, 90  # compute capabilities


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str  # "cpu", "gpu" or "tpu"
    name: str
    compute_capability: int = 0  # of an NVIDIA GPU, such as 90 for 9.0
    ordinal: int | None = None  # among those that this process sees. None: it is only a target to compile for
    runtime: str = ""  # the versions of the libraries that drive it

    @property
    def has_bfloat16(self) -> bool:
        """Whether its matrix units multiply that type."""
        return self.platform != "cpu" and not 0 < self.compute_capability < AMPERE

    def as_target(self) -> AbstractMesh:
        """Under this mesh, functions are traced and lowered for one such device."""
        return AbstractMesh((1,), ("target",), abstract_device=AbstractDevice(self.name, None, self.platform))


def device_of(x: jax.Array) -> Device:
    """Of an array, a tracer, or only a shape."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return _present(min(x.sharding.addressable_devices, key=operator.attrgetter("id")))
    return _resolve(jax.typeof(x).sharding.mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device)


def current_device() -> Device:
    """The device of the current mesh, or else JAX's default one."""
    return _resolve(jax.sharding.get_abstract_mesh().abstract_device)


def _resolve(abstract: AbstractDevice | None) -> Device:
    chosen = jax.config.jax_default_device  # a device, a platform's name or None
    default = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    if abstract is None or abstract.device_kind == default.device_kind:
        return _present(default)
    return _absent(abstract)


@functools.cache
def _present(device: Any) -> Device:
    runtime, capability = device.client.platform_version, 0
    if device.platform == "gpu" and "cuda" in runtime:
        from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

        capability = int(device.compute_capability.replace(".", ""))
        runtime += f", cuDNN {check_cudnn_version()}"
    return Device(device.platform, device.device_kind, capability, device.local_hardware_id or 0, runtime)


@functools.cache
def _absent(device: AbstractDevice) -> Device:
    """An abstract device has only a product name, for which JAX knows the compute capability."""
    if device.platform in ("cpu", "tpu"):
        return Device(device.platform, device.device_kind)
    from jax._src.pallas.triton import gpu_info

    version = gpu_info.gpu_version_from_device_kind(device.device_kind)
    capability = gpu_info.get_gpu_info_from_version(version).compute_capability if version else 0
    return Device("gpu", device.device_kind, capability)
