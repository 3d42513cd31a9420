"""Which mesh axes split each weight and activation. An axis that does not divide its dimension is left out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from attnlab.sharding.mesh import BATCH, CONTEXT, FSDP, TENSOR

type Axes = tuple[str, ...]

_STORED = (FSDP, CONTEXT)  # weights rest in pieces over these, and are gathered for use
_WIDENING, _NARROWING = (_STORED, (TENSOR,)), ((TENSOR,), _STORED)
_MATRICES: dict[str, tuple[Axes, Axes]] = {
    **dict.fromkeys(("query", "key", "value", "gate", "up"), _WIDENING),
    **dict.fromkeys(("output", "down", "embedding", "unembedding"), _NARROWING),
}


def dividing(mesh: Mesh | AbstractMesh, size: int, axes: Axes) -> Axes | None:
    """As many of `axes`, from the first on, as the mesh has and `size` splits over."""
    axes = tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)
    while size % ways(mesh, axes):
        axes = axes[:-1]
    return axes or None


def ways(mesh: Mesh | AbstractMesh, axes: Axes | str | None) -> int:
    return math.prod(mesh.shape[axis] for axis in ((axes,) if isinstance(axes, str) else axes or ()))


def spec_for(mesh: Mesh | AbstractMesh, shape: Sequence[int], wanted: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(dividing(mesh, size, axes) for size, axes in zip(shape, wanted, strict=False)))


def shard_activations(x: Array, features: Axes = ()) -> Array:
    """Keeps `[batch, length, features]` split by sequence and position."""
    return _kept_split(x, (BATCH, (CONTEXT,), features))


def gathered(table: Array) -> Array:
    """Whole rows, to be looked up. XLA would otherwise look up every device's tokens on each."""
    return _kept_split(table, ((TENSOR,), ()))


def _kept_split(x: Array, wanted: Sequence[Axes]) -> Array:
    """Over the mesh's automatic axes. Inside `shard_map`, the manual ones have already split `x`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or ways(mesh, mesh.auto_axes) == 1:
        return x
    automatic = [tuple(axis for axis in axes if axis in mesh.auto_axes) for axes in wanted]
    return jax.lax.with_sharding_constraint(x, spec_for(mesh, x.shape, automatic))


def weight_shardings(mesh: Mesh | AbstractMesh, tree: Any) -> Any:
    """For weights, or anything that holds trees of them, as an optimiser's state does."""

    def sharding(path: Any, x: Any) -> NamedSharding:
        *_, owner, name = "", "", *(getattr(step, "key", "") for step in path)
        wanted = _MATRICES.get(owner if name == "kernel" else name, (_STORED,)) if x.ndim > 1 else ()
        return NamedSharding(mesh, spec_for(mesh, x.shape, wanted))

    return jax.tree.map_with_path(sharding, tree)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_batch(mesh: Mesh, rows: int) -> NamedSharding:
    """Token ids are small, so each device has whole rows of them."""
    return NamedSharding(mesh, spec_for(mesh, (rows,), (BATCH,)))


def shapes_on(tree: Any, shardings: Any) -> Any:
    def on(where: NamedSharding, part: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), part)

    return jax.tree.map(on, shardings, tree)


def place_weights(mesh: Mesh, weights: Any) -> Any:
    """From this host's memory, each device gets only its piece."""

    def place(x: Any, where: NamedSharding) -> Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, where)
        return jax.make_array_from_callback(x.shape, where, x.__getitem__)

    return jax.tree.map(place, weights, weight_shardings(mesh, weights))


def place_batch[T](mesh: Mesh, rows: int, read: Callable[[np.ndarray], T]) -> T:
    """`read` is asked only for the rows of this host's devices."""
    where = by_batch(mesh, rows)
    own = np.unique([np.arange(rows)[index] for index in where.addressable_devices_indices_map((rows,)).values()])
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(where, x, (rows, *x.shape[1:])), read(own))
