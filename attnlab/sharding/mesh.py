"""The device mesh: its four axes, how their sizes are chosen, and which device goes where."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from attnlab.errors import InputError, suggest

logger = logging.getLogger(__name__)

DATA = "data"  # Data parallelism shards the batch.
FSDP = "fsdp"  # Fully sharded data parallelism shards the batch and the weights.
CONTEXT = "context"  # Context parallelism shards each sequence.
TENSOR = "tensor"  # Tensor parallelism shards the heads and the MLP's hidden layer.
AXES = (DATA, FSDP, CONTEXT, TENSOR)  # The later axes communicate most, and so get neighbouring devices.
BATCH = (DATA, FSDP)  # The axes that shard the batch.

# On one host, context parallelism is chosen automatically only if it leaves each device this many tokens of a sequence.
MIN_CONTEXT_TOKENS = 1024

type Sizes = Mapping[str, int]  # The number of devices along each axis.


class MeshConstraints(NamedTuple):
    """The sizes that the axes of a mesh must divide."""

    batch: int  # The number of sequences in a microbatch.
    length: int
    kv_heads: int


def require_axes(sizes: Sizes) -> None:
    """Raises unless `sizes` names only axes of the mesh, each with at least one device."""
    for axis, size in sizes.items():
        if axis not in AXES:
            raise InputError(f"Training.mesh (MESH) has the axis {axis!r}. {suggest(axis, AXES)}")
        if size < 1:
            raise InputError(f"Training.mesh (MESH) needs sizes of 1 or more, not {size} for {axis!r}.")


def make_mesh(
    sizes: Sizes, constraints: MeshConstraints | None = None, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """The mesh whose shape `fitted` chooses. If `sizes` left the choice open, the shape is logged."""
    devices = devices or jax.devices()
    shape = fitted(sizes, constraints, len(devices), use_all=jax.process_count() > 1)
    if DATA not in sizes and constraints is not None and len(devices) > 1:
        logger.info("MESH=%s, on %d of %d devices.", as_setting(shape), _device_count(shape), len(devices))
    return Mesh(_arranged(devices, list(shape.values())), AXES, (AxisType.Auto,) * len(AXES))


def as_setting(shape: Sizes) -> dict[str, int]:
    """The shortest value of MESH that gives exactly this shape."""
    return {axis: size for axis, size in shape.items() if size > 1 or axis == DATA}


def fitted(sizes: Sizes, constraints: MeshConstraints | None, devices: int, use_all: bool = False) -> dict[str, int]:
    """The size of every axis, given the `sizes` that the user set and the number of devices.

    If `sizes` has no data axis, the mesh uses as many devices as it can, and among such meshes has the largest data
    axis. With `use_all`, as on several hosts, no device may stay idle. A mesh that does not fit is refused, and the
    error names the nearest one that does.
    """

    def fits(shape: Sizes) -> bool:
        return not any(_misfits(shape, constraints, devices, use_all))

    require_axes(sizes)
    spare_devices = max(devices // _device_count(sizes), 1)
    requested = dict.fromkeys(AXES, 1) | {DATA: spare_devices, **sizes}
    if DATA in sizes or constraints is None:
        candidates = [requested]
    else:
        candidates = _completions(sizes, constraints, spare_devices, use_all)
    if fitting := list(filter(fits, candidates)):
        return max(fitting, key=lambda shape: (_device_count(shape), shape[DATA]))

    def distance_from_request(shape: Sizes) -> tuple[float, ...]:
        """What counts most is adding no axis, then keeping the number of devices, then keeping each axis's size."""
        added_axes = sum(shape[axis] > 1 and axis not in sizes for axis in AXES if axis != DATA)
        device_change = abs(math.log(_device_count(shape) / min(_device_count(requested), devices)))
        axis_changes = sum(abs(math.log(shape[axis] / requested[axis])) for axis in AXES)
        return added_axes, device_change, axis_changes

    reason = next(_misfits(requested, constraints, devices, use_all))
    nearest = min(filter(fits, _shapes(devices)), key=distance_from_request, default=None)
    advice = f"The nearest that fits is MESH={as_setting(nearest)}." if nearest else "None fits: raise BATCH_SIZE."
    raise InputError(f"MESH={dict(sizes)} does not fit: {reason}. {advice}")


def _device_count(shape: Sizes) -> int:
    return math.prod(shape.values())


def _completions(sizes: Sizes, constraints: MeshConstraints, spare_devices: int, use_all: bool) -> list[dict[str, int]]:
    """Each way to give the spare devices to the data axis, and to the context axis if `sizes` does not name it."""
    free_axes = (DATA,) if CONTEXT in sizes else (DATA, CONTEXT)
    max_context = spare_devices if use_all else max(constraints.length // MIN_CONTEXT_TOKENS, 1)
    return [
        dict.fromkeys(AXES, 1) | {**free_sizes, **sizes}
        for free_sizes in _shapes(spare_devices, free_axes)
        if free_sizes.get(CONTEXT, 1) <= max_context
    ]


def _arranged(devices: Sequence[jax.Device], shape: list[int]) -> np.ndarray:
    """An array of that shape with as many of `devices` as it holds, whose last axes lie along the fastest links."""
    count = math.prod(shape)
    # JAX numbers a host's GPUs consecutively, so their plain order is right. It knows the links of a whole TPU slice,
    # but cannot lay out an arbitrary part of one.
    if devices[0].platform != "tpu" or count < len(devices):
        return np.array(devices[:count]).reshape(shape)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)

    # The first axes communicate least, so they are the ones to cross the slower network between slices.
    across_slices: list[int] = []
    for size in shape:
        slices_left = slices // math.prod(across_slices)
        across_slices.append(math.gcd(size, slices_left))
    within_slice = [size // across for size, across in zip(shape, across_slices, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within_slice, across_slices, devices, allow_split_physical_axes=True)


def _misfits(shape: Sizes, constraints: MeshConstraints | None, devices: int, use_all: bool) -> Iterator[str]:
    """Each reason why a mesh of this shape cannot be used."""
    count = _device_count(shape)
    if count > devices or (use_all and count < devices):
        yield f"it has {count} devices, and there are {devices}"
    if constraints is None:
        return
    batch_shards = shape[DATA] * shape[FSDP]
    if constraints.batch % batch_shards:
        yield (
            f"a microbatch's {constraints.batch} sequences (BATCH_SIZE over Training.accumulation) "
            f"do not split {batch_shards} ways"
        )
    if constraints.length % shape[CONTEXT]:
        yield f"a sequence of {constraints.length} tokens (SEQ_LEN) does not split {shape[CONTEXT]} ways"
    if constraints.kv_heads % shape[TENSOR]:
        yield f"{constraints.kv_heads} key/value heads do not split {shape[TENSOR]} ways"


def _shapes(devices: int, axes: Sequence[str] = AXES) -> Iterator[dict[str, int]]:
    """Every choice of sizes for `axes` that uses at most that many devices."""
    if not axes:
        yield {}
        return
    first_axis, *other_axes = axes
    for size in range(1, devices + 1):
        for other_sizes in _shapes(devices // size, other_axes):
            yield {first_axis: size, **other_sizes}
