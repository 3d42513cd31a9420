"""Span attention for NVIDIA GPUs from Ampere on, in Triton, through jax-triton.

This file pads the inputs, translates the softmax and the scoring to Triton, and launches the programs.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
from jaxtyping import Array, Int
from triton import next_power_of_2

from attnlab.kernels import softmax
from attnlab.kernels.blocks import BlockRanges, key_blocks, query_blocks
from attnlab.kernels.dropout import Dropout
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result
from attnlab.kernels.scoring import ScoreMod, Scoring
from attnlab.kernels.softmax import SoftmaxState
from attnlab.kernels.triton import programs
from attnlab.kernels.triton.translation import translate

# Example arguments to trace a function with. Its translation serves tiles of any size.
_INDEX = jax.ShapeDtypeStruct((), jnp.int32)
_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
_MATRIX = jax.ShapeDtypeStruct((2, 2), jnp.float32)
_STATE = [jax.ShapeDtypeStruct((2,), jnp.float32)] * len(SoftmaxState._fields)

_BLACKWELL_PTX = {100: 87, 103: 88, 120: 87, 121: 88}  # by compute capability


class Blocks(NamedTuple):
    """The size of a program's work. Every choice fits the 99 KB of shared memory that RTX cards have."""

    own: int  # the rows that a program owns: queries, or keys in the backward pass for the keys
    visited: int  # the rows of the other side that it reads in one step
    warps: int

    @classmethod
    def choose(cls, inputs: KernelInputs, forward: bool) -> "Blocks":
        width = max(_padded_width(inputs.k), _padded_width(inputs.v))
        row_bytes = width * inputs.q.dtype.itemsize
        if row_bytes > 256:
            return cls(own=32, visited=16 if row_bytes > 512 else 32, warps=4)
        if forward:
            return cls(own=128, visited=64, warps=8 if width > 64 else 4)
        return cls(own=64, visited=32 if row_bytes > 128 else 64, warps=4)


