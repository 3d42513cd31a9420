"""Where each query's document lies among the keys. A run of equal segment ids is a document, and 0 is padding."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from attnlab.errors import InputError


class Queries(NamedTuple):
    """What a pattern knows of each query, in indices of keys. A padding query's document is empty."""

    position: Int[Array, "batch queries"]
    document_start: Int[Array, "batch queries"]
    document_end: Int[Array, "batch queries"]

    @property
    def is_real(self) -> Bool[Array, "batch queries"]:
        """False for padding."""
        return self.document_end > self.document_start


def checked_ids(name: str, ids: Any, shape: tuple[int, ...]) -> Any:
    """Integers of that shape, as a JAX or NumPy array, or None."""
    if ids is None:
        return None
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if ids.shape != shape or ids.dtype.kind not in "iub":
        raise InputError(f"{name} must be integers of shape {shape}, not {ids.dtype} {ids.shape}.")
    return ids


def exceeds_int32(ids: Any) -> bool:
    """JAX would silently drop the high bits of such a NumPy array."""
    return isinstance(ids, np.ndarray) and bool((ids.astype(np.int32) != ids).any())


def as_int32(*segment_ids: Any) -> tuple[Any, ...]:
    """Ids that do not fit, such as hashes, are renumbered. Equal ids stay equal across the arrays, and 0 stays 0."""
    if not any(map(exceeds_int32, segment_ids)):
        return segment_ids
    if any(isinstance(ids, jax.core.Tracer) for ids in segment_ids):
        raise InputError("Segment ids must fit in 32 bits when the ids that they are matched with are traced.")
    wide = [None if ids is None else np.asarray(ids).astype(np.int64) for ids in segment_ids]
    known = np.unique(np.concatenate([[0], *(ids.ravel() for ids in wide if ids is not None)]))
    zero = known.searchsorted(0)
    return tuple(None if ids is None else (known.searchsorted(ids) - zero).astype(np.int32) for ids in wide)


def document_bounds(segment_ids: Int[Array, "batch keys"]) -> tuple[Int[Array, "batch keys"], Int[Array, "batch keys"]]:
    """For each token, the [start, end) of its run."""
    keys = segment_ids.shape[1]
    index, changes = jnp.arange(keys), segment_ids[:, 1:] != segment_ids[:, :-1]
    start = lax.cummax(jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), index, 0), axis=1)
    end = lax.cummin(jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), index + 1, keys), axis=1, reverse=True)
    return start, end


def positions_in_documents(segment_ids: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    return jnp.arange(segment_ids.shape[1]) - document_bounds(segment_ids)[0]


def search_rows(ascending: Int[Array, "batch length"], wanted: Int[Array, "batch count"]) -> Int[Array, "batch count"]:
    """`searchsorted` in each row. It is unrolled, since on a GPU each turn of a loop launches several kernels."""
    return jax.vmap(functools.partial(jnp.searchsorted, method="scan_unrolled"))(ascending, wanted)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def locate(
    batch: int,
    queries: int,
    keys: int,
    query_offset: Int[Array, ""] | int,
    segment_ids: Int[Array, "batch keys"] | None = None,
    query_segment_ids: Int[Array, "batch queries"] | None = None,
) -> Queries:
    position = jnp.broadcast_to(query_offset + jnp.arange(queries, dtype=jnp.int32), (batch, queries))
    if segment_ids is None:
        return Queries(position, jnp.zeros_like(position), jnp.full_like(position, keys))

    def at(values: Array, index: Array) -> Array:
        return jnp.take_along_axis(values, jnp.clip(index, 0, keys - 1), axis=1)

    inside = position  # the index of a key in the query's document
    if query_segment_ids is None:
        query_segment_ids = jnp.where((position >= 0) & (position < keys), at(segment_ids, position), 0)
    else:
        order = jnp.argsort(segment_ids, axis=1)
        first_match = at(order, search_rows(jnp.sort(segment_ids, axis=1), query_segment_ids))
        inside = jnp.where(at(segment_ids, position) == query_segment_ids, position, first_match)
    found = (query_segment_ids != 0) & (at(segment_ids, inside) == query_segment_ids)
    start, end = (jnp.where(found, at(bound, inside), 0) for bound in document_bounds(segment_ids))
    return Queries(position, start, end)
