"""What our fused span kernels have in common."""

import dataclasses
import functools
import math
from abc import abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp

from attnlab.attention.backends.base import MAX_ELEMENTS, KernelBackend
from attnlab.attention.devices import Device
from attnlab.attention.distributed import Split
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels import sinks
from attnlab.kernels.interface import Cotangents, Kernel, KernelInputs
from attnlab.kernels.scoring import Scoring
from attnlab.kernels.vmapping import Vmappable
from attnlab.sharding.placement import ways
from attnlab.threads import in_own_thread

_MAX_GRID = 2**16 - 1  # along the second and third axes of a CUDA grid
TILE = 128  # no GPU kernel pads a length to a larger multiple


@dataclasses.dataclass(frozen=True)
class FusedBackend(KernelBackend):
    dtypes: ClassVar[tuple[str, ...]]
    max_head_dim: ClassVar[int]
    lowering_platform: ClassVar[str | None]  # None: tracing alone shows whether a score_mod can be compiled

    @abstractmethod
    def span_kernel(self) -> Kernel:
        """Imported here and no sooner, since Pallas and Triton are slow to import."""

    def kernel(self, call: AttentionInputs, part: Part) -> Kernel:
        kernel = Vmappable(self.span_kernel())
        if part.same_start is None or part.reach is None or part.ring or call.q.shape[1] <= sinks.CHUNK:
            return kernel
        run = min(2 ** math.floor(math.log2(part.same_start)), sinks.CHUNK)
        return sinks.SpreadSinks(kernel, run) if part.reach <= run and part.step == 1 else kernel

    def unsupported_reason(self, call: AttentionInputs, device: Device) -> str | None:
        if call.q.dtype.name not in self.dtypes:
            return f"needs {' or '.join(self.dtypes)}, not {call.q.dtype}"
        if (head_dim := call.q.shape[3]) > self.max_head_dim:
            return f"serves heads up to {self.max_head_dim} wide, not {head_dim}"
        if call.top_k is not None:
            return "does not serve TopK"
        if call.scoring.bias is not None:
            return "does not serve bias"
        if call.scoring.mask is not None or call.scoring.dropout is not None or call.v.shape[3] != head_dim:
            return "serves no mask, no dropout and no separate value width"
        return _size_reason(call) or self._score_mod_reason(call.scoring, device)

    def _score_mod_reason(self, scoring: Scoring, device: Device) -> str | None:
        if scoring.score_mod is None:
            return None
        if scoring.score_mod.captured:
            return "cannot run a score_mod that closes over arrays"
        untuned = dataclasses.replace(self, tuning="")  # the tunings share one language
        return _lowering_reason(untuned, device, dataclasses.replace(scoring, first_head=0))


def _size_reason(call: AttentionInputs) -> str | None:
    """Judged on one device's share, as a kernel receives it: folded by each part's step, and padded to whole tiles."""
    batch, queries, heads, head_dim = call.q.shape
    split = Split.of(call) or Split(jax.sharding.get_abstract_mesh())
    batch //= ways(split.mesh, split.batch)
    queries //= ways(split.mesh, split.queries)
    padded_dim = max(1 << (head_dim - 1).bit_length(), 64)
    for part in call.parts:
        _, keys, kv_heads, _ = call.key_shape(part)
        if part.memory is None and keys // ways(split.mesh, split.keys) % part.step == 0:
            keys //= ways(split.mesh, split.keys)
        sequences = batch * math.ceil(queries / sinks.CHUNK) if part.same_start else batch
        if max(sequences, heads * part.step) > _MAX_GRID:
            return f"serves up to {_MAX_GRID:,} sequences, and as many heads times stride"
        for length, count in ((queries, heads), (keys, kv_heads)):
            rows = math.ceil(length / part.step / TILE) * TILE
            if batch * rows * part.step * (count // ways(split.mesh, split.heads)) * padded_dim > MAX_ELEMENTS:
                return f"would pad q or k to over {MAX_ELEMENTS:,} elements on one device"
    return None


@functools.lru_cache(maxsize=64)
def _lowering_reason(backend: FusedBackend, device: Device, scoring: Scoring) -> str | None:
    """Each kernel language lacks some of jnp, and only compiling a small problem tells which part."""

    def both_passes(x: jax.Array, indices: jax.Array) -> tuple:
        problem = KernelInputs(x, x, x, indices, indices, indices, indices, scoring)
        out, lse, *_ = backend.span_kernel().forward(problem, entropy=False)
        return backend.span_kernel().backward(problem, Cotangents(out, lse.rounded, lse.rounded))

    def lower() -> None:
        x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
        indices = jax.ShapeDtypeStruct((1, 1, 128), jnp.int32)
        with jax.sharding.use_abstract_mesh(device.as_target()):
            traced = jax.jit(both_passes).trace(x, indices)
            if backend.lowering_platform:
                traced.lower(lowering_platforms=(backend.lowering_platform,))

    try:
        in_own_thread(lower)  # under the caller's mesh, a kernel outside a shard_map cannot be lowered at all
    except Exception as error:  # the lowering raises many kinds
        return f"cannot compile this score_mod ({str(error).partition('\n')[0]})"
    return None
