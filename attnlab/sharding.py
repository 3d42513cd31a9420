"""The device mesh and its axis names."""

import math
from collections.abc import Mapping

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from attnlab.errors import InputError

DATA, TENSOR = "data", "tensor"  # they split the batch, and the heads


def make_mesh(sizes: Mapping[str, int], batch_size: int | None = None) -> Mesh:
    """With no sizes, data-parallel over all devices."""
    devices = jax.devices()
    size = sizes.get(DATA, len(devices))
    if not 1 <= size <= len(devices):
        raise InputError(f"MESH asks for {size} devices, and there are {len(devices)}.")
    if batch_size and batch_size % size:
        raise InputError(
            f"A pass's {batch_size} sequences (BATCH_SIZE over Training.accumulation) do not divide among {size} "
            f"devices. Raise BATCH_SIZE, or set MESH={{'{DATA}': {math.gcd(batch_size, size)}}}."
        )
    return jax.make_mesh((size,), (DATA,), (AxisType.Auto,), devices=devices[:size])


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_batch(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DATA))
