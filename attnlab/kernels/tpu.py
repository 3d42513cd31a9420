"""Span attention for TPUs, in Pallas: a forward pass, and a backward pass for the queries and one for the keys.

The grid's last axis walks a tile's blocks, and is as long as the longest such walk. Tensors lie heads first, and
what each query has is a column, since a TPU tiles the last two axes of everything.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.tpu as pltpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from attnlab.kernels import softmax
from attnlab.kernels.blocks import BlockRanges, key_blocks, query_blocks
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result, crop
from attnlab.kernels.softmax import MASK_VALUE, SoftmaxState, per_row

type Ref = Any

LANES, BLOCK = 128, 512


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
    problem: KernelInputs
    blocks: Blocks
    head: Array  # as score_mod counts
    first_key: Array

    def scores(self) -> tuple[Float[Array, "queries keys"], Any]:
        """Masked and in base 2, with the slope of score_mod."""
        (q, start, end, query_positions, k, _, key_positions), scoring = self.blocks, self.problem.scoring
        s, slope = _product(q[...], k[...], 1, 1) * scoring.scale, None
        if (score_mod := scoring.score_mod) is not None:
            where = [jnp.broadcast_to(x, s.shape) for x in (self.head, query_positions[...], key_positions[...])]
            s, slope = jax.jvp(lambda s: score_mod.on_tile(s, *where), (s,), (jnp.ones_like(s),))
        key = self.first_key + lax.broadcasted_iota(jnp.int32, s.shape, 1)
        seen: Bool[Array, "queries keys"] = (key >= start[...]) & (key < end[...])
        return jnp.where(seen, softmax.in_base_two(s), MASK_VALUE), slope

    def gradients(self, d_out: Ref, lse: Ref, *terms: Ref) -> tuple[Array, Array]:
        """The weights, and the gradient of the dot products. After `d_out` comes `Upstream.per_query`."""
        s, slope = self.scores()
        log_p = s - lse[...]
        p = jnp.exp2(log_p)
        dp = _product(d_out[...], self.blocks.v[...], 1, 1)
        ds = softmax.score_gradient(p, log_p, dp, *(term[...] for term in terms)) * self.problem.scoring.scale
        ds = ds if slope is None else jnp.where(p > 0, ds * slope, 0.0)  # a hidden score's slope may be NaN
        return p.astype(d_out.dtype), ds.astype(d_out.dtype)


def forward(problem: KernelInputs, entropy: bool) -> Result:
    walk = Walk(problem, by_query=True)
    split = not problem.scoring.is_plain

    def begin(out: Ref, *sums: Ref) -> None:
        out[...] = jnp.zeros_like(out)
        for ref, value in zip(sums, (softmax.FLOOR, 0.0, 0.0), strict=True):
            ref[...] = jnp.full_like(ref, value)

    def visit(step: Step, _: Sequence[Ref], out: Ref, *refs: Ref) -> None:
        p, fade, sums = softmax.step(SoftmaxState(*(ref[...][:, 0] for ref in refs)), step.scores()[0], 1.0, entropy)
        out[...] = out[...] * per_row(fade, out) + _product(p.astype(problem.v.dtype), step.blocks.v[...], 1, 0)
        for ref, value in zip(refs, sums, strict=True):
            ref[...] = value[:, None]

    def finish(out: Ref, *sums: Ref) -> Sequence[Array]:
        normalised, *statistics = softmax.finish(
            SoftmaxState(*(ref[...][:, 0] for ref in sums)), out[...], split, entropy
        )
        return normalised, *(x[:, None] for x in jax.tree.leaves(statistics))

    wide, column = (walk.dim, problem.q.dtype), (1, jnp.float32)
    out, *columns = walk.run(
        visit, [wide] + [column] * (2 + split + entropy), [walk.dim, 1, 1, 1], begin=begin, finish=finish
    )
    return Result.of_statistics(
        crop(out.swapaxes(1, 2), problem.q.shape), [x[..., : problem.q.shape[1], 0] for x in columns], split
    )


def backward(problem: KernelInputs, upstream: Cotangents) -> Gradients:
    def add_dq(step: Step, per_query: Sequence[Ref], dq: Ref) -> None:
        dq[...] += _product(step.gradients(*per_query)[1], step.blocks.k[...], 1, 0)

    def add_dk_and_dv(step: Step, per_query: Sequence[Ref], dk: Ref, dv: Ref) -> None:
        d_out = per_query[0]
        p, ds = step.gradients(*per_query)
        dk[...] += _product(ds, step.blocks.q[...], 0, 0)
        dv[...] += _product(p, d_out[...], 0, 0)

    by_query, by_key = Walk(problem, by_query=True), Walk(problem, by_query=False)
    upstream = upstream.padded(by_query.queries, LANES)
    extra = [upstream.d_out.swapaxes(1, 2), *(x[..., None] for x in upstream.per_query)]
    wide = by_query.dim, problem.q.dtype
    [dq] = by_query.run(add_dq, [wide], [by_query.dim], extra)
    dk, dv = by_key.run(add_dk_and_dv, [wide] * 2, [by_key.dim] * 2, extra)
    return Gradients(
        *(crop(x.swapaxes(1, 2), like.shape) for x, like in ((dq, problem.q), (dk, problem.k), (dv, problem.v)))
    )


def _zero(*sums: Ref) -> None:
    for ref in sums:
        ref[...] = jnp.zeros_like(ref)


class Walk:
    """A grid in which each tile of queries visits its key blocks, or each tile of keys its query blocks."""

    def __init__(self, problem: KernelInputs, by_query: bool) -> None:
        self.queries, self.keys = (
            min(BLOCK, math.ceil(n / LANES) * LANES) for n in (problem.q.shape[1], problem.k.shape[1])
        )
        self.problem = problem = problem.padded(self.queries, self.keys, LANES)
        self.by_query, self.dim, self.share = by_query, problem.q.shape[3], problem.q.shape[2] // problem.k.shape[2]
        spans = problem.start, problem.end
        self.visits: BlockRanges = (
            key_blocks(*spans, self.queries, self.keys)
            if by_query
            else query_blocks(*spans, problem.k.shape[1], self.keys, self.queries)
        )

    def locate(self, batch: Array, head: Array, tile: Array, step: Array, first: Ref, last: Ref, *_: Ref) -> tuple:
        """The query head, span group, query block and key block of a step, and whether it has work.

        A step without work stays on the block before it, which is then not fetched again.
        """
        groups, tiles = self.visits.first.shape[1:]
        if not self.by_query:
            head, step = head * self.share + lax.rem(step, self.share), lax.div(step, self.share)
        group = lax.div(head, self.problem.q.shape[2] // groups)
        entry = (batch * groups + group) * tiles + tile
        block = jnp.maximum(jnp.minimum(first[entry] + step, last[entry] - 1), 0)
        return head, group, *((tile, block) if self.by_query else (block, tile)), first[entry] + step < last[entry]

    def run(
        self,
        visit: Callable[..., None],
        outputs: Sequence[tuple[int, Any]],
        sum_widths: Sequence[int],
        per_query: Sequence[Array] = (),
        begin: Callable[..., None] = _zero,
        finish: Callable[..., Sequence[Array]] = lambda *sums: [ref[...] for ref in sums],
    ) -> list[Array]:
        """`visit(step, per_query, *sums)` adds to a tile's float32 sums. `outputs` are widths and types."""
        problem, rows = self.problem, self.queries if self.by_query else self.keys
        batch, length, heads, _ = (problem.q if self.by_query else problem.k).shape
        steps = jnp.maximum((self.visits.last - self.visits.first).max(), 1) * (1 if self.by_query else self.share)

        def kernel(first: Ref, last: Ref, first_head: Ref, blocks: Blocks, extra: Sequence[Ref], *refs: Ref) -> None:
            results, sums, index = refs[: len(outputs)], refs[len(outputs) :], [*map(pl.program_id, range(4))]
            head, _, _, key_block, has_work = self.locate(*index, first, last)  # type: ignore[call-arg, misc]
            step = Step(problem, blocks, first_head[0] + lax.rem(head, problem.scoring.heads), key_block * self.keys)
            pl.when(index[3] == 0)(lambda: begin(*sums))
            pl.when(has_work)(lambda: visit(step, extra, *sums))

            @pl.when(index[3] == pl.num_programs(3) - 1)
            def store() -> None:
                for ref, value in zip(results, finish(*sums), strict=True):
                    ref[...] = value.astype(ref.dtype)

        def spec(shape: tuple[int, int], choose: Callable[..., tuple]) -> pl.BlockSpec:
            return pl.BlockSpec((None, None, *shape), lambda *index: (index[0], *choose(*self.locate(*index)[:4])))

        of_query = functools.partial(spec, choose=lambda head, group, queries, keys: (head, queries, 0))
        span = spec((self.queries, 1), lambda head, group, queries, keys: (group, queries, 0))
        key = spec((self.keys, self.dim), lambda head, group, queries, keys: (lax.div(head, self.share), keys, 0))
        key_position = spec((1, self.keys), lambda head, group, queries, keys: (group, 0, keys))
        q, k, v = (x.swapaxes(1, 2) for x in (problem.q, problem.k, problem.v))
        columns = (x[..., None] for x in (problem.start, problem.end, problem.query_positions))
        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(batch, heads, length // rows, steps),
            in_specs=[
                Blocks(of_query((self.queries, self.dim)), span, span, span, key, key, key_position),
                [of_query((self.queries, x.shape[3])) for x in per_query],
            ],
            out_specs=[pl.BlockSpec((None, None, rows, width), lambda *index: (*index[:3], 0)) for width, _ in outputs],
            scratch_shapes=[pltpu.VMEM((rows, width), jnp.float32) for width in sum_widths],
        )
        return pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct((batch, heads, length, width), dtype) for width, dtype in outputs],
            grid_spec=grid,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
        )(
            self.visits.first.ravel(),
            self.visits.last.ravel(),
            jnp.full(1, problem.scoring.first_head, jnp.int32),
            Blocks(q, *columns, k, v, problem.key_positions[:, :, None]),  # type: ignore[call-arg]
            list(per_query),
        )


def _product(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), precision, preferred_element_type=jnp.float32)
