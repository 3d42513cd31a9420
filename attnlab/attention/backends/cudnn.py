"""NVIDIA's fused attention, within the limits that JAX states for it."""

import dataclasses
from typing import cast

from attnlab.attention.backends.base import MAX_ELEMENTS, Backend, KernelBackend
from attnlab.attention.backends.xla import Xla
from attnlab.attention.devices import AMPERE, HOPPER, Device
from attnlab.attention.distributed import Split
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels import cudnn
from attnlab.kernels.interface import Kernel
from attnlab.kernels.vmapping import Vmappable
from attnlab.kernels.widths import EqualWidths

UNPACKED = "unpacked"  # the tuning that gives cuDNN only the batches in which each row is one document
MAX_SEGMENTS = 32  # the most documents and runs of padding that a row may have in cuDNN's packed layout


@dataclasses.dataclass(frozen=True)
class CuDnn(KernelBackend):
    """cuDNN, with one of our own backends for what it cannot do.

    Attributes:
        fallback: takes the packings that cuDNN cannot, and gradients through the statistics.
        needs_equal_widths: the device lacks cuDNN's kernels for a value width other than the key width.
    """

    name = "cudnn"
    hardware = "an NVIDIA GPU from Ampere on"
    exact_entropy = False

    fallback: KernelBackend = dataclasses.field(default_factory=Xla)
    needs_equal_widths: bool = False

    def __str__(self) -> str:
        return f"{self.label}, with {self.fallback} for the packings that it cannot take"

    @property
    def serves_packed_rows(self) -> bool:
        return self.tuning != UNPACKED

    @property
    def for_statistics(self) -> KernelBackend:
        """cuDNN's backward pass takes the cotangent of the output alone."""
        return self.fallback

    def runs_on(self, device: Device) -> bool:
        return device.compute_capability >= AMPERE

    def unsupported_reason(self, inputs: AttentionInputs, device: Device) -> str | None:
        if inputs.q.dtype.name not in ("bfloat16", "float16"):
            return f"needs bfloat16 or float16, not {inputs.q.dtype}"
        max_width = 256 if device.compute_capability >= HOPPER else 128
        for width in (inputs.q.shape[3], inputs.v.shape[3]):
            if width > max_width or width % 8:
                return f"serves heads whose width is a multiple of 8 up to {max_width}, not {width}"
        if inputs.scoring.mask is not None:
            return "serves a mask only if it is that of Full, Causal or a causal Window"
        if not inputs.scoring.is_plain:
            return "serves no score_mod, no bias, and only a positive scale"
        if inputs.scoring.dropout is not None:
            return "does not serve dropout"  # its own dropout would drop other weights than the other backends do
        if inputs.standard_mask is None:
            return "serves Full, and in self-attention Causal and a causal Window without sinks"
        if (split := Split.of(inputs)) and split.queries:
            return "does not split sequences among devices"
        if self.serves_packed_rows and inputs.packed and device.compute_capability < HOPPER:
            return "packs documents only from Hopper on"
        if not self.serves_packed_rows and not inputs.packed:
            return "has this tuning only for calls with segment ids"
        return None

    def bound_to(self, device: Device, fallback: Backend) -> Backend:
        return dataclasses.replace(
            self, fallback=cast(KernelBackend, fallback), needs_equal_widths=device.compute_capability < HOPPER
        )

    def kernel(self, inputs: AttentionInputs, part: Part) -> Kernel:
        assert inputs.standard_mask is not None
        max_segments = self._max_segments(inputs)
        kernel: Kernel = cudnn.CuDnn(
            causal=inputs.standard_mask.causal,
            window=inputs.standard_mask.window,
            max_segments=max_segments,
            fallback=self.fallback.kernel(inputs, part),
        )
        # In the packed layout, JAX computes the offsets into the values and the output from the width of the keys.
        may_use_packed_layout = max_segments is not None and max_segments > 1
        if self.needs_equal_widths or may_use_packed_layout:
            kernel = EqualWidths(kernel)
        return Vmappable(kernel)

    def _max_segments(self, inputs: AttentionInputs) -> int | None:
        """How many segments a row may have for cuDNN to take its batch, or None if there are no segment ids."""
        if not inputs.packed:
            return None
        # To cuDNN, each segment that a row may have is a sequence of the full length, with its own scratch memory.
        batch, queries, heads, dim = inputs.q.shape
        elements = batch * queries * heads * max(dim, inputs.v.shape[3])
        return min(MAX_SEGMENTS if self.serves_packed_rows else 1, MAX_ELEMENTS // elements)


TUNINGS = [CuDnn(), CuDnn(UNPACKED)]
