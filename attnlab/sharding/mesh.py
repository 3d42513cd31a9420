"""The mesh and its axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from attnlab.errors import InputError, suggest

DATA, FSDP, CONTEXT, TENSOR = "data", "fsdp", "context", "tensor"
AXES = (DATA, FSDP, CONTEXT, TENSOR)  # the last talk most, and so get neighbouring devices
BATCH = (DATA, FSDP)  # both split the batch; FSDP splits the weights too

type Sizes = Mapping[str, int]


class Work(NamedTuple):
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


def make_mesh(sizes: Sizes, work: Work | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Where `sizes` has no data axis, that takes all the devices that the others leave."""
    devices = devices or jax.devices()
    shape = fitted(sizes, work, len(devices), use_all=jax.process_count() > 1)
    chosen = devices[: math.prod(shape.values())]
    if chosen[0].platform != "tpu":  # JAX numbers a host's GPUs together, and knows more only of a TPU's links
        return Mesh(np.reshape(np.array(chosen), [*shape.values()]), AXES, (AxisType.Auto,) * len(AXES))
    return jax.make_mesh(tuple(shape.values()), AXES, (AxisType.Auto,) * len(AXES), devices=chosen)


def fitted(sizes: Sizes, work: Work | None, devices: int, use_all: bool = False) -> dict[str, int]:
    """The size of every axis. A mesh that does not fit is refused, with the nearest that does."""
    require_axes(sizes)
    shape = dict.fromkeys(AXES, 1) | {DATA: max(devices // math.prod(sizes.values()), 1), **sizes}
    if (reason := next(_misfits(shape, work, devices, use_all), None)) is None:
        return shape

    def distance(other: Sizes) -> tuple[float, ...]:
        wanted = min(math.prod(shape.values()), devices)
        new_axes = sum(other[axis] > 1 and axis not in sizes for axis in AXES[1:])
        changes = [abs(math.log(other[axis] / shape[axis])) for axis in AXES]
        return new_axes, abs(math.log(math.prod(other.values()) / wanted)), sum(changes)

    fitting = [each for each in _shapes(devices) if not any(_misfits(each, work, devices, use_all))]
    nearest = min(fitting, key=distance, default=None)
    shown = nearest and {axis: size for axis, size in nearest.items() if size > 1 or axis == DATA}
    advice = f"The nearest that fits is MESH={shown}." if shown else "None fits: raise BATCH_SIZE."
    raise InputError(f"MESH={dict(sizes)} does not fit: {reason}. {advice}")


def _misfits(shape: Sizes, work: Work | None, devices: int, use_all: bool) -> Iterator[str]:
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
