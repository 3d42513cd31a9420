"""What the two passes share: sizes, register layouts and shared memory."""

from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from attnlab.kernels.blocks import BlockRanges

ROWS = 64  # what one warpgroup multiplies at a time
WORKERS = 2  # warpgroups that compute; one more loads
TILE = WORKERS * ROWS
DIM_MULTIPLE = 64

MATRIX, PER_ROW, PER_COLUMN = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)
COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0)

type Ref = Any  # a reference to global, shared or accumulator memory, or a barrier


def tiled_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory laid out for the tensor cores."""
    width = 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def along(axis: int, vector: Array, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(vector, shape, [axis])


def load_vector(ref: Ref, layout: Any) -> Array:
    """Straight from global memory."""
    return plgpu.load(ref, layout=layout, optimized=False)


def visit_table(visits: BlockRanges, blocks: int) -> Int[Array, "batch groups tiles 4"]:
    """The pipelines need a step, so a tile that has nothing to visit takes one block, all masked."""
    first = jnp.minimum(visits.first, blocks - 1)
    return jnp.stack([first, jnp.maximum(visits.last, first + 1), visits.whole_first, visits.whole_last], -1)


def needs_mask(visits: BlockRanges, block: Int[Array, ""]) -> Bool[Array, ""]:
    return (block < visits.whole_first) | (block >= visits.whole_last)