@dataclasses.dataclass(frozen=True)
class Triton:
    compute_capability: int  # such as 80

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        split = not inputs.scoring.is_plain

        def step(scores: Array, *state: Array) -> tuple:
            return softmax.step(SoftmaxState(*state), scores, 1.0, with_stats)

        def finish(out: Array, *state: Array) -> Result:
            return softmax.finish(SoftmaxState(*state), out, split, with_stats)

        blocks = Blocks.choose(inputs, forward=True)
        padded = inputs.padded(blocks.own, blocks.visited, _padded_width(inputs.k), _padded_width(inputs.v))
        batch, queries, heads, _ = padded.q.shape
        out, lse_parts, other_statistics = self._launch(
            programs.forward,
            padded,
            blocks,
            key_blocks(padded.start, padded.end, blocks.own, blocks.visited),
            outputs=[
                jax.ShapeDtypeStruct(padded.out_shape, padded.q.dtype),
                jax.ShapeDtypeStruct((2 if split else 1, batch, heads, queries), jnp.float32),
                jax.ShapeDtypeStruct((2 if with_stats else 1, batch, heads, queries), jnp.float32),
            ],
            LSE_PARTS=2 if split else 1,
            STEP=translate(step, _MATRIX, *_STATE),
            FINISH=translate(finish, _MATRIX, *_STATE),
        )
        return Result.of_statistics(out, [*lse_parts, *other_statistics], split).cropped_to(inputs)

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        def backward_step(log_p: Array, dp: Array, factor: Array, *terms: Array) -> tuple[Array, Array]:
            return softmax.backward_step(log_p, dp, None if inputs.scoring.dropout is None else factor, *terms)

        blocks = Blocks.choose(inputs, forward=False)
        padded = inputs.padded(blocks.own, blocks.own, _padded_width(inputs.k), _padded_width(inputs.v))
        cotangents = cotangents.padded(blocks.own, _padded_width(inputs.v))
        terms = [_SCALAR] * (1 if cotangents.d_entropy is None else 2)
        operands = cotangents.d_out, cotangents.per_query
        functions = {
            "BACKWARD_STEP": translate(backward_step, _SCALAR, _SCALAR, _SCALAR, *terms),
            "THROUGH_SCORE_MOD": translate(softmax.through_score_mod, _SCALAR, _SCALAR),
        }
        by_query = key_blocks(padded.start, padded.end, blocks.own, blocks.visited)
        by_key = query_blocks(padded.start, padded.end, padded.k.shape[1], blocks.own, blocks.visited)
        [dq] = self._launch(programs.backward_queries, padded, blocks, by_query, [padded.q], operands, **functions)
        dk, dv = self._launch(
            programs.backward_keys, padded, blocks, by_key, [padded.k, padded.v], operands, **functions
        )
        return Gradients(dq, dk, dv).cropped_to(inputs)

    def _launch(
        self,
        program: Any,
        inputs: KernelInputs,
        blocks: Blocks,
        ranges: BlockRanges,
        outputs: list,
        operands: tuple = (),
        **constants: Any,
    ) -> list:
        """Runs the program once for each block of rows of each head of the first output.

        Args:
            outputs: anything with the shapes and types of the outputs.
            operands: the arrays that only this program takes.
            **constants: the compile-time arguments that only this program takes.
        """
        scoring = inputs.scoring
        batch, length, heads, _ = outputs[0].shape
        return jax_triton.triton_call(
            inputs.q,
            inputs.k,
            inputs.v,
            (inputs.start, inputs.end),
            (inputs.query_positions, inputs.key_positions, _scalars(scoring)),
            _run_bounds(ranges),
            *operands,
            kernel=program,
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            grid=(length // blocks.own, heads, batch),
            num_warps=blocks.warps,
            num_stages=2,
            backend_options={"enable_fp_fusion": True, "ptx_version": ptx_version(self.compute_capability)},
            compute_capability=self.compute_capability,
            CONFIG=_config(inputs, blocks),
            SCORE_MOD=scoring.score_mod and _translate_score_mod(scoring.score_mod),
            DROPOUT=scoring.dropout and _translate_dropout(scoring.dropout),
            **constants,
        )


def ptx_version(compute_capability: int) -> int | None:
    """A PTX version for that GPU which older CUDA toolkits read too. None leaves the choice to Triton.

    Triton would write the newest that its own `ptxas` reads. But JAX assembles it with the first `ptxas` on the PATH,
    which may be older.
    """
    return 80 if compute_capability <= 90 else _BLACKWELL_PTX.get(compute_capability)


def _config(inputs: KernelInputs, blocks: Blocks) -> programs.Config:
    _, queries, heads, dim = inputs.q.shape
    _, keys, kv_heads, value_dim = inputs.v.shape
    dropout = inputs.scoring.dropout
    return programs.Config(
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        groups=inputs.start.shape[1],
        dim=dim,
        value_dim=value_dim,
        own_rows=blocks.own,
        visited_rows=blocks.visited,
        scale=inputs.scoring.scale,
        scoring_heads=inputs.scoring.heads,
        dropout_counts_rows=dropout is not None and dropout.counts_rows,
    )


def _scalars(scoring: Scoring) -> Int[Array, "3"]:
    """The first head, the first batch row, and the bits of the dropout seed."""
    seed = 0 if scoring.dropout is None else jax.lax.bitcast_convert_type(scoring.dropout.seed, jnp.int32)
    return jnp.array([scoring.first_head, scoring.first_batch, seed], jnp.int32)


def _run_bounds(ranges: BlockRanges) -> Int[Array, "batch groups blocks 4"]:
    """The four bounds, in ascending order, of a program's three runs of blocks: masked, whole, and masked."""
    whole_first = jnp.clip(ranges.whole_first, ranges.first, ranges.last)
    whole_last = jnp.clip(ranges.whole_last, whole_first, ranges.last)
    return jnp.stack([ranges.first, whole_first, whole_last, ranges.last], axis=-1)


def _translate_score_mod(score_mod: ScoreMod) -> Any:
    """A Triton function of (score, head, query, key) that gives the new score and its slope."""

    def with_slope(score: Array, *indices: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda score: score_mod.on_tile(score, *indices), (score,), (jnp.float32(1),))

    return translate(with_slope, _SCALAR, _INDEX, _INDEX, _INDEX)


def _translate_dropout(dropout: Dropout) -> Any:
    """A Triton function of (seed, batch, head, query, key) that gives the factor of a weight."""

    def factor(seed: Array, *indices: Array) -> Array:
        return dataclasses.replace(dropout, seed=seed.astype(jnp.uint32)).factor(*indices)

    return translate(factor, _INDEX, _INDEX, _INDEX, _INDEX, _INDEX)


def _padded_width(x: Array) -> int:
    """Triton's tiles have sides that are powers of 2, and its matrix product needs at least 16."""
    return max(next_power_of_2(x.shape[3]), 16)
