"""A problem as the kernels receive it, and a thread block's place in it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from attnlab.kernels.blocks import BlockRanges
from attnlab.kernels.hopper.layouts import PER_ROW, Ref, along, load_vector
from attnlab.kernels.interface import KernelInputs


class Place(NamedTuple):
    batch: Array
    head: Array
    group: Array
    tile: Array
    worker: Array
    visits: BlockRanges


class Inputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    start: Ref
    end: Ref
    visits: Ref
    query_positions: Ref | None  # these three serve score_mod alone
    key_positions: Ref | None
    first_head: Ref | None

    @classmethod
    def of(cls, problem: KernelInputs, visits: Int[Array, "batch groups tiles 4"]) -> "Inputs":
        for_score_mod: tuple[Any, Any, Any] = (None, None, None)
        if problem.scoring.score_mod is not None:
            for_score_mod = (problem.query_positions, problem.key_positions, jnp.full(1, problem.scoring.first_head))
        return cls(problem.q, problem.k, problem.v, problem.start, problem.end, visits, *for_score_mod)

    @property
    def share(self) -> int:
        """The query heads that read one key/value head."""
        return self.q.shape[2] // self.k.shape[2]

    def place(self, head: Array, heads: int, tile: Array) -> Place:
        batch, group = lax.axis_index("batch"), lax.div(head, heads // self.start.shape[1])
        visits = BlockRanges(*(self.visits[batch, group, tile, i] for i in range(4)))
        return Place(batch, head, group, tile, lax.axis_index("worker"), visits)

    def score_mod_indices(
        self, place: Place, head: Array, queries: tuple[Any, Any], keys: tuple[Any, Any]
    ) -> tuple[Array, Array, Array]:
        """A step's head, query positions and key positions. Queries and keys are each a slice and its layout."""
        assert self.query_positions is not None and self.key_positions is not None and self.first_head is not None
        shape = (queries[0].size, keys[0].size) if queries[1] == PER_ROW else (keys[0].size, queries[0].size)
        query, key = (
            along(int(layout != PER_ROW), load_vector(ref.at[place.batch, place.group, at], layout), shape)
            for ref, (at, layout) in ((self.query_positions, queries), (self.key_positions, keys))
        )
        return self.first_head[0] + head, query, key
