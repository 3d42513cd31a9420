"""Runs one check: one backend on the example of one kind of call. As a program, it does so for a parent process."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from attnlab.attention import merged
from attnlab.attention.backends import XLA
from attnlab.attention.backends.base import KernelBackend
from attnlab.attention.devices import current_device
from attnlab.attention.doctor.kinds import ONE_DOCUMENT, PACKED
from attnlab.attention.doctor.trial import Inputs, Trial
from attnlab.attention.doctor.verdicts import Check, Verdict
from attnlab.timing import median_seconds
from attnlab.workers import serve

_TIMING_SECONDS = 0.2
# Tuning the reference's matrix products would take most of the time, and would disturb the timing of other workers.
WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def prepare(check: Check) -> Callable[[], Verdict]:
    """Compiles a check, and returns the function that runs it. Only that function uses the device."""
    kind = check.kind
    backend = cast(KernelBackend, check.backend.bound_to(check.device, XLA))

    def attend(inputs: Inputs, with_stats: bool) -> tuple:
        result = merged.attend_on_device(kind.example(inputs), merged.Kernels(backend), with_stats)
        return (result.out, result.entropy, result.max_logit) if with_stats else (result.out,)

    # A forward kernel has one variant with statistics and one without, and the trial runs each once. The variant that
    # is timed, in `both`, is that of a usual training step, which computes only statistics that need no second pass.
    shapes = kind.shapes(check.device)
    trial = Trial(
        kind.example,
        functools.partial(attend, with_stats=backend.exact_entropy),
        shapes,
        attend_forward=functools.partial(attend, with_stats=not backend.exact_entropy),
        entropy_gradient=kind.entropy_gradient,
        compiler_options=WITHOUT_AUTOTUNING if check.device.platform == "gpu" else None,
    )
    rng = np.random.default_rng(0)
    tensor_shapes: list[Any] = [shapes.q, shapes.k, shapes.v, shapes.out_shape]
    tensors = [rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in tensor_shapes]
    packings = kind.packings(shapes.q.shape[0])

    def measure() -> Verdict:
        q, k, v, d_out = jax.device_put(tensors)
        milliseconds = {}
        for packing, segment_ids in packings.items():
            inputs = Inputs(q, k, v, jax.device_put(segment_ids))
            try:
                trial.check(inputs, d_out)
            except AssertionError as error:
                return Verdict("wrong", str(error).rstrip("."))
            if packing == ONE_DOCUMENT or (packing == PACKED and backend.serves_packed_rows):
                both_passes = functools.partial(trial.both, inputs, d_out)
                milliseconds[packing] = 1e3 * median_seconds(both_passes, jax.block_until_ready, _TIMING_SECONDS)
        return Verdict("passed", milliseconds=milliseconds)

    return measure


def _prepare_for_parent(check: Check | None) -> Callable[[], dict[str, Any] | None]:
    """As `prepare`, but the function returns a dictionary, or None if this process cannot have the device.

    With no check, the function describes the device that this process finds.
    """
    if check is None:
        return lambda: dataclasses.asdict(current_device())
    try:
        if current_device().name != check.device.name:
            return lambda: None
    except RuntimeError:  # the device admits one process, and the parent has it
        return lambda: None
    measure = prepare(check)
    return lambda: dataclasses.asdict(measure())


if __name__ == "__main__":
    serve(_prepare_for_parent)
