"""Span attention for TPUs, in Pallas: a forward pass, and a backward pass for the queries and one for the keys.

The grid is (batch, head, own block, step). A step visits one block of the other side, and there are as many steps as
the longest walk needs. A TPU tiles the last two axes of every array, so tensors are laid out as [batch, heads, length,
dim], and a value for each query is a column.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.tpu as pltpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels import softmax
from attnlab.kernels.blocks import key_blocks, query_blocks
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result
from attnlab.kernels.matmul import product
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import MASK_VALUE, SoftmaxState, per_row

type Ref = Any  # a reference to memory on the chip

LANES = 128  # the width of a TPU's vector registers, to a multiple of which lengths and head widths are padded
MAX_BLOCK = 512


class Blocks(NamedTuple):
    """One step's inputs, on the chip."""

    q: Ref
    start: Ref
    end: Ref
    query_positions: Ref
    k: Ref
    v: Ref
    key_positions: Ref


class Step(NamedTuple):
    """One block of queries against one block of keys."""

    scoring: Scoring
    blocks: Blocks
    head: Array  # as score_mod counts
    first_key: Array

    def scores(self) -> tuple[Float[Array, "block_q block_kv"], Array | None]:
        """The masked scores in base 2, and the slope of score_mod if there is one."""
        blocks = self.blocks
        s = product("qd,kd->qk", blocks.q[...], blocks.k[...]) * self.scoring.scale
        slope = None
        if (score_mod := self.scoring.score_mod) is not None:
            indices = (self.head, blocks.query_positions[...], blocks.key_positions[...])
            head, query, key = (jnp.broadcast_to(x, s.shape) for x in indices)
            s, slope = jax.jvp(lambda s: score_mod.on_tile(s, head, query, key), (s,), (jnp.ones_like(s),))
        key_row = self.first_key + lax.broadcasted_iota(jnp.int32, s.shape, 1)
        mask = (key_row >= blocks.start[...]) & (key_row < blocks.end[...])
        return jnp.where(mask, softmax.in_base_two(s), MASK_VALUE), slope

    def gradients(self, d_out: Ref, lse: Ref, *terms: Ref) -> tuple[Array, Array]:
        """The weights, and the gradient of the dot products. After `d_out` comes `Cotangents.per_query`."""
        s, slope = self.scores()
        dp = product("qd,kd->qk", d_out[...], self.blocks.v[...])
        p, ds = softmax.backward_step(s - lse[...], dp, None, *(term[...] for term in terms))
        if slope is not None:
            ds = softmax.through_score_mod(ds, slope)
        return p.astype(d_out.dtype), (ds * self.scoring.scale).astype(d_out.dtype)


def forward(inputs: KernelInputs, with_stats: bool) -> Result:
    walk = Walk(inputs, by_query=True)
    split = not inputs.scoring.is_plain

    def load_state(refs: Sequence[Ref]) -> SoftmaxState:
        return SoftmaxState(*(ref[...][:, 0] for ref in refs))

    def begin(out: Ref, running_max: Ref, *sums: Ref) -> None:
        _zero(out, *sums)
        running_max[...] = jnp.full_like(running_max, softmax.FLOOR)

    def visit(step: Step, _: Sequence[Ref], out: Ref, *state_refs: Ref) -> None:
        scores, _slope = step.scores()
        p, alpha, state = softmax.step(load_state(state_refs), scores, 1.0, with_stats)
        out[...] = out[...] * per_row(alpha, out) + product("qk,kd->qd", p.astype(inputs.v.dtype), step.blocks.v[...])
        for ref, value in zip(state_refs, state, strict=True):
            ref[...] = value[:, None]

    def finish(out: Ref, *state_refs: Ref) -> Sequence[Array]:
        result = softmax.finish(load_state(state_refs), out[...], split, with_stats)
        return result.out, *(x[:, None] for x in result.statistics)

    out, *columns = walk.run(
        visit,
        outputs=[(walk.value_dim, inputs.q.dtype)] + [(1, jnp.float32)] * Result.count_statistics(split, with_stats),
        accumulator_widths=[walk.value_dim] + [1] * len(SoftmaxState._fields),
        begin=begin,
        finish=finish,
    )
    return Result.of_statistics(out.swapaxes(1, 2), [x[..., 0] for x in columns], split).cropped_to(inputs)


