"""Blockwise attention in plain XLA. It serves every call on every device."""

import dataclasses

from attnlab.attention.backends.base import KernelBackend, Vetting, unvetted
from attnlab.attention.folding import Folding
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels import top_k, xla
from attnlab.kernels.interface import Kernel, Result


@dataclasses.dataclass(frozen=True)
class Xla(KernelBackend):
    name = "xla"

    def kernel(self, call: AttentionInputs, part: Part) -> Kernel:
        return xla

    def attend(self, call: AttentionInputs, entropy: bool, vetting: Vetting = unvetted) -> Result:
        if call.top_k is not None:
            return top_k.attend(Folding(call, call.parts[0]).problem(), call.top_k)
        return super().attend(call, entropy, vetting)
