"""The backward pass: all three gradients in one sweep, with five products where two sweeps need seven.

A thread block owns a tile of keys, so scores lie transposed: keys down, queries across. The copy engine sums dq in
float32, in no fixed order.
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
from attnlab.kernels.hopper.inputs import Inputs, Place
from attnlab.kernels.hopper.layouts import MATRIX, PER_COLUMN, PER_ROW, ROWS, TILE, WORKERS, Ref, along
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, crop
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import LOG2_E, MASK_VALUE

BLOCK = 64  # queries a step
STAGES = 2  # blocks in flight; a third does not fit in shared memory
DS_SLOTS = 4  # dq runs a step behind, and one warpgroup may be a step ahead of the other


class Scratch(NamedTuple):
    k: Ref
    v: Ref  # later holds dk, then dv
    q: Ref
    d_out: Ref
    statistics: Ref  # `Upstream.per_query`
    ds: Ref
    dq: Ref
    keys_arrived: Ref
    queries_arrived: Ref
    queries_free: Ref
    ds_written: Ref


def backward(problem: KernelInputs, upstream: Cotangents, tuning: Tuning) -> Gradients:
    padded = problem.padded(BLOCK, TILE, layouts.DIM_MULTIPLE)
    (batch, keys, kv_heads, dim), dtype = padded.k.shape, padded.k.dtype
    visits = query_blocks(padded.start, padded.end, keys, TILE, BLOCK)
    inputs = Inputs.of(padded, layouts.visit_table(visits, padded.q.shape[1] // BLOCK))
    dq_sum = jax.new_ref(upstream.accumulator(padded.q.shape))

    def kernel(inputs: Inputs, upstream: Cotangents, dk: Ref, dv: Ref, *buffers: Ref) -> None:
        place, scratch = inputs.place(lax.axis_index("head"), kv_heads, lax.axis_index("tile")), Scratch(*buffers)
        pl.when(place.worker == WORKERS)(lambda: _load(inputs, upstream, scratch, place))
        compute = functools.partial(_compute, inputs, (dq_sum, dk, dv), scratch, place, problem.scoring, tuning)
        pl.when(place.worker < WORKERS)(compute)

    tile, blocks = layouts.tiled_smem((1, TILE, dim), dtype), layouts.tiled_smem((STAGES, BLOCK, dim), dtype)
    scratch = Scratch(
        k=tile,
        v=tile,
        q=blocks,
        d_out=blocks,
        statistics=plgpu.SMEM((STAGES, len(upstream.per_query), BLOCK), jnp.float32),
        ds=layouts.tiled_smem((DS_SLOTS, TILE, BLOCK), dtype),
        dq=layouts.tiled_smem((WORKERS, BLOCK, ROWS), jnp.float32),
        keys_arrived=plgpu.Barrier(num_arrivals=2),
        queries_arrived=plgpu.Barrier(num_arrivals=2 + len(upstream.per_query), num_barriers=STAGES),
        queries_free=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=STAGES),
        ds_written=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=DS_SLOTS),
    )
    dk, dv = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(padded.k.shape, dtype)] * 2,
        scratch_types=list(scratch),
        grid=(batch, kv_heads, keys // TILE),
        grid_names=("batch", "head", "tile"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        compiler_params=layouts.COMPILER_PARAMS,
    )(inputs, upstream.padded(BLOCK, layouts.DIM_MULTIPLE))
    dq = (jax.freeze(dq_sum) * problem.scoring.scale).astype(dtype)
    return Gradients(crop(dq, problem.q.shape), crop(dk, problem.k.shape), crop(dv, problem.v.shape))


def _steps(inputs: Inputs, place: Place) -> Array:
    return (place.visits.last - place.visits.first) * inputs.share


def _block_and_head(inputs: Inputs, place: Place, step: Array) -> tuple[Array, Array]:
    return place.visits.first + lax.div(step, inputs.share), place.head * inputs.share + lax.rem(step, inputs.share)


def _load(inputs: Inputs, upstream: Ref, scratch: Scratch, place: Place) -> None:
    plgpu.set_max_registers(24, action="decrease")
    batch, steps = place.batch, _steps(inputs, place)
    for source, buffer in ((inputs.k, scratch.k), (inputs.v, scratch.v)):
        plgpu.copy_gmem_to_smem(
            source.at[batch, pl.ds(place.tile * TILE, TILE), place.head], buffer.at[0], scratch.keys_arrived
        )

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        slot, (block, head) = lax.rem(step, STAGES), _block_and_head(inputs, place, step)
        rows, arrived = pl.ds(block * BLOCK, BLOCK), scratch.queries_arrived.at[slot]
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(scratch.queries_free.at[slot]))
        plgpu.copy_gmem_to_smem(inputs.q.at[batch, rows, head], scratch.q.at[slot], arrived)
        plgpu.copy_gmem_to_smem(upstream.d_out.at[batch, rows, head], scratch.d_out.at[slot], arrived)
        for index, source in enumerate(upstream.per_query):
            plgpu.copy_gmem_to_smem(source.at[batch, head, rows], scratch.statistics.at[slot, index], arrived)

    @pl.loop(jnp.maximum(steps - STAGES, 0), steps)
    def _(step: Array) -> None:
        plgpu.barrier_wait(scratch.queries_free.at[lax.rem(step, STAGES)])


def _compute(
    inputs: Inputs, outputs: tuple[Ref, Ref, Ref], scratch: Scratch, place: Place, scoring: Scoring, tuning: Tuning
) -> None:
    plgpu.set_max_registers(240, action="increase")
    batch, kv_head, group, tile, worker, visits = place
    (dq_sum, dk_out, dv_out), dim, dtype = outputs, inputs.q.shape[-1], inputs.q.dtype
    steps, shape = _steps(inputs, place), (ROWS, BLOCK)
    own, first_key = pl.ds(worker * ROWS, ROWS), tile * TILE + worker * ROWS
    split_dq = dim == WORKERS * ROWS  # the warpgroups take half of dq's columns each; else they alternate
    statistics = scratch.statistics.shape[1]
    has_d_entropy = statistics > 2
    lean = tuning.lean or scoring.score_mod is not None or has_d_entropy
    accumulators = [plgpu.ACC(shape, jnp.float32)] * (2 if scoring.score_mod is None else 1)
    plgpu.barrier_wait(scratch.keys_arrived)

    def held(buffer: Ref, step: Array) -> Ref:
        """The tile of k or v. The compiler would work out all their addresses before the loop, and spill them.

        An index of 0 that seems to follow the step has it work them out when they are needed.
        """
        return buffer.at[lax.shift_right_logical(step, 30) if lean else 0]

    def start_product(accumulator: Ref, keys: Ref, queries: Ref, step: Array) -> None:
        plgpu.wgmma(accumulator, held(keys, step).at[own], queries.at[lax.rem(step, STAGES)].transpose((1, 0)))

    def weigh(step: Array, s_accumulator: Ref, later_products: int) -> tuple[Array, Array, Array]:
        """The weights, the same times the slope of score_mod, and their logarithms, which may be unmasked."""
        slot, (block, head) = lax.rem(step, STAGES), _block_and_head(inputs, place, step)
        rows = pl.ds(block * BLOCK, BLOCK)

        def masked(x: Array, filler: float) -> Array:
            def hide() -> Array:
                key = first_key + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=MATRIX)
                spans = (
                    layouts.load_vector(ref.at[batch, group, rows], PER_COLUMN) for ref in (inputs.start, inputs.end)
                )
                start, end = (along(1, bound, shape) for bound in spans)
                return jnp.where((key >= start) & (key < end), x, filler)

            return lax.cond(layouts.needs_mask(visits, block), hide, lambda: x)

        def lse() -> Array:
            return plgpu.load(scratch.statistics.at[slot, 0], layout=PER_COLUMN)

        if (score_mod := scoring.score_mod) is None:
            offset, s = lse(), plgpu.wgmma_accumulator_load(s_accumulator, wait_n=later_products)
            log_p = s * (scoring.scale * LOG2_E) - along(1, offset, shape)
            p = masked(jnp.exp2(log_p), 0.0)
            return p, p, log_p
        # The mask comes first, as there are too few registers for the spans beside both scores and slopes.
        s = masked(plgpu.wgmma_accumulator_load(s_accumulator, wait_n=later_products) * scoring.scale, MASK_VALUE)
        keys = (pl.ds(first_key, ROWS), PER_ROW)
        indices = inputs.score_mod_indices(place, lax.rem(head, scoring.heads), (rows, PER_COLUMN), keys)
        ones = plgpu.layout_cast(jnp.ones_like(s), MATRIX)
        modified, slope = jax.jvp(lambda s: score_mod.on_tile(s, *indices), (s,), (ones,))
        # Selecting between the product and the difference keeps them from being fused, as `in_base_two` requires.
        log_p = jnp.where(s > MASK_VALUE, modified * LOG2_E, MASK_VALUE) - along(1, lse(), shape)
        p = jnp.exp2(log_p)
        # A hidden score's slope may be NaN. For a constant slope, as ALiBi has, this test compiles to nothing.
        return p, jnp.where((jnp.abs(slope) < jnp.inf) | (p > 0), p * slope, 0.0), log_p

    def score_gradients(step: Array, s_accumulator: Ref, dp_accumulator: Ref | None = None) -> tuple[Array, Array]:
        """Given an accumulator for dp, the tensor cores fill it during the softmax."""
        slot = lax.rem(step, STAGES)
        start_product(s_accumulator, scratch.k, scratch.q, step)
        if dp_accumulator is not None:
            start_product(dp_accumulator, scratch.v, scratch.d_out, step)
        p, sloped, log_p = weigh(step, s_accumulator, later_products=int(dp_accumulator is not None))

        def finish(accumulator: Ref) -> tuple[Array, Array]:
            if dp_accumulator is None:
                start_product(accumulator, scratch.v, scratch.d_out, step)
            terms = [plgpu.load(scratch.statistics.at[slot, i], layout=PER_COLUMN) for i in range(1, statistics)]
            rounded, dp = p.astype(dtype), accumulator[...]
            ds = softmax.score_gradient(sloped, log_p, dp, *(along(1, term, shape) for term in terms))
            return rounded, ds.astype(dtype)

        return (
            pl.run_scoped(finish, plgpu.ACC(shape, jnp.float32)) if dp_accumulator is None else finish(dp_accumulator)
        )

    def send_dq(step: Array) -> None:
        block, head = _block_and_head(inputs, place, step)

        def multiply(accumulator: Ref) -> Array:
            ds = scratch.ds.at[lax.rem(step, DS_SLOTS)].transpose((1, 0))
            plgpu.wgmma(accumulator, ds, held(scratch.k, step).at[:, own if split_dq else slice(None)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return accumulator[...]

        scratch.dq[worker] = pl.run_scoped(multiply, plgpu.ACC((BLOCK, ROWS), jnp.float32))
        plgpu.commit_smem()
        target = dq_sum.at[batch, pl.ds(block * BLOCK, BLOCK), head, own if split_dq else slice(None)]
        plgpu.copy_smem_to_gmem(scratch.dq.at[worker], target, reduction_op="add")

    def add_dq(step: Array) -> None:
        plgpu.barrier_wait(scratch.ds_written.at[lax.rem(step, DS_SLOTS)])
        pl.when(split_dq or lax.rem(step, WORKERS) == worker)(lambda: send_dq(step))

    def accumulate(dk: Ref, dv: Ref) -> tuple[Array, Array]:
        def visit(step: Array) -> None:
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

        @pl.loop(0, steps + lean)  # a last dq inside the loop needs no addresses kept for after it
        def _(step: Array) -> None:
            pl.when(not lean or step < steps)(lambda: visit(step))
            pl.when(step > 0)(lambda: add_dq(step - 1))  # a step behind, so that neither warpgroup waits

        if not lean:
            add_dq(steps - 1)
        return dk[...], dv[...]

    dk, dv = pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, dim), jnp.float32)] * 2)
    for gradient, target in ((dk * scoring.scale, dk_out), (dv, dv_out)):  # through v: k may still feed the other dq
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        scratch.v[0, own] = gradient.astype(dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(scratch.v.at[0, own], target.at[batch, pl.ds(first_key, ROWS), kv_head])
    plgpu.wait_smem_to_gmem(0)
