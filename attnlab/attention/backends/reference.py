"""The textbook steps on the full matrix. `auto` never chooses it."""

import dataclasses

from attnlab.attention import reference
from attnlab.attention.backends.base import Backend, Vetting, unvetted
from attnlab.attention.call import Call
from attnlab.kernels.problem import Result


@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    name = "reference"

    def attend(self, call: Call, entropy: bool, vetting: Vetting = unvetted) -> Result:
        return reference.attend(call)
