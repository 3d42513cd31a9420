"""Compiles both passes of the Triton kernels without a GPU. Needs the cuda extra and JAX_PLATFORMS=cpu.

The backward pass is compiled with and without a gradient through the entropy.

python -m benchmarks.compile_triton
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax_triton import triton_lib

import attnlab
from attnlab.attention.backends.triton import Triton
from attnlab.models.positions import AlibiScores
from attnlab.reports.tables import Table

SCORE_MODS: dict[str, Any] = {"plain": None, "alibi": AlibiScores(8), "soft-cap": lambda s, *_: 30 * jnp.tanh(s / 30)}
_SHARED_MEMORY_ARGUMENT = 3  # its place among the arguments of jaxlib's TritonKernel
# The most shared memory that a thread block may have, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


class Case(NamedTuple):
    dtype: str
    width: int
    value_width: int
    scores: str  # a key of SCORE_MODS
    dropout_rate: float = 0.0


CASES = [
    Case("bfloat16", 64, 64, "alibi"),
    Case("bfloat16", 128, 128, "plain"),
    Case("float16", 256, 256, "soft-cap"),
    Case("float32", 128, 128, "plain"),
    Case("bfloat16", 192, 128, "plain"),
    Case("bfloat16", 128, 128, "plain", dropout_rate=0.1),
]


def traced(backend: Triton, case: Case) -> jax.stages.Traced:
    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple:
        attend = functools.partial(
            attnlab.attend,
            pattern=attnlab.Causal(),
            backend=backend,
            return_stats=True,
            score_mod=SCORE_MODS[case.scores],
            dropout_rate=case.dropout_rate,
            dropout_key=jax.random.key(0),
        )
        out, vjp_fn, stats = jax.vjp(attend, q, k, v, has_aux=True)
        through_entropy = jax.grad(lambda *qkv: attend(*qkv)[1].entropy.sum(), (0, 1, 2))(q, k, v)
        return stats, vjp_fn(out), through_entropy

    q = jax.ShapeDtypeStruct((2, 5000, 8, case.width), case.dtype)
    k = jax.ShapeDtypeStruct((2, 5000, 2, case.width), case.dtype)
    v = jax.ShapeDtypeStruct((2, 5000, 2, case.value_width), case.dtype)
    return jax.jit(both_passes).trace(q, k, v)


def triton_rows() -> Iterator[list[Any]]:
    for capability, case in itertools.product(SHARED_MEMORY, CASES):
        library = triton_lib.triton_kernel_call_lib
        with mock.patch.object(library, "TritonKernel", wraps=library.TritonKernel) as made:
            traced(Triton(compute_capability=capability), case).lower(lowering_platforms=("cuda",))
        most = max(call.args[_SHARED_MEMORY_ARGUMENT] for call in made.call_args_list)
        yield [
            f"sm_{capability}",
            *case,
            f"{most / 1024:.0f} KB of shared memory",
            str(most <= SHARED_MEMORY[capability]),
        ]


if __name__ == "__main__":
    header = ["target", "type", "width", "value width", "scores", "dropout", "needs", "fits"]
    print(Table("Compiled and not run", header, list(triton_rows())).text())
