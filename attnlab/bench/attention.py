"""Times one implementation of attention on one workload."""

from typing import Any

import jax
from jaxtyping import Array

from attnlab.attention import selection
from attnlab.attention.backends import Backend, BackendName
from attnlab.attention.doctor.trial import Attend, Inputs, Trial
from attnlab.attention.running import run_attention
from attnlab.bench.workloads import Workload
from attnlab.timing import median_seconds
from attnlab.training.compiling import memory_bytes
from attnlab.training.throughput import pair_flops

_BOTH_PASSES = 3.5  # in forward passes: the forward pass has two matmuls, and the backward pass five


def backend_of(workload: Workload, requested: BackendName = "auto", per_query: bool = True) -> Backend:
    """The backend that serves a workload. Without `per_query`, each head's mean entropy suffices, as in training."""
    inputs, _ = jax.eval_shape(workload.inputs)
    return jax.eval_shape(
        lambda inputs: selection.choose(requested, workload.attention_inputs(inputs), per_query), inputs
    )


def ours(workload: Workload, backend: Backend, entropy: bool = True) -> Attend:
    """attnlab's attention on that backend, in the form in which peers are timed too."""

    def attend(inputs: Inputs) -> tuple[Array, Array | None]:
        out, stats = run_attention(workload.attention_inputs(inputs), backend, entropy)
        return out, stats.entropy if entropy else None

    return attend


class AttentionTrial:
    """Checks and times one implementation. It compiles when it is made, and allocates nothing until `run`."""

    def __init__(self, workload: Workload, attend: Attend) -> None:
        self.workload = workload
        input_shapes, _ = jax.eval_shape(workload.inputs)
        self.trial = Trial(workload.attention_inputs, attend, input_shapes)

    def run(self) -> dict[str, Any]:
        trial = self.trial
        inputs, d_out = self.workload.inputs()
        try:
            pairs = trial.check(inputs, d_out)
        except AssertionError as error:
            raise AssertionError(f"On {self.workload.name}, {error}") from error
        forward_seconds = median_seconds(lambda: trial.forward(inputs), jax.block_until_ready)
        both_seconds = median_seconds(lambda: trial.both(inputs, d_out), jax.block_until_ready)
        flops = _BOTH_PASSES * pair_flops(self.workload.heads, self.workload.dim, pairs)
        memory: Any = trial.both.memory_analysis()
        return {
            "forward_ms": forward_seconds * 1e3,
            "both_ms": both_seconds * 1e3,
            "tflops": flops / both_seconds / 1e12,
            "temporary_mb": memory.temp_size_in_bytes / 1e6,
            "peak_mb": memory_bytes(trial.both) / 1e6,
        }
