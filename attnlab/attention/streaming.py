"""Positions that count within the cache, as in StreamingLLM (Xiao et al. 2023).

A cache of sinks and a window numbers its tokens 0, 1, 2, and so on. Distances inside the window are then the true ones,
so only the part that holds the sinks differs: it sees the query at the last place of the cache, however long the text.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Part, Viewpoint
from attnlab.kernels.scoring import PairBias, Scoring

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
        # Rotating by 0 applies only the gain, such as YaRN's, which q already has.
        gain = rotate(jnp.ones((1, 1, *q.shape[2:]), jnp.float32), jnp.zeros((1, 1), jnp.int32))
        q = (rotate(q.astype(jnp.float32), -evicted) / gain).astype(q.dtype)
    return dataclasses.replace(part, viewpoint=Viewpoint(q, queries.position - evicted))


def has_bias_by_query(scoring: Scoring) -> bool:
    """Such a bias finds its row by the query's true position, which a viewpoint must therefore not replace."""
    return isinstance(scoring.bias, PairBias) and scoring.bias.values.shape[2] > 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ViewpointScoring(Scoring):
    """Takes true query positions, which index the bias, and looks up the viewpoint's for `score_mod`."""

    positions: Int[Array, "batch queries"]  # the viewpoint's
    first_query: Int[Array, ""]  # its true position

    @classmethod
    def of(cls, scoring: Scoring, viewpoint: Viewpoint, queries: Queries) -> "ViewpointScoring":
        return cls(**vars(scoring), positions=viewpoint.positions, first_query=queries.position[0, 0])

    def modify(self, scaled: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        in_cache = self.positions.at[batch, query - self.first_query].get(mode="clip")
        scaled = Scoring.modify(dataclasses.replace(self, bias=None), scaled, batch, head, in_cache, key)
        return Scoring.modify(dataclasses.replace(self, score_mod=None), scaled, batch, head, query, key)
