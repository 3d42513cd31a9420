"""Positions that count within the cache, as in StreamingLLM (Xiao et al. 2023).

A cache of sinks and a window numbers its tokens 0, 1, 2, and so on. Distances inside the window are then the true ones,
so only the part that holds the sinks differs: it sees the query at the last place of the cache, however long the text.

A kernel takes one position for each query. Most calls read only one of the two, and the kernel gets that one. A call
that reads both gives the kernel the true position, and looks the other up.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Part, Viewpoint
from attnlab.kernels.scoring import PairBias, PairMask, RelativeBias, Scoring

SinkPositions = Literal["cache", "text"]

type Rotate = Callable[[Float[Array, "batch length heads dim"], Int[Array, "#batch length"]], Array]
"""(queries or keys, their positions) -> the same, rotated as by RoPE."""


def with_cache_positions(
    part: Part, q: Float[Array, "batch queries heads dim"], queries: Queries, rotate: Rotate | None
) -> Part:
    """Gives a part that has a `max_position` its viewpoint. `q` has already been through `rotate`."""
    if part.max_position is None:
        return part
    evicted = jnp.maximum(queries.position - queries.document_start - part.max_position, 0)
    if rotate is not None:
        # A rotation may also scale, as YaRN's does. A rotation by 0 reveals that gain, which q must not get twice.
        _, _, heads, dim = q.shape
        gain = rotate(jnp.ones((1, 1, heads, dim), jnp.float32), jnp.zeros((1, 1), jnp.int32))
        q = (rotate(q.astype(jnp.float32), -evicted) / gain).astype(q.dtype)
    return dataclasses.replace(part, viewpoint=Viewpoint(q, queries.position - evicted))


def reads_cache_positions(scoring: Scoring) -> bool:
    """Whether the scoring depends on distances, which sinks count within the cache."""
    return scoring.score_mod is not None or isinstance(scoring.bias, RelativeBias)


def reads_true_positions(scoring: Scoring) -> bool:
    """Whether the scoring tells queries apart by their positions, to find a row of a table or to draw their drops."""
    tables = [table for table in (scoring.bias, scoring.mask) if isinstance(table, PairBias | PairMask)]
    return scoring.dropout is not None or any(table.values.shape[2] > 1 for table in tables)


def looking_up_cache_positions(scoring: Scoring, viewpoint: Viewpoint, queries: Queries) -> Scoring:
    """A scoring that takes true positions, and gives the viewpoint's to its score_mod and its `RelativeBias`."""
    lookup = _CachePositions(viewpoint.positions, first_query=queries.position[0, 0])
    if isinstance(scoring.bias, RelativeBias):
        scoring = dataclasses.replace(scoring, bias=_RelativeBiasInCache(scoring.bias.values, lookup))
    return _ScoringInCache(**vars(scoring), lookup=lookup)


class _CachePositions(NamedTuple):
    positions: Int[Array, "batch queries"]
    first_query: Int[Array, ""]  # the true position of the query in column 0

    def of(self, batch: Array, true_position: Array) -> Array:
        return self.positions.at[batch, true_position - self.first_query].get(mode="clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _ScoringInCache(Scoring):
    lookup: _CachePositions

    def apply_score_mod(self, scaled: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        return super().apply_score_mod(scaled, batch, head, self.lookup.of(batch, query), key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _RelativeBiasInCache(RelativeBias):
    lookup: _CachePositions

    def index(self, batch: Array, head: Array, query: Array, key: Array) -> tuple[Array, ...]:
        return super().index(batch, head, self.lookup.of(batch, query), key)
