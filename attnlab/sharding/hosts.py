"""Synchronises the hosts of a job, which JAX calls processes. With one host, nothing here waits or communicates."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from attnlab.sharding.placement import replicated


def is_leader() -> bool:
    """Whether this is the one host that writes logs and prints results."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    """A barrier: returns once every host has called it with the same `name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def gather(values: Sequence[int]) -> Int[np.ndarray, "hosts values"]:
    """An all-gather: returns the `values` of every host, once all have called it."""
    if jax.process_count() == 1:
        return np.array([values])
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.array(values, np.int32))


def on_any(condition: bool) -> bool:
    """Whether `condition` is true on any host. It waits for all of them."""
    return bool(gather([condition]).any())


class AnyHost:
    """`on_any` for use at every training step, where waiting for the other hosts would leave the devices idle.

    With several hosts, each call starts a reduction on the devices and returns the result of the call before it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._one_per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._reduce = jax.jit(jnp.any, out_shardings=replicated(mesh))
        self._pending = jnp.zeros((), bool)

    def __call__(self, condition: bool) -> bool:
        if jax.process_count() == 1:
            return condition
        local_flags = np.full(jax.local_device_count(), condition)
        flags = jax.make_array_from_process_local_data(self._one_per_device, local_flags)
        previous = self._pending
        self._pending = self._reduce(flags)
        return bool(previous)
