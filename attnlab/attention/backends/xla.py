"""Blockwise attention in plain XLA. It serves every call on every device."""

import dataclasses

from attnlab.attention.backends.base import KernelBackend
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels import xla
from attnlab.kernels.interface import Kernel


@dataclasses.dataclass(frozen=True)
class Xla(KernelBackend):
    name = "xla"

    def kernel(self, inputs: AttentionInputs, part: Part) -> Kernel:
        return xla
