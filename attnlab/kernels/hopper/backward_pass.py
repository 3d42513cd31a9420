"""The backward pass. It makes all three gradients in one sweep, with five matrix products where two sweeps need seven.

A thread block owns OWN_ROWS keys of one key/value head, so the scores are transposed: keys down, queries across. Each
worker keeps dk and dv for its keys in registers. Every thread block contributes to dq, which the copy engine sums in
global memory, in float32 and in no fixed order.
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
from attnlab.kernels.blocks import query_blocks
from attnlab.kernels.hopper import layouts
from attnlab.kernels.hopper.layouts import MATRIX, OWN_ROWS, PER_COLUMN, WORKER_ROWS, WORKERS, Ref, along
from attnlab.kernels.hopper.operands import Operands, Place
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import LOG2_E, MASK_VALUE

BLOCK_Q = 64  # the queries in a step
STAGES = 2  # the blocks of queries in shared memory at once. A third would not fit
DS_SLOTS = 4  # dq runs a step behind, and one worker may be a step ahead of the other


class Scratch(NamedTuple):
    """Shared memory, and the barriers that say when a slot of it has arrived or is free again."""

    k: Ref
    v: Ref  # later holds dk, and then dv
    q: Ref
    d_out: Ref
    statistics: Ref  # `Cotangents.per_query`
    ds: Ref
    dq: Ref
    keys_arrived: Ref
    queries_arrived: Ref
    queries_free: Ref
    ds_written: Ref


def backward(inputs: KernelInputs, cotangents: Cotangents, tuning: Tuning) -> Gradients:
    padded = inputs.padded(BLOCK_Q, OWN_ROWS, layouts.DIM_MULTIPLE)
    batch, keys, kv_heads, dim = padded.k.shape
    dtype = padded.k.dtype
    ranges = query_blocks(padded.start, padded.end, keys, OWN_ROWS, BLOCK_Q)
    operands = Operands.of(padded, ranges, padded.q.shape[1] // BLOCK_Q)
    dq_sum = jax.new_ref(cotangents.accumulator(padded.q.shape))

    def kernel(operands: Operands, cotangents: Cotangents, dk: Ref, dv: Ref, *buffers: Ref) -> None:
        place = operands.place(lax.axis_index("head"), kv_heads, lax.axis_index("block"))
        scratch = Scratch(*buffers)
        pl.when(place.worker == WORKERS)(lambda: _load(operands, cotangents, scratch, place))
        outputs = Gradients(dq_sum, dk, dv)  # type: ignore[arg-type]  # references in place of arrays
        pl.when(place.worker < WORKERS)(lambda: _compute(operands, outputs, scratch, place, inputs.scoring, tuning))

    own_keys = layouts.tiled_smem((1, OWN_ROWS, dim), dtype)
    stage_buffers = layouts.tiled_smem((STAGES, BLOCK_Q, dim), dtype)
    statistics_count = len(cotangents.per_query)
    scratch = Scratch(
        k=own_keys,
        v=own_keys,
        q=stage_buffers,
        d_out=stage_buffers,
        statistics=plgpu.SMEM((STAGES, statistics_count, BLOCK_Q), jnp.float32),
        ds=layouts.tiled_smem((DS_SLOTS, OWN_ROWS, BLOCK_Q), dtype),
        dq=layouts.tiled_smem((WORKERS, BLOCK_Q, WORKER_ROWS), jnp.float32),
        keys_arrived=plgpu.Barrier(num_arrivals=2),  # k and v
        queries_arrived=plgpu.Barrier(num_arrivals=2 + statistics_count, num_barriers=STAGES),  # q and d_out too
        queries_free=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=STAGES),
        ds_written=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=DS_SLOTS),
    )
    dk, dv = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(padded.k.shape, dtype)] * 2,
        scratch_types=list(scratch),
        grid=(batch, kv_heads, keys // OWN_ROWS),
        grid_names=("batch", "head", "block"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        compiler_params=layouts.COMPILER_PARAMS,
    )(operands, cotangents.padded(BLOCK_Q, layouts.DIM_MULTIPLE))
    dq = (jax.freeze(dq_sum) * inputs.scoring.scale).astype(dtype)
    return Gradients(dq, dk, dv).cropped_to(inputs)


def _count_steps(operands: Operands, place: Place) -> Array:
    """Each visited block of queries takes one step for each query head that reads these keys."""
    return (place.ranges.last - place.ranges.first) * operands.q_heads_per_kv_head


def _block_and_head(operands: Operands, place: Place, step: Array) -> tuple[Array, Array]:
    """The block of queries and the query head of a step."""
    q_heads = operands.q_heads_per_kv_head
    block = place.ranges.first + lax.div(step, q_heads)
    head = place.head * q_heads + lax.rem(step, q_heads)
    return block, head


def _load(operands: Operands, cotangents: Ref, scratch: Scratch, place: Place) -> None:
    """The loading warpgroup copies the keys and values once, and then each step's queries and cotangents."""
    plgpu.set_max_registers(24, action="decrease")
    batch = place.batch
    steps = _count_steps(operands, place)
    for source, buffer in ((operands.k, scratch.k), (operands.v, scratch.v)):
        keys = pl.ds(place.own_block * OWN_ROWS, OWN_ROWS)
        plgpu.copy_gmem_to_smem(source.at[batch, keys, place.head], buffer.at[0], scratch.keys_arrived)

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        slot = lax.rem(step, STAGES)
        block, head = _block_and_head(operands, place, step)
        queries = pl.ds(block * BLOCK_Q, BLOCK_Q)
        arrived = scratch.queries_arrived.at[slot]
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(scratch.queries_free.at[slot]))
        plgpu.copy_gmem_to_smem(operands.q.at[batch, queries, head], scratch.q.at[slot], arrived)
        plgpu.copy_gmem_to_smem(cotangents.d_out.at[batch, queries, head], scratch.d_out.at[slot], arrived)
        for index, source in enumerate(cotangents.per_query):
            plgpu.copy_gmem_to_smem(source.at[batch, head, queries], scratch.statistics.at[slot, index], arrived)

    # Every arrival at a barrier must be waited for before the kernel ends.
    @pl.loop(jnp.maximum(steps - STAGES, 0), steps)
    def _(step: Array) -> None:
        plgpu.barrier_wait(scratch.queries_free.at[lax.rem(step, STAGES)])


