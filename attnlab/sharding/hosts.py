"""What several hosts must agree on. With one host, all of it is trivial."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from attnlab.sharding.placement import replicated


def is_leader() -> bool:
    """The one host that writes logs and prints results."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def gather(values: Sequence[int]) -> Int[np.ndarray, "hosts values"]:
    """Every host's values. It waits for all hosts."""
    if jax.process_count() == 1:
        return np.array([values])
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.array(values, np.int32))


def on_any(yes: bool) -> bool:
    return bool(gather([yes]).any())


class AnyHost:
    """Whether any host has said yes. With several hosts the answer comes one call late, so that no device idles."""

    def __init__(self, mesh: Mesh) -> None:
        self._by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count, self._last = jax.jit(jnp.any, out_shardings=replicated(mesh)), jnp.zeros((), bool)

    def __call__(self, yes: bool) -> bool:
        if jax.process_count() == 1:
            return yes
        votes = jax.make_array_from_process_local_data(self._by_device, np.full(jax.local_device_count(), yes))
        earlier, self._last = self._last, self._count(votes)
        return bool(earlier)
