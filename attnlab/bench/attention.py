"""Times one implementation of attention on one workload."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from attnlab.attention import backends, reference
from attnlab.attention.attend import evaluate
from attnlab.attention.backends import Backend
from attnlab.attention.call import Call
from attnlab.attention.merged import Kernel
from attnlab.bench.timing import median_seconds
from attnlab.bench.workloads import Inputs, Workload
from attnlab.testing import require_close
from attnlab.training.compiling import memory_bytes
from attnlab.training.throughput import pair_flops

type Attend = Callable[[Inputs], tuple[Array, Array | None]]  # gives the output, and the entropy if it has any

CHECKED_QUERIES = 96


def ours(workload: Workload, backend: Backend | Kernel = "auto", entropy: bool = True) -> Attend:
    def attend(inputs: Inputs) -> tuple[Array, Array | None]:
        call = workload.call(inputs)
        out, stats = evaluate(call, backends.choose(backend, call, entropy), entropy)
        return out, stats.entropy if entropy else None

    return attend


class AttentionTrial:
    """Compiles when it is made, and allocates nothing until `run`."""

    def __init__(self, workload: Workload, attend: Attend) -> None:
        self.workload, (inputs, d_out) = workload, jax.eval_shape(workload.inputs)
        rows = np.random.default_rng(0).integers(d_out.shape[1], size=CHECKED_QUERIES)
        self.rows = np.unique([0, *rows, d_out.shape[1] - 1])

        def truth(inputs: Inputs) -> tuple[Array, Array]:
            result = reference.attend(_only_queries(workload.call(inputs), self.rows))
            return result.out, result.entropy

        def both_on_rows(inputs: Inputs, d_out: Array) -> tuple:
            return _both_passes(truth, inputs, d_out[:, self.rows]), workload.call(inputs).visible()

        self.forward = jax.jit(attend).lower(inputs).compile()
        self.both = jax.jit(functools.partial(_both_passes, attend)).lower(inputs, d_out).compile()
        self.truth = jax.jit(both_on_rows).lower(inputs, d_out).compile()

    def run(self) -> dict[str, Any]:
        inputs, d_out = self.workload.inputs()
        pairs = self._check(inputs, d_out)
        forward = median_seconds(lambda: self.forward(inputs), jax.block_until_ready)
        both = median_seconds(lambda: self.both(inputs, d_out), jax.block_until_ready)
        sizes: Any = self.both.memory_analysis()
        return {
            "forward_ms": forward * 1e3,
            "both_ms": both * 1e3,
            "tflops": 3.5 * pair_flops(self.workload.heads, self.workload.dim, pairs) / both / 1e12,
            "temporary_mb": sizes.temp_size_in_bytes / 1e6,
            "peak_mb": memory_bytes(self.both) / 1e6,
        }

    def _check(self, inputs: Inputs, d_out: Array) -> float:
        """The full matrix may not fit, so only some queries get a gradient, and the reference runs on those alone.

        Returns the number of visible pairs.
        """
        (out, entropy, *gradients), visible = self.truth(inputs, d_out)
        tolerance = 1e-4 if d_out.dtype == jnp.float32 else 1e-2
        found = self.both(inputs, jnp.zeros_like(d_out).at[:, self.rows].set(d_out[:, self.rows]))
        compared = {
            "output": (found[0][:, self.rows], out),
            "forward output": (self.forward(inputs)[0][:, self.rows], out),
            **({} if found[1] is None else {"entropy": (found[1][..., self.rows], entropy)}),
            "dq": (found[2][:, self.rows], gradients[0][:, self.rows]),
            "dk": (found[3], gradients[1]),
            "dv": (found[4], gradients[2]),
        }
        for name, pair in compared.items():
            require_close(*pair, tolerance, f"On {self.workload.name}, the {name} differs from the reference's")
        return float(np.asarray(visible).sum(dtype=np.int64))


def _both_passes(attend: Attend, inputs: Inputs, d_out: Array) -> tuple:
    """The output, the entropy, dq, dk and dv."""
    out, pull, entropy = jax.vjp(lambda q, k, v: attend(Inputs(q, k, v, inputs.segment_ids)), *inputs[:3], has_aux=True)
    return out, entropy, *pull(d_out)


def _only_queries(call: Call, rows: Int[np.ndarray, "rows"]) -> Call:
    def pick(x: Any) -> Array:
        return x[:, rows]

    parts = tuple(dataclasses.replace(part, start=pick(part.start), end=pick(part.end)) for part in call.parts)
    return dataclasses.replace(call, q=pick(call.q), queries=jax.tree.map(pick, call.queries), parts=parts)