def _compute(
    operands: Operands, outputs: Ref, scratch: Scratch, place: Place, scoring: Scoring, tuning: Tuning
) -> None:
    """A worker accumulates dk and dv for its WORKER_ROWS keys, and adds its part of each step's dq."""
    plgpu.set_max_registers(240, action="increase")
    batch, kv_head, group, own_block, worker, _ = place
    dim = operands.q.shape[-1]
    dtype = operands.q.dtype
    steps = _count_steps(operands, place)
    score_shape = (WORKER_ROWS, BLOCK_Q)
    own = pl.ds(worker * WORKER_ROWS, WORKER_ROWS)  # this worker's half of the thread block's keys
    first_key = own_block * OWN_ROWS + worker * WORKER_ROWS
    # With wide heads, each worker computes half of dq's columns. With narrow ones, they take alternate steps.
    split_dq = dim == WORKERS * WORKER_ROWS
    dq_columns = own if split_dq else slice(None)
    statistics_count = scratch.statistics.shape[1]
    has_d_entropy = statistics_count > 2
    lean = tuning.lean or scoring.score_mod is not None or has_d_entropy
    # One accumulator is for the scores. Without a score_mod, there are enough registers for that of dp beside it.
    accumulators = [plgpu.ACC(score_shape, jnp.float32)] * (2 if scoring.score_mod is None else 1)
    plgpu.barrier_wait(scratch.keys_arrived)

    def resident(buffer: Ref, step: Array) -> Ref:
        """The thread block's keys or values in shared memory.

        The compiler would compute all their addresses before the loop, and spill them. So the lean variant uses an
        index of 0 that seems to depend on the step, which makes it compute each address when it is needed.
        """
        return buffer.at[lax.shift_right_logical(step, 30) if lean else 0]

    def start_product(accumulator: Ref, keys: Ref, queries: Ref, step: Array) -> None:
        """Issues k . q or v . d_out, without waiting for it."""
        plgpu.wgmma(accumulator, resident(keys, step).at[own], queries.at[lax.rem(step, STAGES)].transpose((1, 0)))

    def recompute_weights(step: Array, s_accumulator: Ref, later_products: int) -> tuple[Array, Array, Array]:
        """The weights, the weights times the slope of score_mod, and their logarithms, which may be unmasked.

        It waits for the dot products, but not for the `later_products` that were issued after them.
        """
        slot = lax.rem(step, STAGES)
        block, head = _block_and_head(operands, place, step)
        queries = pl.ds(block * BLOCK_Q, BLOCK_Q)

        def masked(x: Array, masked_value: float) -> Array:
            def load_bound(ref: Ref) -> Array:
                return along(1, layouts.load_vector(ref.at[batch, group, queries], PER_COLUMN), score_shape)

            def apply_mask() -> Array:
                key = first_key + plgpu.broadcasted_iota(jnp.int32, score_shape, 0, layout=MATRIX)
                start, end = load_bound(operands.start), load_bound(operands.end)
                return jnp.where((key >= start) & (key < end), x, masked_value)

            return lax.cond(place.needs_mask(block), apply_mask, lambda: x)

        def load_lse() -> Array:
            return plgpu.load(scratch.statistics.at[slot, 0], layout=PER_COLUMN)

        if (score_mod := scoring.score_mod) is None:
            lse = load_lse()
            s = plgpu.wgmma_accumulator_load(s_accumulator, wait_n=later_products)
            log_p = s * (scoring.scale * LOG2_E) - along(1, lse, score_shape)
            p = masked(jnp.exp2(log_p), 0.0)
            return p, p, log_p

        # The mask comes first, as there are too few registers for the spans beside both scores and slopes.
        s = masked(plgpu.wgmma_accumulator_load(s_accumulator, wait_n=later_products) * scoring.scale, MASK_VALUE)
        keys = pl.ds(first_key, WORKER_ROWS)
        indices = operands.score_mod_indices(place, lax.rem(head, scoring.heads), queries, keys, transposed=True)
        ones = plgpu.layout_cast(jnp.ones_like(s), MATRIX)
        modified, slope = jax.jvp(lambda s: score_mod.on_tile(s, *indices), (s,), (ones,))
        # Selecting between the product and the difference keeps them from being fused, as `in_base_two` requires.
        log_p = jnp.where(s > MASK_VALUE, modified * LOG2_E, MASK_VALUE) - along(1, load_lse(), score_shape)
        p = jnp.exp2(log_p)
        # A masked score's slope may be NaN. For a constant slope, as ALiBi has, this test compiles to nothing.
        return p, jnp.where((jnp.abs(slope) < jnp.inf) | (p > 0), p * slope, 0.0), log_p

    def score_gradients(step: Array, s_accumulator: Ref, dp_accumulator: Ref | None = None) -> tuple[Array, Array]:
        """The weights and the gradient of the scores, in the inputs' type.

        Given an accumulator for dp, the tensor cores fill it while the weights are recomputed.
        """
        slot = lax.rem(step, STAGES)
        start_product(s_accumulator, scratch.k, scratch.q, step)
        if dp_accumulator is not None:
            start_product(dp_accumulator, scratch.v, scratch.d_out, step)
        later_products = 0 if dp_accumulator is None else 1
        p, p_times_slope, log_p = recompute_weights(step, s_accumulator, later_products)

        def finish(accumulator: Ref) -> tuple[Array, Array]:
            if dp_accumulator is None:
                start_product(accumulator, scratch.v, scratch.d_out, step)
            # After the log-sum-exp come `delta` and any `d_entropy`.
            terms = [plgpu.load(scratch.statistics.at[slot, i], layout=PER_COLUMN) for i in range(1, statistics_count)]
            rounded_p = p.astype(dtype)
            dp = accumulator[...]
            ds = softmax.score_gradient(p_times_slope, log_p, dp, *(along(1, term, score_shape) for term in terms))
            return rounded_p, ds.astype(dtype)

        if dp_accumulator is None:
            return pl.run_scoped(finish, plgpu.ACC(score_shape, jnp.float32))
        return finish(dp_accumulator)

    def send_dq(step: Array) -> None:
        """Computes ds . k from both workers' ds, and has the copy engine add it to dq."""
        block, head = _block_and_head(operands, place, step)

        def multiply(accumulator: Ref) -> Array:
            ds = scratch.ds.at[lax.rem(step, DS_SLOTS)].transpose((1, 0))
            plgpu.wgmma(accumulator, ds, resident(scratch.k, step).at[:, dq_columns])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # until the previous dq has left its buffer
            return accumulator[...]

        scratch.dq[worker] = pl.run_scoped(multiply, plgpu.ACC((BLOCK_Q, WORKER_ROWS), jnp.float32))
        plgpu.commit_smem()
        target = outputs.q.at[batch, pl.ds(block * BLOCK_Q, BLOCK_Q), head, dq_columns]
        plgpu.copy_smem_to_gmem(scratch.dq.at[worker], target, reduction_op="add")

    def add_dq(step: Array) -> None:
        plgpu.barrier_wait(scratch.ds_written.at[lax.rem(step, DS_SLOTS)])
        pl.when(split_dq or lax.rem(step, WORKERS) == worker)(lambda: send_dq(step))

    def accumulate(dk: Ref, dv: Ref) -> tuple[Array, Array]:
        def visit_block(step: Array) -> None:
            slot = lax.rem(step, STAGES)
            plgpu.barrier_wait(scratch.queries_arrived.at[slot])
            p, ds = pl.run_scoped(functools.partial(score_gradients, step), *accumulators)
            plgpu.wgmma(dv, p, scratch.d_out.at[slot])
            plgpu.wgmma(dk, ds, scratch.q.at[slot])
            scratch.ds[lax.rem(step, DS_SLOTS), own] = ds
            plgpu.commit_smem()
            plgpu.barrier_arrive(scratch.ds_written.at[lax.rem(step, DS_SLOTS)])
            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(scratch.queries_free.at[slot])

        # dq runs a step behind, so that neither worker waits for the other's ds. The lean variant takes the last dq in
        # an extra turn of the loop, so that no addresses have to be kept for after it.
        @pl.loop(0, steps + lean)
        def _(step: Array) -> None:
            pl.when(not lean or step < steps)(lambda: visit_block(step))
            pl.when(step > 0)(lambda: add_dq(step - 1))

        if not lean:
            add_dq(steps - 1)
        return dk[...], dv[...]

    dk, dv = pl.run_scoped(accumulate, *[plgpu.ACC((WORKER_ROWS, dim), jnp.float32)] * 2)

    # Both gradients leave through the buffer of v, since the other worker may still be reading k for its dq.
    for gradient, target in ((dk * scoring.scale, outputs.k), (dv, outputs.v)):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        scratch.v[0, own] = gradient.astype(dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(scratch.v.at[0, own], target.at[batch, pl.ds(first_key, WORKER_ROWS), kv_head])
    plgpu.wait_smem_to_gmem(0)
