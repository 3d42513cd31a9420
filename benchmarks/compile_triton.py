"""Compiles both passes of the Triton kernels without a GPU. Needs the cuda extra and JAX_PLATFORMS=cpu.

The backward pass is compiled with and without a gradient through the entropy.

python -m benchmarks.compile_triton
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax_triton import triton_lib

import attnlab
from attnlab.attention.backends.triton import Triton
from attnlab.models.positions import AlibiScores
from attnlab.reports.tables import Table

SCORE_MODS: dict[str, Any] = {"plain": None, "alibi": AlibiScores(8), "soft-cap": lambda s, *_: 30 * jnp.tanh(s / 30)}
# The most for a thread block, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def traced(backend: Any, dtype: str, width: int, scores: str) -> jax.stages.Traced:
    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple:
        options = {"pattern": attnlab.Causal(), "backend": backend, "score_mod": SCORE_MODS[scores]}
        attend = functools.partial(attnlab.attend, return_stats=True, **options)
        out, vjp_fn, stats = jax.vjp(attend, q, k, v, has_aux=True)
        through_entropy = jax.grad(lambda *qkv: attend(*qkv)[1].entropy.sum(), (0, 1, 2))(q, k, v)
        return stats, vjp_fn(out), through_entropy

    q, k = (jax.ShapeDtypeStruct((2, 5000, heads, width), dtype) for heads in (8, 2))
    return jax.jit(both_passes).trace(q, k, k)


def triton_rows() -> Iterator[list[Any]]:
    cases = [
        ("bfloat16", 64, "alibi"),
        ("bfloat16", 128, "plain"),
        ("float16", 256, "soft-cap"),
        ("float32", 128, "plain"),
    ]
    for capability, case in itertools.product(SHARED_MEMORY, cases):
        library = triton_lib.triton_kernel_call_lib
        with mock.patch.object(library, "TritonKernel", wraps=library.TritonKernel) as made:
            traced(Triton(compute_capability=capability), *case).lower(lowering_platforms=("cuda",))
        most = max(call.args[3] for call in made.call_args_list)
        yield [
            f"sm_{capability}",
            *case,
            f"{most / 1024:.0f} KB of shared memory",
            str(most <= SHARED_MEMORY[capability]),
        ]


if __name__ == "__main__":
    print(
        Table("Compiled and not run", ["target", "type", "width", "scores", "needs", "fits"], [*triton_rows()]).text()
    )
