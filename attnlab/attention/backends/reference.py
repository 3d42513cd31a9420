"""The textbook steps on the full matrix. `auto` never chooses it."""

import dataclasses

from attnlab.attention import reference
from attnlab.attention.backends.base import Backend, Vetting, unvetted
from attnlab.attention.inputs import AttentionInputs
from attnlab.kernels.interface import Result


@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    name = "reference"

    def attend(self, call: AttentionInputs, entropy: bool, vetting: Vetting = unvetted) -> Result:
        return reference.attend(call)
