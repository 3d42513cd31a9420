"""The forward pass. A thread block owns OWN_ROWS queries of one head.

One warpgroup streams blocks of keys and values into shared memory. The two workers take turns on the tensor cores, so
that one multiplies while the other computes its softmax.
"""

import functools
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from attnlab.kernels import softmax
from attnlab.kernels.blocks import key_blocks
from attnlab.kernels.hopper import layouts
from attnlab.kernels.hopper.layouts import MATRIX, OWN_ROWS, PER_ROW, WORKER_ROWS, WORKERS, Ref, along
from attnlab.kernels.hopper.operands import Operands, Place
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.interface import KernelInputs, Result
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import LOG2_E, MASK_VALUE, SoftmaxState


class Scratch(NamedTuple):
    """Shared memory, and the barriers that say when a slot of it has arrived or is free again."""

    q: Ref  # later holds the output
    k: Ref
    v: Ref
    statistics: Ref  # `Result.statistics`
    q_arrived: Ref
    k_arrived: Ref
    v_arrived: Ref
    k_free: Ref
    v_free: Ref
    turn: Ref  # whose turn it is on the tensor cores


def forward(inputs: KernelInputs, with_stats: bool, tuning: Tuning) -> Result:
    block_kv = tuning.block_kv
    stages = tuning.forward_stages
    padded = inputs.padded(OWN_ROWS, block_kv, layouts.DIM_MULTIPLE)
    batch, queries, heads, dim = padded.q.shape
    dtype = padded.q.dtype
    ranges = key_blocks(padded.start, padded.end, OWN_ROWS, block_kv)
    operands = Operands.of(padded, ranges, padded.k.shape[1] // block_kv)
    split = not inputs.scoring.is_plain
    statistics_count = Result.count_statistics(split, with_stats)

    def kernel(operands: Operands, out: Ref, *refs: Ref) -> None:
        statistics = refs[:statistics_count]
        scratch = Scratch(*refs[statistics_count:])
        own_block = queries // OWN_ROWS - 1 - lax.axis_index("block")  # the longest causal rows go first
        place = operands.place(lax.axis_index("head"), heads, own_block)
        pl.when(place.worker == WORKERS)(lambda: _load(operands, scratch, place))
        compute = functools.partial(_compute, operands, out, statistics, scratch, place, inputs.scoring, with_stats)
        pl.when(place.worker < WORKERS)(compute)

    stage_buffers = layouts.tiled_smem((stages, block_kv, dim), dtype)
    stage_arrived = plgpu.Barrier(num_barriers=stages)
    stage_free = plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages)
    scratch = Scratch(
        q=layouts.tiled_smem((WORKERS, WORKER_ROWS, dim), dtype),
        k=stage_buffers,
        v=stage_buffers,
        statistics=plgpu.SMEM((WORKERS, statistics_count, WORKER_ROWS), jnp.float32),
        q_arrived=plgpu.Barrier(num_barriers=WORKERS),
        k_arrived=stage_arrived,
        v_arrived=stage_arrived,
        k_free=stage_free,
        v_free=stage_free,
        turn=plgpu.Barrier(num_barriers=WORKERS),
    )
    per_query = jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)
    out, *statistics = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(padded.q.shape, dtype)] + [per_query] * statistics_count,
        scratch_types=list(scratch),
        grid=(batch, heads, queries // OWN_ROWS),
        grid_names=("batch", "head", "block"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        compiler_params=layouts.COMPILER_PARAMS,
    )(operands)
    return Result.of_statistics(out, statistics, split).cropped_to(inputs)


def _load(operands: Operands, scratch: Scratch, place: Place) -> None:
    """The loading warpgroup copies each block of keys and of values into the next slot, once that is free."""
    plgpu.set_max_registers(40, action="decrease")
    stages, block_kv, _dim = scratch.k.shape
    steps = place.ranges.last - place.ranges.first

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        slot = lax.rem(step, stages)
        keys = pl.ds((place.ranges.first + step) * block_kv, block_kv)
        kv_head = lax.div(place.head, operands.q_heads_per_kv_head)
        for source, buffer, arrived, free in (
            (operands.k, scratch.k, scratch.k_arrived, scratch.k_free),
            (operands.v, scratch.v, scratch.v_arrived, scratch.v_free),
        ):
            pl.when(step >= stages)(functools.partial(plgpu.barrier_wait, free.at[slot]))
            plgpu.copy_gmem_to_smem(source.at[place.batch, keys, kv_head], buffer.at[slot], arrived.at[slot])

    # Every arrival at a barrier must be waited for before the kernel ends.
    @pl.loop(jnp.maximum(steps - stages, 0), steps)
    def _(step: Array) -> None:
        plgpu.barrier_wait(scratch.k_free.at[lax.rem(step, stages)])
        plgpu.barrier_wait(scratch.v_free.at[lax.rem(step, stages)])


def _compute(
    operands: Operands,
    out_ref: Ref,
    statistics_refs: tuple[Ref, ...],
    scratch: Scratch,
    place: Place,
    scoring: Scoring,
    with_stats: bool,
) -> None:
    """A worker runs the online softmax for its WORKER_ROWS queries, and stores their results."""
    plgpu.set_max_registers(232, action="increase")
    stages, block_kv, _ = scratch.k.shape
    batch, head, group, own_block, worker, ranges = place
    steps = ranges.last - ranges.first
    score_shape = (WORKER_ROWS, block_kv)
    dtype = operands.q.dtype
    queries = pl.ds(own_block * OWN_ROWS + worker * WORKER_ROWS, WORKER_ROWS)
    q = scratch.q.at[worker]

    plgpu.copy_gmem_to_smem(operands.q.at[batch, queries, head], q, scratch.q_arrived.at[worker])
    start = layouts.load_vector(operands.start.at[batch, group, queries], PER_ROW)
    end = layouts.load_vector(operands.end.at[batch, group, queries], PER_ROW)
    plgpu.barrier_wait(scratch.q_arrived.at[worker])

    def take_turn() -> None:
        plgpu.barrier_wait(scratch.turn.at[worker])

    def pass_turn() -> None:
        plgpu.barrier_arrive(scratch.turn.at[lax.rem(worker + 1, WORKERS)])

    def dot_products(step: Array | int) -> Array:
        """Computes q . k. The turn passes on as soon as the product has been issued."""
        slot = lax.rem(step, stages)

        def multiply(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, q, scratch.k.at[slot].transpose((1, 0)))
            pass_turn()
            return plgpu.wgmma_accumulator_load(accumulator, wait_n=0)

        product = pl.run_scoped(multiply, plgpu.ACC(score_shape, jnp.float32))
        plgpu.barrier_arrive(scratch.k_free.at[slot])
        return product

    def softmax_step(step: Array | int, s: Array, state: SoftmaxState) -> tuple[Array, Array, SoftmaxState]:
        """Scores and masks the dot products `s`, and gives what `softmax.step` gives."""
        block = ranges.first + step
        gain = LOG2_E * scoring.scale
        if not scoring.is_plain:
            s *= scoring.scale
            if scoring.score_mod is not None:
                keys = pl.ds(block * block_kv, block_kv)
                scoring_head = lax.rem(head, scoring.heads)
                indices = operands.score_mod_indices(place, scoring_head, queries, keys, transposed=False)
                s = scoring.score_mod.on_tile(s, *indices)
            s = softmax.in_base_two(s)
            gain = 1.0

        def apply_mask() -> Array:
            key = plgpu.broadcasted_iota(jnp.int32, score_shape, 1, layout=MATRIX)
            from_start = key >= along(0, start - block * block_kv, score_shape)
            before_end = key < along(0, end - block * block_kv, score_shape)
            return jnp.where(from_start & before_end, s, MASK_VALUE)

        masked = lax.cond(place.needs_mask(block), apply_mask, lambda: s)
        p, alpha, state = softmax.step(state, masked, gain, with_stats)
        return p.astype(dtype), alpha, state

    def accumulate(out: Ref) -> tuple[Array, SoftmaxState]:
        """The product p . v runs one step behind q . k, so that a worker issues both in one turn."""
        pl.when(worker == WORKERS - 1)(pass_turn)  # the first worker has the first turn
        plgpu.barrier_wait(scratch.k_arrived.at[0])
        take_turn()
        s = dot_products(0)
        zeros = plgpu.layout_cast(jnp.zeros(WORKER_ROWS, jnp.float32), PER_ROW)
        p, _, state = softmax_step(0, s, SoftmaxState.empty(zeros))

        def visit_block(step: Array, carry: tuple[Array, SoftmaxState]) -> tuple[Array, SoftmaxState]:
            p, state = carry
            previous_slot = lax.rem(step - 1, stages)
            plgpu.barrier_wait(scratch.v_arrived.at[previous_slot])
            plgpu.barrier_wait(scratch.k_arrived.at[lax.rem(step, stages)])
            take_turn()
            plgpu.wgmma(out, p, scratch.v.at[previous_slot])
            s = dot_products(step)
            plgpu.barrier_arrive(scratch.v_free.at[previous_slot])
            p, alpha, state = softmax_step(step, s, state)
            out[...] = out[...] * along(0, alpha, out.shape)
            return p, state

        p, state = lax.fori_loop(1, steps, visit_block, (p, state))
        last_slot = lax.rem(steps - 1, stages)
        plgpu.barrier_wait(scratch.v_arrived.at[last_slot])
        plgpu.wgmma(out, p, scratch.v.at[last_slot])
        unnormalised = out[...]
        plgpu.barrier_arrive(scratch.v_free.at[last_slot])
        pl.when(worker == 0)(take_turn)  # waits for the last turn that was passed on
        return unnormalised, state

    unnormalised, state = pl.run_scoped(accumulate, plgpu.ACC(q.shape, jnp.float32))
    result = softmax.finish(state, unnormalised, split=not scoring.is_plain, with_stats=with_stats)

    # The results reach global memory through shared memory.
    for index, values in enumerate(result.statistics):
        scratch.statistics[worker, index] = values
    q[...] = result.out.astype(dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(q, out_ref.at[batch, queries, head])
    for index, target in enumerate(statistics_refs):
        plgpu.copy_smem_to_gmem(scratch.statistics.at[worker, index], target.at[batch, head, queries])
    plgpu.wait_smem_to_gmem(0)
