"""Span attention for NVIDIA GPUs from Ampere on, in Triton, through jax-triton."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
from jaxtyping import Array

from attnlab.kernels import softmax
from attnlab.kernels.blocks import BlockRanges, key_blocks, query_blocks
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result, crop
from attnlab.kernels.scoring import ScoreMod
from attnlab.kernels.softmax import SoftmaxState
from attnlab.kernels.triton import programs
from attnlab.kernels.triton.translation import translate

_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
_VECTOR, _MATRIX = jax.ShapeDtypeStruct((2,), jnp.float32), jax.ShapeDtypeStruct((2, 2), jnp.float32)
_BLACKWELL_PTX = {100: 87, 103: 88, 120: 87, 121: 88}  # by compute capability


class Tiles(NamedTuple):
    """They fit the 99 KB of shared memory that RTX cards have."""

    tile: int
    block: int
    warps: int

    @classmethod
    def choose(cls, problem: KernelInputs, forward: bool) -> "Tiles":
        if _width(problem) * problem.q.dtype.itemsize > 256:
            return cls(32, 16 if _width(problem) * problem.q.dtype.itemsize > 512 else 32, 4)
        if forward:
            return cls(128, 64, 8 if _width(problem) > 64 else 4)
        return cls(64, 32 if _width(problem) * problem.q.dtype.itemsize > 128 else 64, 4)


@dataclasses.dataclass(frozen=True)
class Triton:
    compute_capability: int  # such as 80

    def forward(self, problem: KernelInputs, entropy: bool) -> Result:
        def step(peak: Array, total: Array, moment: Array, scores: Array) -> list[Array]:
            return jax.tree.leaves(softmax.step(SoftmaxState(peak, total, moment), scores, 1.0, entropy))

        def finish(peak: Array, total: Array, moment: Array, out: Array) -> tuple:
            return softmax.finish(SoftmaxState(peak, total, moment), out, split, entropy)

        split = not problem.scoring.is_plain
        tiles = Tiles.choose(problem, forward=True)
        padded = problem.padded(tiles.tile, tiles.block, _width(problem))
        per_query = jax.ShapeDtypeStruct(padded.q.swapaxes(1, 2).shape[:3], jnp.float32)
        functions = {
            "STEP": translate(step, *[_VECTOR] * 3, _MATRIX),
            "FINISH": translate(finish, *[_VECTOR] * 3, _MATRIX),
        }
        visits = key_blocks(padded.start, padded.end, tiles.tile, tiles.block)
        outputs = [padded.q, per_query.update(shape=(1 + split + entropy, *per_query.shape)), per_query]
        out, lse, bits = self._launch(programs.forward, padded, tiles, visits, (), outputs, functions)
        return Result.of_statistics(
            crop(out, problem.q.shape), [x[..., : problem.q.shape[1]] for x in (*lse, bits)], split
        )

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients:
        tile, block, _ = tiles = Tiles.choose(problem, forward=False)
        padded = problem.padded(tile, tile, _width(problem))
        upstream = upstream.padded(tile, _width(problem))
        extra = upstream.d_out, upstream.per_query
        terms = [_SCALAR] * len(upstream.per_query[1:])
        functions = {"GRADIENT": translate(softmax.score_gradient, _SCALAR, _SCALAR, _SCALAR, *terms)}
        by_query = key_blocks(padded.start, padded.end, tile, block)
        by_key = query_blocks(padded.start, padded.end, padded.k.shape[1], tile, block)
        [dq] = self._launch(programs.backward_queries, padded, tiles, by_query, extra, [padded.q], functions)
        dk, dv = self._launch(programs.backward_keys, padded, tiles, by_key, extra, [padded.k, padded.v], functions)
        return Gradients(crop(dq, problem.q.shape), crop(dk, problem.k.shape), crop(dv, problem.v.shape))

    def _launch(
        self,
        program: Any,
        problem: KernelInputs,
        tiles: Tiles,
        visits: BlockRanges,
        extra: tuple,
        like: list,
        functions: dict,
    ) -> list[Array]:
        """A program for each tile of each head of the first output."""
        (batch, length, heads, _), scoring = like[0].shape, problem.scoring
        whole_first = jnp.clip(visits.whole_first, visits.first, visits.last)
        runs = jnp.stack(
            [visits.first, whole_first, jnp.clip(visits.whole_last, whole_first, visits.last), visits.last], -1
        )
        positions = problem.query_positions, problem.key_positions, jnp.full(1, scoring.first_head, jnp.int32)
        (_, queries, query_heads, dim), (_, keys, kv_heads, _) = problem.q.shape, problem.k.shape
        return jax_triton.triton_call(
            *(problem.q, problem.k, problem.v, (problem.start, problem.end, *positions), runs, *extra),
            kernel=program,
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
            grid=(length // tiles.tile, heads, batch),
            num_warps=tiles.warps,
            num_stages=2,
            backend_options={"enable_fp_fusion": True, "ptx_version": ptx_version(self.compute_capability)},
            compute_capability=self.compute_capability,
            SIZES=(queries, keys, query_heads, kv_heads, problem.start.shape[1], dim),
            SCORING=(scoring.scale, scoring.heads),
            MODIFY=scoring.score_mod and translate_score_mod(scoring.score_mod),
            TILE=tiles.tile,
            BLOCK=tiles.block,
            **functions,
        )


def ptx_version(compute_capability: int) -> int | None:
    """A PTX version for that GPU which older CUDA toolkits read too. None leaves the choice to Triton.

    Triton would write the newest that its own `ptxas` reads. But JAX assembles it with the first `ptxas` on the PATH,
    which may be older.
    """
    return 80 if compute_capability <= 90 else _BLACKWELL_PTX.get(compute_capability)


def translate_score_mod(score_mod: ScoreMod) -> Any:
    """A Triton function that gives the new score and its slope."""

    def with_slope(score: Array, *where: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda score: score_mod.on_tile(score, *where), (score,), (jnp.float32(1),))

    return translate(with_slope, _SCALAR, *[jax.ShapeDtypeStruct((), jnp.int32)] * 3)


def _width(problem: KernelInputs) -> int:
    return max(1 << (problem.q.shape[3] - 1).bit_length(), 16)
