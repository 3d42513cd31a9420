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

_STORAGE_AXES = (FSDP, CONTEXT)  # weights are stored in pieces over these axes, and are gathered for use
# For each matrix, the axes that split its rows and its columns. As in Megatron-LM, the tensor axis splits the columns
# of a projection that reads the residual stream, and the rows of one that writes to it.
_COLUMN_PARALLEL = (_STORAGE_AXES, (TENSOR,))
_ROW_PARALLEL = ((TENSOR,), _STORAGE_AXES)
_MATRICES: dict[str, tuple[Axes, Axes]] = {
    **dict.fromkeys(("query", "key", "value", "gate", "up"), _COLUMN_PARALLEL),
    **dict.fromkeys(("output", "down", "embedding", "unembedding"), _ROW_PARALLEL),
}


def dividing(mesh: Mesh | AbstractMesh, size: int, axes: Axes) -> Axes | None:
    """As many of `axes`, from the first on, as the mesh has and `size` can be split over. None if there are none."""
    axes = tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)
    while size % ways(mesh, axes):
        axes = axes[:-1]
    return axes or None


def ways(mesh: Mesh | AbstractMesh, axes: Axes | str | None) -> int:
    """The number of pieces into which those axes split a dimension."""
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(mesh.shape[name] for name in names)


def spec_for(mesh: Mesh | AbstractMesh, shape: Sequence[int], wanted: Sequence[Axes]) -> PartitionSpec:
    """Splits each leading dimension over as many of its `wanted` axes as divide it."""
    return PartitionSpec(*(dividing(mesh, size, axes) for size, axes in zip(shape, wanted, strict=False)))


def shard_activations(x: Array, features: Axes = ()) -> Array:
    """Constrains `[batch, length, features]` to be split by sequence and by position."""
    return _constrained(x, (BATCH, (CONTEXT,), features))


def gathered(table: Array) -> Array:
    """A table with whole rows, ready for lookups. XLA would otherwise look up all devices' tokens on every device."""
    return _constrained(table, ((TENSOR,), ()))


def shard_weights[T](weights: T) -> T:
    """Constrains a tree of weights to be split as `weight_shardings` stores them."""
    return jax.tree.map_with_path(lambda path, x: _constrained(x, _weight_axes(path, x)), weights)


def _constrained(x: Array, wanted: Sequence[Axes]) -> Array:
    """Only the mesh's automatic axes count. Inside `shard_map`, the manual ones have already split `x`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or ways(mesh, mesh.auto_axes) == 1:
        return x
    automatic = [tuple(axis for axis in axes if axis in mesh.auto_axes) for axes in wanted]
    return jax.lax.with_sharding_constraint(x, spec_for(mesh, x.shape, automatic))


def weight_shardings(mesh: Mesh | AbstractMesh, tree: Any) -> Any:
    """The sharding of each array in a tree of weights, or in anything that holds such trees, as Adam's state does."""

    def sharding(path: Any, x: Any) -> NamedSharding:
        return NamedSharding(mesh, spec_for(mesh, x.shape, _weight_axes(path, x)))

    return jax.tree.map_with_path(sharding, tree)


def _weight_axes(path: Any, x: Any) -> Sequence[Axes]:
    """A vector is never split. A matrix that is not one of ours is split along its first dimension."""
    if x.ndim < 2:
        return ()
    names = [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]
    if names[-1:] == ["kernel"]:  # a projection is known by the name of the layer that holds the kernel
        names.pop()
    return _MATRICES.get(names[-1] if names else "", (_STORAGE_AXES,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_batch(mesh: Mesh, rows: int) -> NamedSharding:
    """Token ids are small, so each device has whole rows of them."""
    return NamedSharding(mesh, spec_for(mesh, (rows,), (BATCH,)))


def shapes_on(tree: Any, shardings: Any) -> Any:
    """The shapes of a tree's arrays, with those shardings. One sharding may stand for a whole subtree."""

    def with_sharding(sharding: NamedSharding, subtree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), subtree)

    return jax.tree.map(with_sharding, shardings, tree)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def place_weights(mesh: Mesh, weights: Any) -> Any:
    """Puts the weights on the mesh. From this host's memory, each device is sent only its own piece."""

    def place(x: Any, sharding: NamedSharding) -> Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(place, weights, weight_shardings(mesh, weights))


def place_batch[T](mesh: Mesh, rows: int, read: Callable[[np.ndarray], T]) -> T:
    """Puts a batch of that many rows on the mesh. `read` is asked only for the rows of this host's devices."""
    sharding = by_batch(mesh, rows)
    device_indices = sharding.addressable_devices_indices_map((rows,)).values()
    own_rows = np.unique([np.arange(rows)[index] for index in device_indices])

    def place(x: np.ndarray) -> Array:
        return jax.make_array_from_process_local_data(sharding, x, (rows, *x.shape[1:]))

    return jax.tree.map(place, read(own_rows))
