"""A part of a pattern: one span of keys for each query."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.documents import Queries
from attnlab.kernels.scoring import static


class Memory(NamedTuple):
    """Keys and values that a part brings itself, such as summaries."""

    k: Float[Array, "batch rows kv_heads dim"]
    v: Float[Array, "batch rows kv_heads value_dim"]
    positions: Int[Array, "batch rows"]  # the key positions that a score_mod receives


class Viewpoint(NamedTuple):
    """The queries as one part sees them. StreamingLLM's sinks see each query at its position within the cache."""

    q: Float[Array, "batch queries heads dim"]
    positions: Int[Array, "batch queries"]  # the query positions that a score_mod receives


class StandardMask(NamedTuple):
    """A mask that vendors' kernels know by name: full, causal, or a causal window."""

    causal: bool
    window: int | None = None


@functools.partial(jax.tree_util.register_dataclass, drop_fields=["_standard"])
@dataclasses.dataclass(frozen=True)
class Part:
    """Query `i` sees the keys `start[i] <= j < end[i]` that lie a multiple of `step` away from it.

    The span is clipped to the query's document. `reach`, `within`, `opening` and `same_start` are optional promises,
    which make attention cheaper and never change its result. A false promise is an error.

    Attributes:
        reach: no query sees more keys than this. It chooses block sizes, and decoding fetches only this many.
        memory: keys and values that the span indexes in place of the sequence's. The span is then not clipped to a
            document, so the pattern itself must keep documents apart.
        within: (before, after). No key lies further before or after its query. Context parallelism then fetches only a
            halo, and a cache keeps only a window.
        opening: all keys are among the first `reach` of the document. Set this for sink tokens. Context parallelism
            then fetches only those keys, and a cache keeps only those.
        same_start: among this many consecutive queries, all spans that are not empty have the same start. Set this for
            sink tokens, to spread their backward pass over the device.
        max_position: where positions count within the cache, this part sees no query further than this from the start
            of its document. Set this for sink tokens.
        top_k: the query attends only to this many of the keys, those that score highest. `TopK` sets it.
        ring: the mesh axis over which `memory` is sharded. Context parallelism sets it.
        viewpoint: the queries that this part is scored with. `sink_positions="cache"` sets it.
        dropout_salt: tells the drops on a pattern's own `memory` from those on other keys. Dropout sets it.
    """

    start: Int[Array, "#batch #queries"] | int
    end: Int[Array, "#batch #queries"] | int
    step: int = static(default=1)
    reach: int | None = static(default=None)
    memory: Memory | None = None
    within: tuple[int, int] | None = static(default=None)
    opening: bool = static(default=False)
    same_start: int | None = static(default=None)
    max_position: int | None = static(default=None)
    top_k: int | None = static(default=None)
    ring: Any = static(default=None)
    viewpoint: Viewpoint | None = None
    dropout_salt: int = static(default=0)
    # The constructor does not take this field, so a copy that `dataclasses.replace` has changed does not inherit it.
    _standard: tuple[StandardMask, Queries] | None = dataclasses.field(
        default=None, init=False, repr=False, compare=False
    )

    def marked_as(self, mask: StandardMask, queries: Queries) -> "Part":
        """A copy which promises that, for these very queries, its spans are exactly that mask within each document."""
        part = dataclasses.replace(self)
        object.__setattr__(part, "_standard", (mask, queries))
        return part

    def standard_mask(self, queries: Queries) -> StandardMask | None:
        """The mask from `marked_as`, unless the part has changed since, or was made for other queries."""
        if self._standard is None:
            return None
        mask, made_for = self._standard
        return mask if made_for is queries else None

    def clipped(self, queries: Queries, keys: int) -> "Part":
        """The part with int32 spans of the shape [batch, queries], which lie inside the document or the memory."""
        lowest, highest = queries.document_start, queries.document_end
        if self.memory is not None:
            lowest = jnp.zeros_like(lowest)
            highest = jnp.where(queries.is_real, self.memory.k.shape[1], 0)
        start = jnp.clip(self.start, lowest, highest).astype(jnp.int32)
        end = jnp.clip(self.end, start, highest).astype(jnp.int32)
        if self.step < max(keys, 2):
            return dataclasses.replace(self, start=start, end=end)
        # A step this long leaves at most one key, so the part needs no step, and no folding.
        only_key = queries.position % self.step
        return Part(
            start=jnp.clip(only_key, start, end),
            end=jnp.clip(only_key + 1, start, end),
            reach=1,
            memory=self.memory,
            max_position=self.max_position,
            top_k=self.top_k,
        )

    def on_memory(self, memory: Memory, first_key: Array | int) -> "Part":
        """The part on a copy of some of its keys. Row 0 of `memory` is the key that its spans call `first_key`."""
        rows = memory.k.shape[1]
        start = jnp.clip(self.start - first_key, 0, rows)
        end = jnp.clip(self.end - first_key, 0, rows)
        return dataclasses.replace(self, start=start, end=end, memory=memory)

    def rows(self, position: Int[Array, "batch queries"]) -> tuple[Array, Array]:
        """The span, counted only among the keys that lie a multiple of `step` from the query.

        Row r is the key `r * step + position % step`. At a step of 1, this is the span itself.
        """

        def rows_before(bound: Array | int) -> Array:
            return (bound - position % self.step + self.step - 1) // self.step

        return rows_before(self.start), rows_before(self.end)

    def dense_mask(
        self, position: Int[Array, "batch queries"], key: Int[Array, "... keys"]
    ) -> Bool[Array, "batch queries keys"]:
        """Whether each query sees the keys with the indices `key`, which broadcast against the result."""
        in_span = (key >= jnp.expand_dims(self.start, -1)) & (key < jnp.expand_dims(self.end, -1))
        return in_span & ((position[..., None] - key) % self.step == 0)
