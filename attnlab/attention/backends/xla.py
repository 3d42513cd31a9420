"""Blockwise attention in plain XLA. It serves every call on every device."""

import dataclasses

from attnlab.attention.backends.base import KernelBackend, Vetting, unvetted
from attnlab.attention.call import Call
from attnlab.attention.folding import Folding
from attnlab.attention.parts import Part
from attnlab.kernels import top_k, xla
from attnlab.kernels.problem import Kernel, Result


@dataclasses.dataclass(frozen=True)
class Xla(KernelBackend):
    name = "xla"

    def kernel(self, call: Call, part: Part) -> Kernel:
        return xla

    def attend(self, call: Call, entropy: bool, vetting: Vetting = unvetted) -> Result:
        if call.keep is not None:
            return top_k.attend(Folding(call, call.parts[0]).problem(), call.keep)
        return super().attend(call, entropy, vetting)
