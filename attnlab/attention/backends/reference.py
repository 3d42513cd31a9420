"""The backend that stands for attention/reference.py, the textbook steps on the full matrix. `auto` never takes it."""

import dataclasses

from attnlab.attention.backends.base import Backend


@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    name = "reference"
