"""The arrays that a Hopper kernel receives, and a thread block's place in them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from attnlab.kernels.blocks import BlockRanges
from attnlab.kernels.hopper.layouts import PER_COLUMN, PER_ROW, Ref, along, load_vector
from attnlab.kernels.interface import KernelInputs


class Place(NamedTuple):
    """What one warpgroup works on."""

    batch: Array
    head: Array  # a query head in the forward pass, and a key/value head in the backward pass
    group: Array
    own_block: Array  # the block of OWN_ROWS queries or keys that its thread block owns
    worker: Array
    ranges: BlockRanges  # the blocks that it visits

    def needs_mask(self, block: Int[Array, ""]) -> Bool[Array, ""]:
        return (block < self.ranges.whole_first) | (block >= self.ranges.whole_last)


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to global memory inside it."""

    q: Ref
    k: Ref
    v: Ref
    start: Ref
    end: Ref
    ranges: Ref  # [batch, groups, own blocks, 4], the fields of BlockRanges
    # These three are None without a score_mod.
    query_positions: Ref | None = None
    key_positions: Ref | None = None
    first_head: Ref | None = None

    @classmethod
    def of(cls, inputs: KernelInputs, ranges: BlockRanges, blocks: int) -> "Operands":
        """From padded inputs. `blocks` is the number of blocks on the side that is visited."""
        # The pipelines need at least one step, so a thread block with nothing to visit takes one block, all masked.
        first = jnp.minimum(ranges.first, blocks - 1)
        table = jnp.stack(ranges._replace(first=first, last=jnp.maximum(ranges.last, first + 1)), axis=-1)
        operands = cls(inputs.q, inputs.k, inputs.v, inputs.start, inputs.end, table)
        if inputs.scoring.score_mod is None:
            return operands
        return operands._replace(
            query_positions=inputs.query_positions,
            key_positions=inputs.key_positions,
            first_head=jnp.full(1, inputs.scoring.first_head),
        )

    @property
    def q_heads_per_kv_head(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    def place(self, head: Array, heads: int, own_block: Array) -> Place:
        """The calling warpgroup's place, in a grid that has so many heads."""
        batch = lax.axis_index("batch")
        group = lax.div(head, heads // self.start.shape[1])
        ranges = BlockRanges(*(self.ranges[batch, group, own_block, field] for field in range(4)))
        return Place(batch, head, group, own_block, lax.axis_index("worker"), ranges)

    def score_mod_indices(
        self, place: Place, head: Array, queries: Ref, keys: Ref, transposed: bool
    ) -> tuple[Array, Array, Array]:
        """The head, the query positions and the key positions of a step, as score_mod takes them.

        Args:
            queries, keys: the step's slices.
            transposed: the scores have keys down and queries across.
        """
        assert self.query_positions is not None and self.key_positions is not None and self.first_head is not None
        shape = (keys.size, queries.size) if transposed else (queries.size, keys.size)

        def positions(ref: Ref, rows: Ref, axis: int) -> Array:
            layout = PER_ROW if axis == 0 else PER_COLUMN
            return along(axis, load_vector(ref.at[place.batch, place.group, rows], layout), shape)

        query = positions(self.query_positions, queries, axis=1 if transposed else 0)
        key = positions(self.key_positions, keys, axis=0 if transposed else 1)
        return self.first_head[0] + head, query, key
