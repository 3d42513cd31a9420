"""The table of backends. Each is one module that says for itself what it serves."""

from typing import Literal

from attnlab.attention.backends import cudnn, hopper
from attnlab.attention.backends.base import Backend
from attnlab.attention.backends.reference import Reference
from attnlab.attention.backends.tpu import Tpu
from attnlab.attention.backends.triton import Triton
from attnlab.attention.backends.xla import Xla

BackendName = Literal["auto", "pallas", "triton", "cudnn", "xla", "reference"]

XLA = Xla()
REFERENCE = Reference()

# What `auto` chooses from. Timings decide, so this order counts only when compiling for a device that is not here.
BACKENDS: list[Backend] = [*cudnn.TUNINGS, *hopper.TUNINGS, Tpu(), Triton(), XLA]
