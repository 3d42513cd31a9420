"""Spans reduced to the blocks that a kernel visits, in time and memory linear in the length."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

_FAR = 2**30


class BlockRanges(NamedTuple):
    """Per tile: it visits blocks [first, last), and those in [whole_first, whole_last) need no mask."""

    first: Int[Array, "*groups tiles"]
    last: Int[Array, "*groups tiles"]
    whole_first: Int[Array, "*groups tiles"]
    whole_last: Int[Array, "*groups tiles"]


def key_blocks(
    start: Int[Array, "*groups queries"], end: Int[Array, "*groups queries"], tile: int, block: int
) -> BlockRanges:
    """The key blocks of each tile of queries. A tile that sees nothing has first == last == 0."""
    start, end = (x.reshape(*x.shape[:-1], -1, tile) for x in (start, end))
    live = end > start
    last = -(-jnp.where(live, end, 0).max(-1) // block)
    first = jnp.minimum(jnp.where(live, start, _FAR).min(-1) // block, last)
    return BlockRanges(first, last, -(-start.max(-1) // block), end.min(-1) // block)


def query_blocks(
    start: Int[Array, "*groups queries"], end: Int[Array, "*groups queries"], keys: int, tile: int, block: int
) -> BlockRanges:
    """The query blocks of each tile of keys.

    Exact for spans that only move forwards. For any others it errs on the safe side: more visits, more masks.
    """
    seen = key_blocks(start, end, block, tile)
    number = jnp.arange(seen.first.shape[-1])
    # A block with an empty row, as padding has, must not hide the whole blocks before it from this search.
    usable = number <= jnp.where(seen.whole_last > seen.whole_first, number, -1).max(axis=-1, keepdims=True)
    from_the_left = [seen.last, jnp.where(usable, seen.whole_first, _FAR)]
    from_the_right = [jnp.where(seen.last > 0, seen.first, _FAR), jnp.where(usable, seen.whole_last, _FAR)]
    # The first two need a running maximum from the left, and the others a running minimum from the right. That is a
    # maximum of the reversed negatives, so one launch serves all four. The count that follows ignores their order.
    running = lax.cummax(jnp.stack([*from_the_left, *(-x[..., ::-1] for x in from_the_right)]), axis=seen.first.ndim)
    first, whole_last, last, whole_first = _count_up_to(jnp.abs(running), keys // tile)
    return BlockRanges(jnp.minimum(first, last), last, whole_first, whole_last)


def _count_up_to(values: Int[Array, "*groups values"], size: int) -> Int[Array, "*groups size"]:
    """For each n below `size`, how many values are at most n. A binary search would be many launches on a GPU."""
    rows = values.reshape(-1, values.shape[-1])
    histogram = jnp.zeros((len(rows), size), jnp.int32).at[jnp.arange(len(rows))[:, None], rows].add(1, mode="drop")
    return jnp.cumsum(histogram, axis=1).reshape(*values.shape[:-1], size)
