"""Times one implementation of attention on one workload."""

from typing import Any

import jax
from jaxtyping import Array

from attnlab.attention import selection
from attnlab.attention.attend import run_attention
from attnlab.attention.backends import Backend, BackendName
from attnlab.attention.doctor.trial import Attend, Inputs, Trial
from attnlab.bench.workloads import Workload
from attnlab.timing import median_seconds
from attnlab.training.compiling import memory_bytes
from attnlab.training.throughput import pair_flops


def backend_of(workload: Workload, requested: BackendName = "auto", per_query: bool = True) -> Backend:
    """Without `per_query`, only each head's mean entropy need be right, as in a training step."""
    inputs, _ = jax.eval_shape(workload.inputs)
    return jax.eval_shape(lambda inputs: selection.choose(requested, workload.call(inputs), per_query), inputs)


def ours(workload: Workload, backend: Backend, entropy: bool = True) -> Attend:
    def attend(inputs: Inputs) -> tuple[Array, Array | None]:
        out, stats = run_attention(workload.call(inputs), backend, entropy)
        return out, stats.entropy if entropy else None

    return attend


class AttentionTrial:
    """Compiles when it is made, and allocates nothing until `run`."""

    def __init__(self, workload: Workload, attend: Attend) -> None:
        self.workload = workload
        self.trial = Trial(workload.call, attend, jax.eval_shape(workload.inputs)[0])

    def run(self) -> dict[str, Any]:
        trial = self.trial
        inputs, d_out = self.workload.inputs()
        try:
            pairs = trial.check(inputs, d_out)
        except AssertionError as error:
            raise AssertionError(f"On {self.workload.name}, {error}") from error
        forward = median_seconds(lambda: trial.forward(inputs), jax.block_until_ready)
        both = median_seconds(lambda: trial.both(inputs, d_out), jax.block_until_ready)
        sizes: Any = trial.both.memory_analysis()
        return {
            "forward_ms": forward * 1e3,
            "both_ms": both * 1e3,
            "tflops": 3.5 * pair_flops(self.workload.heads, self.workload.dim, pairs) / both / 1e12,
            "temporary_mb": sizes.temp_size_in_bytes / 1e6,
            "peak_mb": memory_bytes(trial.both) / 1e6,
        }
