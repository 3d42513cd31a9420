"""Chooses a backend for a call, and runs it."""

import dataclasses
import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from attnlab.attention import reference
from attnlab.attention.call import Call
from attnlab.attention.folding import Folding
from attnlab.attention.merged import Kernel, attend_parts
from attnlab.errors import InputError, suggest
from attnlab.kernels import top_k, xla
from attnlab.kernels.problem import Problem, Result, Upstream
from attnlab.kernels.scoring import Scoring

Backend = Literal["auto", "pallas", "xla", "reference"]

MAX_ELEMENTS = 2**31 - 1  # in q or k on one device, so that no 32-bit offset wraps
_MAX_GRID = 2**16 - 1


def choose(backend: Backend | Kernel, call: Call) -> Backend | Kernel:
    """The fastest backend that is right for the call, or the named one if it can serve."""
    if not isinstance(backend, str):  # a kernel configuration that is on trial
        return backend
    if backend not in get_args(Backend):
        raise InputError(f"There is no backend {backend!r}. {suggest(backend, get_args(Backend))}")
    device = _device_kind(call.q)
    if backend == "auto":
        return "pallas" if is_hopper(device) and not _pallas_obstacle(call) else "xla"
    if backend == "pallas":
        # A function that is traced on a CPU may yet be lowered for a GPU, or interpreted.
        if device != "cpu" or not isinstance(call.q, jax.core.Tracer):
            require_device(backend, device)
        if obstacle := _pallas_obstacle(call):
            raise InputError(f"The pallas backend {obstacle}. Use the backend 'auto' or 'xla'.")
    return backend


def run(backend: Backend | Kernel, entropy: bool, call: Call) -> Result:
    if max(call.q.size, call.k.size) > MAX_ELEMENTS:
        raise InputError(f"q {call.q.shape} or k {call.k.shape} has over {MAX_ELEMENTS:,} elements on one device.")
    if backend == "reference":
        return reference.attend(call)
    if call.keep is not None:
        return top_k.attend(Folding(call, call.parts[0]).problem(), call.keep)
    if isinstance(backend, str):
        backend = _hopper() if backend == "pallas" else xla
    return attend_parts(backend, entropy, call)


def is_hopper(device_kind: str) -> bool:
    return any(card in device_kind for card in ("H100", "H200", "H800"))


def require_device(backend: Backend, device_kind: str) -> None:
    if backend == "pallas" and not is_hopper(device_kind):
        raise InputError(f"The pallas backend needs an H100 or H200, not {device_kind!r}. Use the backend 'auto'.")


def _device_kind(x: jax.Array) -> str:
    if not isinstance(x, jax.core.Tracer):
        return next(iter(x.devices())).device_kind
    device = jax.typeof(x).sharding.mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    return (device or jax.devices()[0]).device_kind


def _hopper() -> Kernel:
    from attnlab.kernels import hopper  # Pallas is slow to import

    return hopper.CANDIDATES["default"]


def _pallas_obstacle(call: Call) -> str | None:
    batch, _, heads, dim = call.q.shape
    if call.q.dtype != jnp.bfloat16:
        return f"needs bfloat16, not {call.q.dtype}"
    if dim > 128:
        return f"serves heads up to 128 wide, not {dim}"
    if call.keep is not None:
        return "does not serve TopK"
    if call.scoring.bias is not None:
        return "does not serve bias"
    if max(batch, heads * max(part.step for part in call.parts)) > _MAX_GRID:
        return f"serves up to {_MAX_GRID:,} sequences, and as many heads times stride"
    if call.scoring.score_mod is None:
        return None
    if call.scoring.score_mod.captured:
        return "cannot run a score_mod that closes over arrays"
    return _lowering_obstacle(dataclasses.replace(call.scoring, first_head=0))


@functools.lru_cache(maxsize=64)
def _lowering_obstacle(scoring: Scoring) -> str | None:
    """Mosaic GPU lacks some of jnp, and only its lowering knows which part."""

    def both_passes(x: jax.Array, indices: jax.Array) -> tuple:
        problem = Problem(x, x, x, indices, indices, indices, indices, scoring)
        result = _hopper().forward(problem, entropy=False)
        return _hopper().backward(problem, Upstream(*result))

    shapes = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16), jax.ShapeDtypeStruct((1, 1, 128), jnp.int32)
    try:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            jax.jit(both_passes).trace(*shapes).lower(lowering_platforms=("cuda",))
    except Exception as error:  # the lowering raises many kinds
        return f"cannot compile this score_mod ({str(error).splitlines()[0]})"
    return None
