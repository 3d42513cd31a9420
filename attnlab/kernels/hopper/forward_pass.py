"""The forward pass. One warpgroup streams keys and values; two take turns on the tensor cores."""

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
from attnlab.kernels.hopper.inputs import Inputs, Place
from attnlab.kernels.hopper.layouts import MATRIX, PER_COLUMN, PER_ROW, ROWS, TILE, WORKERS, Ref, along
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.interface import KernelInputs, Result, crop
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.softmax import LOG2_E, MASK_VALUE, SoftmaxState


class Scratch(NamedTuple):
    q: Ref  # later holds the output
    k: Ref
    v: Ref
    statistics: Ref
    q_arrived: Ref
    k_arrived: Ref
    v_arrived: Ref
    k_free: Ref
    v_free: Ref
    turn: Ref


def forward(problem: KernelInputs, entropy: bool, tuning: Tuning) -> Result:
    size, stages = tuning.key_block, tuning.forward_stages
    padded = problem.padded(TILE, size, layouts.DIM_MULTIPLE)
    (batch, queries, heads, dim), dtype = padded.q.shape, padded.q.dtype
    visits = key_blocks(padded.start, padded.end, TILE, size)
    inputs = Inputs.of(padded, layouts.visit_table(visits, padded.k.shape[1] // size))
    statistics = Result.count_statistics(not problem.scoring.is_plain, entropy)

    def kernel(inputs: Inputs, *refs: Ref) -> None:
        outputs, buffers = refs[: 1 + statistics], refs[1 + statistics :]
        tile = queries // TILE - 1 - lax.axis_index("tile")  # the longest causal rows first
        place, scratch = inputs.place(lax.axis_index("head"), heads, tile), Scratch(*buffers)
        pl.when(place.worker == WORKERS)(lambda: _load(inputs, scratch, place))
        compute = functools.partial(_compute, inputs, outputs, scratch, place, problem.scoring, entropy)
        pl.when(place.worker < WORKERS)(compute)

    per_query = jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)
    keys = layouts.tiled_smem((stages, size, dim), dtype)
    arrived, free = plgpu.Barrier(num_barriers=stages), plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages)
    per_worker = plgpu.Barrier(num_barriers=WORKERS)
    scratch = Scratch(
        q=layouts.tiled_smem((WORKERS, ROWS, dim), dtype),
        k=keys,
        v=keys,
        statistics=plgpu.SMEM((WORKERS, statistics, ROWS), jnp.float32),
        q_arrived=per_worker,
        k_arrived=arrived,
        v_arrived=arrived,
        k_free=free,
        v_free=free,
        turn=per_worker,
    )
    out, *rows = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(padded.q.shape, dtype)] + [per_query] * statistics,
        scratch_types=list(scratch),
        grid=(batch, heads, queries // TILE),
        grid_names=("batch", "head", "tile"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        compiler_params=layouts.COMPILER_PARAMS,
    )(inputs)
    return Result.of_statistics(
        crop(out, problem.q.shape), [x[..., : problem.q.shape[1]] for x in rows], not problem.scoring.is_plain
    )


def _load(inputs: Inputs, scratch: Scratch, place: Place) -> None:
    plgpu.set_max_registers(40, action="decrease")
    stages, size = scratch.k.shape[:2]
    first, steps = place.visits.first, place.visits.last - place.visits.first

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        slot = lax.rem(step, stages)
        keys = (place.batch, pl.ds((first + step) * size, size), lax.div(place.head, inputs.share))
        for source, buffer, arrived, free in (
            (inputs.k, scratch.k, scratch.k_arrived, scratch.k_free),
            (inputs.v, scratch.v, scratch.v_arrived, scratch.v_free),
        ):
            pl.when(step >= stages)(functools.partial(plgpu.barrier_wait, free.at[slot]))
            plgpu.copy_gmem_to_smem(source.at[keys], buffer.at[slot], arrived.at[slot])

    @pl.loop(jnp.maximum(steps - stages, 0), steps)
    def _(step: Array) -> None:
        plgpu.barrier_wait(scratch.k_free.at[lax.rem(step, stages)])
        plgpu.barrier_wait(scratch.v_free.at[lax.rem(step, stages)])


def _compute(
    inputs: Inputs, outputs: tuple[Ref, ...], scratch: Scratch, place: Place, scoring: Scoring, entropy: bool
) -> None:
    plgpu.set_max_registers(232, action="increase")
    stages, size = scratch.k.shape[:2]
    batch, head, group, tile, worker, visits = place
    steps, shape, dtype = visits.last - visits.first, (ROWS, size), inputs.q.dtype
    rows, q = pl.ds(tile * TILE + worker * ROWS, ROWS), scratch.q.at[worker]
    plgpu.copy_gmem_to_smem(inputs.q.at[batch, rows, head], q, scratch.q_arrived.at[worker])
    start, end = (layouts.load_vector(ref.at[batch, group, rows], PER_ROW) for ref in (inputs.start, inputs.end))
    plgpu.barrier_wait(scratch.q_arrived.at[worker])

    def take_turn() -> None:  # one warpgroup multiplies while the other takes its softmax
        plgpu.barrier_wait(scratch.turn.at[worker])

    def pass_turn() -> None:
        plgpu.barrier_arrive(scratch.turn.at[lax.rem(worker + 1, WORKERS)])

    def scores(step: Array | int) -> Array:
        slot = lax.rem(step, stages)

        def multiply(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, q, scratch.k.at[slot].transpose((1, 0)))
            pass_turn()
            return plgpu.wgmma_accumulator_load(accumulator, wait_n=0)

        product = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
        plgpu.barrier_arrive(scratch.k_free.at[slot])
        return product

    def weigh(step: Array | int, s: Array, sums: SoftmaxState) -> tuple[Array, Array, SoftmaxState]:
        block = visits.first + step
        if not scoring.is_plain:
            s *= scoring.scale
        if scoring.score_mod is not None:
            keys = (pl.ds(block * size, size), PER_COLUMN)
            indices = inputs.score_mod_indices(place, lax.rem(head, scoring.heads), (rows, PER_ROW), keys)
            s = scoring.score_mod.on_tile(s, *indices)
        if not scoring.is_plain:
            s = softmax.in_base_two(s)

        def hide() -> Array:
            key = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=MATRIX)
            seen = (key >= along(0, start - block * size, shape)) & (key < along(0, end - block * size, shape))
            return jnp.where(seen, s, MASK_VALUE)

        masked = lax.cond(layouts.needs_mask(visits, block), hide, lambda: s)
        p, fade, sums = softmax.step(sums, masked, LOG2_E * scoring.scale if scoring.is_plain else 1.0, entropy)
        return p.astype(dtype), fade, sums

    def accumulate(out: Ref) -> tuple[Array, SoftmaxState]:
        pl.when(worker == WORKERS - 1)(pass_turn)
        plgpu.barrier_wait(scratch.k_arrived.at[0])
        take_turn()
        p, _, sums = weigh(0, scores(0), SoftmaxState.empty(plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), PER_ROW)))

        def advance(step: Array, carry: tuple[Array, SoftmaxState]) -> tuple[Array, SoftmaxState]:
            p, sums = carry
            previous = lax.rem(step - 1, stages)
            plgpu.barrier_wait(scratch.v_arrived.at[previous])
            plgpu.barrier_wait(scratch.k_arrived.at[lax.rem(step, stages)])
            take_turn()
            plgpu.wgmma(out, p, scratch.v.at[previous])
            s = scores(step)
            plgpu.barrier_arrive(scratch.v_free.at[previous])
            p, fade, sums = weigh(step, s, sums)
            out[...] = out[...] * along(0, fade, out.shape)
            return p, sums

        p, sums = lax.fori_loop(1, steps, advance, (p, sums))
        slot = lax.rem(steps - 1, stages)
        plgpu.barrier_wait(scratch.v_arrived.at[slot])
        plgpu.wgmma(out, p, scratch.v.at[slot])
        total = out[...]
        plgpu.barrier_arrive(scratch.v_free.at[slot])
        pl.when(worker == 0)(take_turn)
        return total, sums

    out, sums = pl.run_scoped(accumulate, plgpu.ACC(q.shape, jnp.float32))
    out, *statistics = softmax.finish(sums, out, split=not scoring.is_plain, with_stats=entropy)
    for index, values in enumerate(jax.tree.leaves(statistics)):
        scratch.statistics[worker, index] = values
    q[...] = out.astype(dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(q, outputs[0].at[batch, rows, head])
    for index, target in enumerate(outputs[1:]):
        plgpu.copy_smem_to_gmem(scratch.statistics.at[worker, index], target.at[batch, head, rows])
    plgpu.wait_smem_to_gmem(0)
