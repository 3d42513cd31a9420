"""A part of a pattern: one range of keys for each query."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.documents import Queries
from attnlab.kernels.scoring import static


class Memory(NamedTuple):
    """Keys and values that a part brings itself, such as summaries."""

    k: Float[Array, "batch rows kv_heads dim"]
    v: Float[Array, "batch rows kv_heads dim"]
    positions: Int[Array, "batch rows"]  # what score_mod is told


class Viewpoint(NamedTuple):
    """Queries that a part is scored with in place of the call's, such as those that StreamingLLM's sinks see."""

    q: Float[Array, "batch queries heads dim"]
    positions: Int[Array, "batch queries"]  # what score_mod is told


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """Query `i` sees the keys `start[i] <= j < end[i]` that lie a multiple of `step` away from it.

    The range is clipped to the query's document. With `memory`, it indexes that instead, and the pattern itself must
    keep documents apart. `reach` is an optional bound on the keys seen: it chooses block sizes, and is all that
    decoding fetches.
    """

    start: Int[Array, "#batch #queries"] | int
    end: Int[Array, "#batch #queries"] | int
    step: int = static(default=1)
    reach: int | None = static(default=None)
    memory: Memory | None = None
    # These two are promises that spare context parallelism a ring.
    within: tuple[int, int] | None = static(default=None)  # no key lies further before, or after, its query
    opening: bool = static(default=False)  # all keys are among the first `reach` of the document
    # A promise that spreads the backward pass of sink tokens: among this many consecutive queries, all spans that are
    # not empty have the same start.
    same_start: int | None = static(default=None)
    # Set this for sink tokens. Where positions count within the cache, this part sees no query further than this from
    # the start of its document.
    max_position: int | None = static(default=None)
    # attnlab sets the rest.
    top_k: int | None = static(default=None)  # only this many of the keys are attended to: those that score highest
    ring: Any = static(default=None)  # with context parallelism, the mesh axis over which `memory` is spread
    viewpoint: Viewpoint | None = None

    def clipped(self, queries: Queries, keys: int) -> "Part":
        low, high = queries.document_start, queries.document_end
        if self.memory is not None:
            low, high = jnp.zeros_like(low), jnp.where(high > low, self.memory.k.shape[1], 0)
        start = jnp.clip(self.start, low, high).astype(jnp.int32)
        end = jnp.clip(self.end, start, high).astype(jnp.int32)
        if self.step < max(keys, 2):
            return dataclasses.replace(self, start=start, end=end)
        only = queries.position % self.step  # a step this long leaves one key at most
        start, end = jnp.clip(only, start, end), jnp.clip(only + 1, start, end)
        return Part(start, end, reach=1, memory=self.memory, max_position=self.max_position, top_k=self.top_k)

    def rows(self, position: Int[Array, "batch queries"]) -> tuple[Array, Array]:
        """The span among the keys that share the query's remainder, which is the span itself at step 1."""
        first, stop = ((bound - position % self.step + self.step - 1) // self.step for bound in (self.start, self.end))
        return first, stop
