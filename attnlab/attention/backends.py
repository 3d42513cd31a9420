"""Chooses a backend for a call, and runs it."""

import dataclasses
import functools
import importlib.util
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from attnlab.attention import cudnn, devices, reference
from attnlab.attention.call import Call
from attnlab.attention.context.ring import Ring
from attnlab.attention.distributed import Split
from attnlab.attention.folding import Folding
from attnlab.attention.merged import Kernel, attend_parts
from attnlab.errors import InputError, suggest
from attnlab.kernels import top_k, xla
from attnlab.kernels.problem import Problem, Result, Upstream
from attnlab.kernels.scoring import Scoring

Backend = Literal["auto", "pallas", "triton", "cudnn", "xla", "reference"]

MAX_ELEMENTS = 2**31 - 1  # in q or k on one device, so that no 32-bit offset wraps
_MAX_GRID = 2**16 - 1
_FUSED: tuple[Backend, ...] = ("pallas", "cudnn", "triton")  # in the order in which `auto` tries them


def choose(backend: Backend | Kernel, call: Call, statistics: bool = True) -> Backend | Kernel:
    """The fastest backend that is right for the call, or the named one if it can serve."""
    if not isinstance(backend, str):  # a kernel configuration that is on trial
        return backend
    if backend not in get_args(Backend):
        raise InputError(f"There is no backend {backend!r}. {suggest(backend, get_args(Backend))}")
    device = devices.device_of(call.q)
    if backend == "auto":
        usable = (name for name in _FUSED if not _wrong_device(name, device) and call.q.dtype.itemsize == 2)
        return next((name for name in usable if not _obstacle(name, call, device, statistics)), "xla")
    if backend in _FUSED:
        # A function that is traced on a CPU may yet be lowered for an accelerator, or interpreted.
        if device.device_kind != "cpu" or not isinstance(call.q, jax.core.Tracer):
            require_device(backend, device)
        if obstacle := _obstacle(backend, call, device, statistics):
            raise InputError(f"The {backend} backend {obstacle}. Use the backend 'auto' or 'xla'.")
    return backend


def run(backend: Backend | Kernel, entropy: bool, call: Call) -> Result:
    """On one device's share of a call."""
    if max(call.q.size, call.k.size) > MAX_ELEMENTS:
        raise InputError(f"q {call.q.shape} or k {call.k.shape} has over {MAX_ELEMENTS:,} elements on one device.")
    if backend == "reference":
        return reference.attend(call)
    if backend == "cudnn":
        return cudnn.attend(call)
    if call.keep is not None:
        return top_k.attend(Folding(call, call.parts[0]).problem(), call.keep)
    kernel = _kernel(backend, devices.is_tpu(devices.device_of(call.q))) if isinstance(backend, str) else backend
    return attend_parts(tuple(Ring(kernel, part.ring) if part.ring else kernel for part in call.parts), entropy, call)


def require_device(backend: Backend, device: Any) -> None:
    if needed := _wrong_device(backend, device):
        raise InputError(f"The {backend} backend needs {needed}, not {device.device_kind!r}. Use the backend 'auto'.")


def _wrong_device(backend: Backend, device: Any) -> str | None:
    if backend == "pallas" and not (devices.is_hopper(device) or devices.is_tpu(device)):
        return "an H100, an H200 or a TPU"
    if backend in ("triton", "cudnn") and not devices.is_ampere_or_later(device):
        return "an NVIDIA GPU from Ampere on"
    return None


def _kernel(backend: Backend, on_tpu: bool) -> Kernel:
    """Pallas and Triton are slow to import."""
    if backend == "xla":
        return xla
    if backend == "triton":
        return importlib.import_module("attnlab.kernels.triton").Triton()
    if on_tpu:
        return importlib.import_module("attnlab.kernels.tpu")  # type: ignore[return-value]
    return importlib.import_module("attnlab.kernels.hopper").CANDIDATES["default"]


def _obstacle(backend: Backend, call: Call, device: Any, statistics: bool) -> str | None:
    if backend == "cudnn":
        if statistics:
            return "gives no statistics, which models and return_stats ask for"
        return "does not split sequences" if (split := Split.of(call)) and split.queries else cudnn.obstacle(call)
    (batch, _, heads, dim), on_tpu = call.q.shape, devices.is_tpu(device)
    dtypes, widest = (["bfloat16", "float16", "float32"], 256) if backend == "triton" else (["bfloat16"], 128)
    if call.q.dtype.name not in (dtypes := dtypes + ["float32"] * on_tpu):
        return f"needs {' or '.join(dtypes)}, not {call.q.dtype}"
    if dim > widest:
        return f"serves heads up to {widest} wide, not {dim}"
    if call.keep is not None:
        return "does not serve TopK"
    if call.scoring.bias is not None:
        return "does not serve bias"
    if max(batch, heads * max(part.step for part in call.parts)) > _MAX_GRID:
        return f"serves up to {_MAX_GRID:,} sequences, and as many heads times stride"
    if backend == "triton" and importlib.util.find_spec("jax_triton") is None:
        return "needs jax-triton, which the cuda extra installs"
    if call.scoring.score_mod is None:
        return None
    if call.scoring.score_mod.captured:
        return "cannot run a score_mod that closes over arrays"
    return _lowering_obstacle(backend, on_tpu, dataclasses.replace(call.scoring, first_head=0))


@functools.lru_cache(maxsize=64)
def _lowering_obstacle(backend: Backend, on_tpu: bool, scoring: Scoring) -> str | None:
    """Each kernel language lacks some of jnp. Triton tells which part when it is traced, and Mosaic when lowered."""

    def both_passes(x: jax.Array, indices: jax.Array) -> tuple:
        problem, kernel = Problem(x, x, x, indices, indices, indices, indices, scoring), _kernel(backend, on_tpu)
        return kernel.backward(problem, Upstream(*kernel.forward(problem, entropy=False)))

    shapes = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16), jax.ShapeDtypeStruct((1, 1, 128), jnp.int32)
    try:
        with jax.sharding.use_abstract_mesh(
            AbstractMesh((), (), abstract_device=jax.sharding.get_abstract_mesh().abstract_device)
        ):
            traced = jax.jit(both_passes).trace(*shapes)
            if backend == "pallas":
                traced.lower(lowering_platforms=("tpu" if on_tpu else "cuda",))
    except Exception as error:  # the lowering raises many kinds
        return f"cannot compile this score_mod ({str(error).splitlines()[0]})"
    return None
