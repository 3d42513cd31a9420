"""Reduces spans to the ranges of blocks that a kernel visits, in time and memory linear in the length."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

_FAR = 2**30  # beyond every key, so that it never wins a minimum


class BlockRanges(NamedTuple):
    """For each block on one side of the score matrix, the blocks on the other side that it must visit.

    It visits the blocks [first, last). Those in [whole_first, whole_last) are wholly visible, and need no mask.
    """

    first: Int[Array, "*groups blocks"]
    last: Int[Array, "*groups blocks"]
    whole_first: Int[Array, "*groups blocks"]
    whole_last: Int[Array, "*groups blocks"]


def key_blocks(
    start: Int[Array, "*groups queries"], end: Int[Array, "*groups queries"], block_q: int, block_kv: int
) -> BlockRanges:
    """The key blocks that each block of queries visits. One that sees nothing has first == last == 0."""
    start, end = (x.reshape(*x.shape[:-1], -1, block_q) for x in (start, end))
    has_keys = end > start
    last = _ceil_div(jnp.where(has_keys, end, 0).max(-1), block_kv)
    return BlockRanges(
        first=jnp.minimum(jnp.where(has_keys, start, _FAR).min(-1) // block_kv, last),
        last=last,
        whole_first=_ceil_div(start.max(-1), block_kv),
        whole_last=end.min(-1) // block_kv,
    )


def query_blocks(
    start: Int[Array, "*groups queries"], end: Int[Array, "*groups queries"], keys: int, block_kv: int, block_q: int
) -> BlockRanges:
    """The query blocks that each block of keys visits: the inverse of `key_blocks`.

    Where spans only move forwards, each of the four bounds is a count. For example, the first query block that sees
    key block n is the number of query blocks whose keys all end at or before n. Running extremes make other spans
    monotonic, which errs on the safe side, with more visits and more masks.
    """
    by_query = key_blocks(start, end, block_q, block_kv)
    index = jnp.arange(by_query.first.shape[-1])
    # Trailing query blocks with no whole key block, such as padding, must not hide the whole blocks before them.
    has_whole_blocks = by_query.whole_last > by_query.whole_first
    counts = index <= jnp.where(has_whole_blocks, index, -1).max(axis=-1, keepdims=True)
    from_the_left = [by_query.last, jnp.where(counts, by_query.whole_first, _FAR)]
    from_the_right = [jnp.where(by_query.last > 0, by_query.first, _FAR), jnp.where(counts, by_query.whole_last, _FAR)]
    # The first two need a running maximum from the left, and the others a running minimum from the right. That is a
    # maximum of the reversed negatives, so one launch serves all four. The count that follows ignores their order.
    stacked = jnp.stack([*from_the_left, *(-x[..., ::-1] for x in from_the_right)])
    running = lax.cummax(stacked, axis=stacked.ndim - 1)
    first, whole_last, last, whole_first = _count_up_to(jnp.abs(running), keys // block_kv)
    return BlockRanges(jnp.minimum(first, last), last, whole_first, whole_last)


def _ceil_div(x: Int[Array, "..."], divisor: int) -> Int[Array, "..."]:
    return -(-x // divisor)


def _count_up_to(values: Int[Array, "*groups values"], size: int) -> Int[Array, "*groups size"]:
    """For each n below `size`, how many values are at most n. A binary search would be many launches on a GPU."""
    rows = values.reshape(-1, values.shape[-1])
    histogram = jnp.zeros((len(rows), size), jnp.int32)
    histogram = histogram.at[jnp.arange(len(rows))[:, None], rows].add(1, mode="drop")
    return jnp.cumsum(histogram, axis=1).reshape(*values.shape[:-1], size)
