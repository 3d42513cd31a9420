"""What the backends of our fused kernels (Hopper, TPU and Triton) have in common."""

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
from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs
from attnlab.kernels.scoring import ScoreMod, Scoring
from attnlab.kernels.vmapping import Vmappable
from attnlab.sharding.placement import ways
from attnlab.threads import in_own_thread

LENGTH_MULTIPLE = 128  # no GPU kernel pads a length to a larger multiple than this
_MIN_PADDED_WIDTH = 64
_MAX_GRID = 2**16 - 1  # along the second and third axes of a CUDA grid


@dataclasses.dataclass(frozen=True)
class FusedBackend(KernelBackend):
    """A backend with one fused span kernel. A subclass states that kernel's limits.

    Attributes:
        dtypes: the types of q, k and v that it takes.
        max_head_dim: the most for the width of the keys, and for that of the values.
        lowering_platform: what to lower for, to learn whether a score_mod compiles. None if tracing shows that.
    """

    dtypes: ClassVar[tuple[str, ...]]
    max_head_dim: ClassVar[int]
    lowering_platform: ClassVar[str | None]
    serves_dropout: ClassVar[bool] = False

    @abstractmethod
    def span_kernel(self) -> Kernel:
        """The kernel itself. Import it in here and no sooner, since Pallas and Triton are slow to import."""

    def kernel(self, inputs: AttentionInputs, part: Part) -> Kernel:
        kernel = Vmappable(self.span_kernel())
        run = _run_for_spreading_sinks(inputs, part)
        return kernel if run is None else sinks.SpreadSinks(kernel, run)

    def unsupported_reason(self, inputs: AttentionInputs, device: Device) -> str | None:
        scoring = inputs.scoring
        if inputs.q.dtype.name not in self.dtypes:
            return f"needs {' or '.join(self.dtypes)}, not {inputs.q.dtype}"
        if (width := _widest_head(inputs)) > self.max_head_dim:
            return f"serves heads up to {self.max_head_dim} wide, not {width}"
        if inputs.top_k is not None:
            return "does not serve TopK"
        if scoring.bias is not None:
            return "does not serve bias"
        if scoring.mask is not None:
            return "serves a mask only if it shows each query one run of keys, the same in every head"
        if scoring.dropout is not None and not self.serves_dropout:
            return "does not serve dropout"
        return _size_reason(inputs) or self._score_mod_reason(scoring.score_mod, device)

    def _score_mod_reason(self, score_mod: ScoreMod | None, device: Device) -> str | None:
        if score_mod is None:
            return None
        if score_mod.captured:
            return "cannot run a score_mod that closes over arrays"
        untuned = dataclasses.replace(self, tuning="")  # all tunings are in one language, so they share the answer
        return _lowering_reason(untuned, device, score_mod)


def _run_for_spreading_sinks(inputs: AttentionInputs, part: Part) -> int | None:
    """The `run` of `SpreadSinks` for a part that holds sink tokens, or None if that wrapper cannot help."""
    if part.same_start is None or part.reach is None or part.step != 1 or part.ring:
        return None
    if inputs.q.shape[1] <= sinks.CHUNK or inputs.scoring.dropout is not None:
        return None
    run = min(2 ** math.floor(math.log2(part.same_start)), sinks.CHUNK)
    return run if part.reach <= run else None


def _widest_head(inputs: AttentionInputs) -> int:
    return max(inputs.q.shape[3], inputs.v.shape[3])


def _size_reason(inputs: AttentionInputs) -> str | None:
    """Why the inputs are too large, as a kernel receives them: one device's shard, folded by a part's step, padded."""
    split = Split.of(inputs) or Split(jax.sharding.get_abstract_mesh())
    batch, queries, heads, _ = inputs.q.shape
    batch //= ways(split.mesh, split.batch)
    queries //= ways(split.mesh, split.queries)
    padded_width = max(2 ** math.ceil(math.log2(_widest_head(inputs))), _MIN_PADDED_WIDTH)

    def padded_size(length: int, head_count: int, step: int) -> int:
        rows = math.ceil(length / step / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        return batch * rows * step * (head_count // ways(split.mesh, split.heads)) * padded_width

    for part in inputs.parts:
        _, keys, kv_heads, _ = inputs.key_shape(part)
        local_keys = keys // ways(split.mesh, split.keys)
        if part.memory is None and local_keys % part.step == 0:  # otherwise every device has all the keys
            keys = local_keys
        sequences = batch * math.ceil(queries / sinks.CHUNK) if part.same_start else batch
        if max(sequences, heads * part.step) > _MAX_GRID:
            return f"serves up to {_MAX_GRID:,} sequences, and as many heads times stride"
        if max(padded_size(queries, heads, part.step), padded_size(keys, kv_heads, part.step)) > MAX_ELEMENTS:
            return f"would pad q or k to over {MAX_ELEMENTS:,} elements on one device"
    return None


@functools.lru_cache(maxsize=64)
def _lowering_reason(backend: FusedBackend, device: Device, score_mod: ScoreMod) -> str | None:
    """Why the kernel cannot take this score_mod. Each kernel language lacks some of jnp, and only trying tells what."""
    scoring = Scoring(score_mod, bias=None, scale=0.125, heads=1)

    def both_passes(x: jax.Array, indices: jax.Array) -> Gradients:
        kernel = backend.span_kernel()
        inputs = KernelInputs(x, x, x, indices, indices, indices, indices, scoring)
        result = kernel.forward(inputs, False)
        return kernel.backward(inputs, Cotangents(d_out=result.out, lse=result.lse.rounded, delta=result.lse.rounded))

    def lower() -> None:
        x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
        indices = jax.ShapeDtypeStruct((1, 1, 128), jnp.int32)
        with jax.sharding.use_abstract_mesh(device.as_target()):
            traced = jax.jit(both_passes).trace(x, indices)
            if backend.lowering_platform:
                traced.lower(lowering_platforms=(backend.lowering_platform,))

    try:
        in_own_thread(lower)  # under the caller's mesh, a kernel outside a shard_map cannot be lowered at all
    except Exception as error:  # lowering raises many types
        first_line, _, _ = str(error).partition("\n")
        return f"cannot compile this score_mod ({first_line})"
    return None