def backward(inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
    def add_dq(step: Step, per_query: Sequence[Ref], dq: Ref) -> None:
        _, ds = step.gradients(*per_query)
        dq[...] += product("qk,kd->qd", ds, step.blocks.k[...])

    def add_dk_and_dv(step: Step, per_query: Sequence[Ref], dk: Ref, dv: Ref) -> None:
        d_out, *statistics = per_query
        p, ds = step.gradients(d_out, *statistics)
        dk[...] += product("qk,qd->kd", ds, step.blocks.q[...])
        dv[...] += product("qk,qd->kd", p, d_out[...])

    def accumulate(walk: Walk, visit: Callable[..., None], widths: list[int]) -> list[Array]:
        outputs = [(width, inputs.q.dtype) for width in widths]
        return [x.swapaxes(1, 2) for x in walk.run(visit, outputs, widths, per_query)]

    by_query = Walk(inputs, by_query=True)
    by_key = Walk(inputs, by_query=False)
    cotangents = cotangents.padded(by_query.block_q, LANES)
    per_query = [cotangents.d_out.swapaxes(1, 2), *(x[..., None] for x in cotangents.per_query)]
    [dq] = accumulate(by_query, add_dq, [by_query.dim])
    dk, dv = accumulate(by_key, add_dk_and_dv, [by_key.dim, by_key.value_dim])
    return Gradients(dq, dk, dv).cropped_to(inputs)


def _zero(*accumulators: Ref) -> None:
    for ref in accumulators:
        ref[...] = jnp.zeros_like(ref)


def _load(*accumulators: Ref) -> list[Array]:
    return [ref[...] for ref in accumulators]


class Place(NamedTuple):
    """Where a step of the grid lies in the inputs."""

    head: Array  # of the queries
    group: Array
    query_block: Array
    key_block: Array
    has_work: Array  # False once the walk has run out of blocks


class Walk:
    """A grid in which each block of queries visits its key blocks, or each block of keys its query blocks."""

    def __init__(self, inputs: KernelInputs, by_query: bool) -> None:
        self.by_query = by_query
        self.block_q = _block_size(inputs.q.shape[1])
        self.block_kv = _block_size(inputs.k.shape[1])
        self.inputs = inputs = inputs.padded(self.block_q, self.block_kv, LANES)
        _, _, heads, self.dim = inputs.q.shape
        _, keys, kv_heads, self.value_dim = inputs.v.shape
        self.q_heads_per_kv_head = heads // kv_heads
        if by_query:
            self.ranges = key_blocks(inputs.start, inputs.end, self.block_q, self.block_kv)
        else:
            self.ranges = query_blocks(inputs.start, inputs.end, keys, self.block_kv, self.block_q)

    def locate(self, batch: Array, head: Array, own_block: Array, step: Array, first: Ref, last: Ref, *_: Ref) -> Place:
        """The place of a grid index. `first` and `last` are those of `self.ranges`, flattened.

        A step without work stays on the block before it, which is then not fetched again.
        """
        _batch, groups, own_blocks = self.ranges.first.shape
        if not self.by_query:  # the grid counts key/value heads, and each visited block takes a step per query head
            head = head * self.q_heads_per_kv_head + lax.rem(step, self.q_heads_per_kv_head)
            step = lax.div(step, self.q_heads_per_kv_head)
        group = lax.div(head, self.inputs.q.shape[2] // groups)
        entry = (batch * groups + group) * own_blocks + own_block
        visited_block = jnp.maximum(jnp.minimum(first[entry] + step, last[entry] - 1), 0)
        return Place(
            head=head,
            group=group,
            query_block=own_block if self.by_query else visited_block,
            key_block=visited_block if self.by_query else own_block,
            has_work=first[entry] + step < last[entry],
        )

    def run(
        self,
        visit: Callable[..., None],
        outputs: Sequence[tuple[int, Any]],
        accumulator_widths: Sequence[int],
        per_query: Sequence[Array] = (),
        begin: Callable[..., None] = _zero,
        finish: Callable[..., Sequence[Array]] = _load,
    ) -> list[Array]:
        """Launches the grid. Each result is [batch, heads, length, width], for the side that owns the blocks.

        Args:
            visit: `visit(step, per_query, *accumulators)` adds one step to the accumulators.
            outputs: the width and the type of each result.
            accumulator_widths: the width of each float32 accumulator, which has a row for each row of the own block.
            per_query: further inputs, each [batch, heads, queries, width].
            begin: `begin(*accumulators)` sets them before the first step.
            finish: `finish(*accumulators)` gives the results after the last step.
        """
        inputs = self.inputs
        rows = self.block_q if self.by_query else self.block_kv
        batch, length, heads, _ = (inputs.q if self.by_query else inputs.k).shape
        longest_walk = jnp.maximum((self.ranges.last - self.ranges.first).max(), 1)
        steps = longest_walk if self.by_query else longest_walk * self.q_heads_per_kv_head

        def kernel(first: Ref, last: Ref, first_head: Ref, blocks: Blocks, extra: Sequence[Ref], *refs: Ref) -> None:
            results = refs[: len(outputs)]
            accumulators = refs[len(outputs) :]
            batch, head, own_block, step_index = map(pl.program_id, range(4))
            place = self.locate(batch, head, own_block, step_index, first, last)
            scoring_head = first_head[0] + lax.rem(place.head, inputs.scoring.heads)
            step = Step(inputs.scoring, blocks, scoring_head, place.key_block * self.block_kv)
            pl.when(step_index == 0)(lambda: begin(*accumulators))
            pl.when(place.has_work)(lambda: visit(step, extra, *accumulators))

            @pl.when(step_index == pl.num_programs(3) - 1)
            def store() -> None:
                for ref, value in zip(results, finish(*accumulators), strict=True):
                    ref[...] = value.astype(ref.dtype)

        def own_block_of_output(batch: Array, head: Array, own_block: Array, *_: Any) -> tuple:
            return batch, head, own_block, 0

        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(batch, heads, length // rows, steps),
            in_specs=[self._block_specs(), [self._query_spec(x.shape[3]) for x in per_query]],
            out_specs=[pl.BlockSpec((None, None, rows, width), own_block_of_output) for width, _ in outputs],
            scratch_shapes=[pltpu.VMEM((rows, width), jnp.float32) for width in accumulator_widths],
        )
        launch = pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct((batch, heads, length, width), dtype) for width, dtype in outputs],
            grid_spec=grid,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
        )
        first_head = jnp.full(1, inputs.scoring.first_head, jnp.int32)
        return launch(self.ranges.first.ravel(), self.ranges.last.ravel(), first_head, self._arrays(), list(per_query))

    def _arrays(self) -> Blocks:
        """The whole arrays from which `Blocks` are fetched, in the TPU's layout."""
        inputs = self.inputs
        return Blocks(
            q=inputs.q.swapaxes(1, 2),
            start=inputs.start[..., None],
            end=inputs.end[..., None],
            query_positions=inputs.query_positions[..., None],
            k=inputs.k.swapaxes(1, 2),
            v=inputs.v.swapaxes(1, 2),
            key_positions=inputs.key_positions[:, :, None],
        )

    def _block_specs(self) -> Blocks:
        """Which block of each of `_arrays` a step fetches."""

        def key_rows(place: Place) -> tuple:
            return lax.div(place.head, self.q_heads_per_kv_head), place.key_block, 0

        column = self._spec((self.block_q, 1), lambda place: (place.group, place.query_block, 0))
        return Blocks(
            q=self._query_spec(self.dim),
            start=column,
            end=column,
            query_positions=column,
            k=self._spec((self.block_kv, self.dim), key_rows),
            v=self._spec((self.block_kv, self.value_dim), key_rows),
            key_positions=self._spec((1, self.block_kv), lambda place: (place.group, 0, place.key_block)),
        )

    def _query_spec(self, width: int) -> pl.BlockSpec:
        return self._spec((self.block_q, width), lambda place: (place.head, place.query_block, 0))

    def _spec(self, shape: tuple[int, int], index_of: Callable[[Place], tuple]) -> pl.BlockSpec:
        """`index_of` gives the block's index along the three axes after the batch."""
        return pl.BlockSpec((None, None, *shape), lambda batch, *rest: (batch, *index_of(self.locate(batch, *rest))))


def _block_size(length: int) -> int:
    return min(MAX_BLOCK, math.ceil(length / LANES) * LANES)
