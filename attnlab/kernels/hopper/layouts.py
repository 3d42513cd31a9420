"""The sizes, register layouts and shared memory that the two passes have in common."""

from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

WORKERS = 2  # the warpgroups that compute. One more, whose index is WORKERS, loads
WORKER_ROWS = 64  # the rows of one wgmma instruction, and so of each worker
OWN_ROWS = WORKERS * WORKER_ROWS  # what a thread block owns: queries in the forward pass, and keys in the backward pass
DIM_MULTIPLE = 64  # heads are padded to a multiple of this width

# How a matrix lies in a warpgroup's registers, and a vector with a value for each of its rows or columns.
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0)

type Ref = Any  # a reference to global, shared or accumulator memory, or a barrier


def tiled_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory laid out for the tensor cores, in swizzled rows of 128 bytes."""
    width = 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def along(axis: int, vector: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts a vector to a matrix, in which it runs along that axis."""
    return lax.broadcast_in_dim(vector, shape, [axis])


def load_vector(ref: Ref, layout: Any) -> Array:
    """Loads a vector from global memory straight into registers."""
    return plgpu.load(ref, layout=layout, optimized=False)
