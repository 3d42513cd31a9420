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
    """What a pattern knows of each query: its position, and the [start, end) of its document.

    All three are indices of keys. The document of a padding query is empty.
    """

    position: Int[Array, "batch queries"]
    document_start: Int[Array, "batch queries"]
    document_end: Int[Array, "batch queries"]

    @property
    def is_real(self) -> Bool[Array, "batch queries"]:
        """Whether each query is a token, and not padding."""
        return self.document_end > self.document_start


def checked_ids(name: str, ids: Any, shape: tuple[int, ...]) -> Any:
    """The argument `name` as a JAX or NumPy array, which must hold integers and have that shape. None stays None."""
    if ids is None:
        return None
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if ids.shape != shape or ids.dtype.kind not in "iub":
        raise InputError(f"{name} must be integers of shape {shape}, not {ids.dtype} {ids.shape}.")
    return ids


def exceeds_int32(ids: Any) -> bool:
    """Whether `ids` is a NumPy array whose high bits JAX would silently drop."""
    return isinstance(ids, np.ndarray) and bool((ids.astype(np.int32) != ids).any())


def as_int32(*segment_ids: Any) -> tuple[Any, ...]:
    """The arrays of ids, renumbered if any id needs more than 32 bits, as a hash does.

    Equal ids stay equal across the arrays, and 0 stays 0.
    """
    if not any(map(exceeds_int32, segment_ids)):
        return segment_ids
    if any(isinstance(ids, jax.core.Tracer) for ids in segment_ids):
        raise InputError("Segment ids must fit in 32 bits when the ids that they are matched with are traced.")
    wide = [None if ids is None else np.asarray(ids).astype(np.int64) for ids in segment_ids]
    given = [ids.ravel() for ids in wide if ids is not None]
    distinct = np.unique(np.concatenate([[0], *given]))

    def renumbered(ids: np.ndarray) -> np.ndarray:
        """Each id's rank among the distinct ones, counted from that of 0."""
        return (distinct.searchsorted(ids) - distinct.searchsorted(0)).astype(np.int32)

    return tuple(None if ids is None else renumbered(ids) for ids in wide)


def document_bounds(segment_ids: Int[Array, "batch keys"]) -> tuple[Int[Array, "batch keys"], Int[Array, "batch keys"]]:
    """For each token, the [start, end) of its run of equal ids."""
    keys = segment_ids.shape[1]
    index = jnp.arange(keys)
    changes = segment_ids[:, 1:] != segment_ids[:, :-1]
    follows_a_change = jnp.pad(changes, ((0, 0), (1, 0)))
    precedes_a_change = jnp.pad(changes, ((0, 0), (0, 1)))
    start = lax.cummax(jnp.where(follows_a_change, index, 0), axis=1)
    end = lax.cummin(jnp.where(precedes_a_change, index + 1, keys), axis=1, reverse=True)
    return start, end


def positions_in_documents(segment_ids: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's position, counted from the start of its document."""
    start, _ = document_bounds(segment_ids)
    return jnp.arange(segment_ids.shape[1]) - start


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
    """Finds each query's position and document.

    Without `query_segment_ids`, a query is in the document of the key at its position. With them, it is in the run of
    keys that has its id. Where several runs have that id, it takes the one at its position, or else the first.
    """
    position = jnp.broadcast_to(query_offset + jnp.arange(queries, dtype=jnp.int32), (batch, queries))
    if segment_ids is None:
        return Queries(position, jnp.zeros_like(position), jnp.full_like(position, keys))

    def at(values: Array, index: Array) -> Array:
        return jnp.take_along_axis(values, jnp.clip(index, 0, keys - 1), axis=1)

    key_in_document = position
    if query_segment_ids is None:
        is_at_a_key = (position >= 0) & (position < keys)
        query_segment_ids = jnp.where(is_at_a_key, at(segment_ids, position), 0)
    else:
        order = jnp.argsort(segment_ids, axis=1)
        first_match = at(order, search_rows(jnp.sort(segment_ids, axis=1), query_segment_ids))
        key_in_document = jnp.where(at(segment_ids, position) == query_segment_ids, position, first_match)
    found = (query_segment_ids != 0) & (at(segment_ids, key_in_document) == query_segment_ids)
    start, end = (jnp.where(found, at(bound, key_in_document), 0) for bound in document_bounds(segment_ids))
    return Queries(position, start, end)
