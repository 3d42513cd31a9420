"""Spans reduced to the blocks that a kernel visits, in time and memory linear in the length."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

_FAR = 2**30


class Visits(NamedTuple):
    """Per tile: it visits blocks [first, last), and those in [whole_first, whole_last) need no mask."""

    first: Int[Array, "*groups tiles"]
    last: Int[Array, "*groups tiles"]
    whole_first: Int[Array, "*groups tiles"]
    whole_last: Int[Array, "*groups tiles"]


def key_blocks(
    start: Int[Array, "*groups queries"], end: Int[Array, "*groups queries"], tile: int, block: int
) -> Visits:
    """The key blocks of each tile of queries. A tile that sees nothing has first == last == 0."""
    start, end = (x.reshape(*x.shape[:-1], -1, tile) for x in (start, end))
    live = end > start
    last = -(-jnp.where(live, end, 0).max(-1) // block)
    first = jnp.minimum(jnp.where(live, start, _FAR).min(-1) // block, last)
    return Visits(first, last, -(-start.max(-1) // block), end.min(-1) // block)


def query_blocks(
    start: Int[Array, "*groups queries"], end: Int[Array, "*groups queries"], keys: int, tile: int, block: int
) -> Visits:
    """The query blocks of each tile of keys.

    Exact for spans that only move forwards. For any others it errs on the safe side: more visits, more masks.
    """
    seen = key_blocks(start, end, block, tile)
    axis = seen.first.ndim - 1
    tiles = jnp.arange(keys // tile)

    def count_up_to(ascending: Array) -> Array:
        search = jnp.vectorize(lambda row: jnp.searchsorted(row, tiles, side="right"), signature="(n)->(m)")
        return search(ascending).astype(jnp.int32)

    first = count_up_to(lax.cummax(seen.last, axis))
    last = count_up_to(lax.cummin(jnp.where(seen.last > 0, seen.first, _FAR), axis, reverse=True))
    # A block with an empty row, as padding has, must not hide the whole blocks before it from this search.
    usable = lax.cummax((seen.whole_last > seen.whole_first).astype(jnp.int32), axis, reverse=True) > 0
    whole_first = count_up_to(lax.cummin(jnp.where(usable, seen.whole_last, _FAR), axis, reverse=True))
    whole_last = count_up_to(lax.cummax(jnp.where(usable, seen.whole_first, _FAR), axis))
    return Visits(jnp.minimum(first, last), last, whole_first, whole_last)
