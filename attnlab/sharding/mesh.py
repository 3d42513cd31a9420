"""The mesh and its axes."""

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

DATA, FSDP, CONTEXT, TENSOR = "data", "fsdp", "context", "tensor"
AXES = (DATA, FSDP, CONTEXT, TENSOR)  # the last talk most, and so get neighbouring devices
BATCH = (DATA, FSDP)  # both split the batch; FSDP splits the weights too
MIN_CONTEXT_TOKENS = 1024  # unasked, one host splits a sequence only into pieces of at least this length

type Sizes = Mapping[str, int]


class MeshConstraints(NamedTuple):
    """What a mesh must divide."""

    batch: int
    length: int
    kv_heads: int


def require_axes(sizes: Sizes) -> None:
    for axis, size in sizes.items():
        if axis not in AXES:
            raise InputError(f"Training.mesh (MESH) has the axis {axis!r}. {suggest(axis, AXES)}")
        if size < 1:
            raise InputError(f"Training.mesh (MESH) needs sizes of 1 or more, not {size} for {axis!r}.")


def make_mesh(sizes: Sizes, work: MeshConstraints | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """The mesh that `fitted` chooses. If `sizes` left the choice open, the log says what it was."""
    devices = devices or jax.devices()
    shape = fitted(sizes, work, len(devices), use_all=jax.process_count() > 1)
    if DATA not in sizes and work is not None and len(devices) > 1:
        logger.info("MESH=%s, on %d of %d devices.", as_setting(shape), math.prod(shape.values()), len(devices))
    return Mesh(_arranged(devices, list(shape.values())), AXES, (AxisType.Auto,) * len(AXES))


def as_setting(shape: Sizes) -> dict[str, int]:
    """The shortest value of MESH that gives exactly this shape."""
    return {axis: size for axis, size in shape.items() if size > 1 or axis == DATA}


def fitted(sizes: Sizes, work: MeshConstraints | None, devices: int, use_all: bool = False) -> dict[str, int]:
    """The size of every axis. A mesh that does not fit is refused, with the nearest that does.

    If `sizes` has no data axis, the mesh uses as many devices as it can, with as many as it can on `data`.
    """
    require_axes(sizes)
    shape = dict.fromkeys(AXES, 1) | {DATA: max(devices // math.prod(sizes.values()), 1), **sizes}
    candidates = [shape] if DATA in sizes or work is None else _completions(sizes, work, devices, use_all)
    if fitting := [each for each in candidates if not any(_misfits(each, work, devices, use_all))]:
        return max(fitting, key=lambda each: (math.prod(each.values()), each[DATA]))
    reason = next(_misfits(shape, work, devices, use_all))

    def distance(other: Sizes) -> tuple[float, ...]:
        wanted = min(math.prod(shape.values()), devices)
        new_axes = sum(other[axis] > 1 and axis not in sizes for axis in AXES[1:])
        changes = [abs(math.log(other[axis] / shape[axis])) for axis in AXES]
        return new_axes, abs(math.log(math.prod(other.values()) / wanted)), sum(changes)

    fitting = [each for each in _shapes(devices) if not any(_misfits(each, work, devices, use_all))]
    nearest = min(fitting, key=distance, default=None)
    advice = f"The nearest that fits is MESH={as_setting(nearest)}." if nearest else "None fits: raise BATCH_SIZE."
    raise InputError(f"MESH={dict(sizes)} does not fit: {reason}. {advice}")


def _completions(sizes: Sizes, work: MeshConstraints, devices: int, use_all: bool) -> list[dict[str, int]]:
    """Each way to give the spare devices to `data`, and to `context` if `sizes` does not name it."""
    spare = max(devices // math.prod(sizes.values()), 1)
    most_context = spare if use_all else max(work.length // MIN_CONTEXT_TOKENS, 1)
    shapes = _shapes(spare, (DATA,) if CONTEXT in sizes else (DATA, CONTEXT))
    return [dict.fromkeys(AXES, 1) | {**each, **sizes} for each in shapes if each.get(CONTEXT, 1) <= most_context]


def _arranged(devices: Sequence[jax.Device], shape: list[int]) -> np.ndarray:
    """The first of `devices` in that shape, with the last axes on the fastest links."""
    count = math.prod(shape)
    # JAX numbers a host's GPUs together. It knows the links of a TPU slice, but cannot lay out just any part of one.
    if devices[0].platform != "tpu" or count < len(devices):
        return np.array(devices[:count]).reshape(shape)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []  # the first axes cross the slower network between slices
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // ways for size, ways in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def _misfits(shape: Sizes, work: MeshConstraints | None, devices: int, use_all: bool) -> Iterator[str]:
    if (count := math.prod(shape.values())) > devices or (use_all and count < devices):
        yield f"it has {count} devices, and there are {devices}"
    if work is None:
        return
    if work.batch % (ways := shape[DATA] * shape[FSDP]):
        yield f"a pass's {work.batch} sequences (BATCH_SIZE over Training.accumulation) do not split {ways} ways"
    if work.length % shape[CONTEXT]:
        yield f"a sequence of {work.length} tokens (SEQ_LEN) does not split {shape[CONTEXT]} ways"
    if work.kv_heads % shape[TENSOR]:
        yield f"{work.kv_heads} key/value heads do not split {shape[TENSOR]} ways"


def _shapes(devices: int, axes: Sequence[str] = AXES) -> Iterator[dict[str, int]]:
    """All with at most that many devices."""
    if not axes:
        yield {}
    for size in range(1, devices + 1) if axes else ():
        yield from ({axes[0]: size, **rest} for rest in _shapes(devices // size, axes[1:]))
