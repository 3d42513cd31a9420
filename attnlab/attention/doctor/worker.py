"""One check: a backend on the example of one kind of call. As a program, it serves one for another process."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from attnlab.attention.backends import XLA
from attnlab.attention.devices import current_device
from attnlab.attention.doctor.kinds import FRAGMENTED, PACKED
from attnlab.attention.doctor.trial import Inputs, Trial
from attnlab.attention.doctor.verdicts import Check, Verdict
from attnlab.timing import median_seconds
from attnlab.workers import serve

_TIMING_SECONDS = 0.2
# Tuning the reference's matrix products would take most of the time, and would disturb the timing of other workers.
WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def prepare(check: Check) -> Callable[[], Verdict]:
    """Compiles, and gives a function that uses the device."""
    kind, backend = check.kind, check.backend.bound_to(check.device, XLA)

    def attend(inputs: Inputs) -> tuple[Array, Array]:
        result = backend.attend(kind.call(inputs), entropy=True)
        return result.out, result.entropy

    shapes = kind.shapes(check.device)
    options = WITHOUT_AUTOTUNING if check.device.platform == "gpu" else None
    trial = Trial(
        kind.call,
        attend,
        shapes,
        entropy_in_both=backend.exact_entropy,
        entropy_gradient=kind.entropy_gradient,
        compiler_options=options,
    )
    rng = np.random.default_rng(0)
    tensors = [
        rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in (shapes.q, shapes.k, shapes.v, shapes.q)
    ]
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
            if packing != FRAGMENTED and (packing != PACKED or backend.serves_packed_rows):
                both_passes = functools.partial(trial.both, inputs, d_out)
                milliseconds[packing] = 1e3 * median_seconds(both_passes, jax.block_until_ready, _TIMING_SECONDS)
        return Verdict("passed", milliseconds=milliseconds)

    return measure


def _prepare_for_parent(check: Check | None) -> Callable[[], dict[str, Any] | None]:
    """With no check, it tells which device it found. It answers None if the device is not to be had."""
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
