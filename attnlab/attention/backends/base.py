"""The interface of a backend."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import jax

from attnlab.attention.context.ring import Ring
from attnlab.attention.devices import Device
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.merged import Kernels, attend_parts
from attnlab.attention.parts import Part
from attnlab.kernels.interface import Kernel, Result

MAX_ELEMENTS = 2**31 - 1  # in q or k on one device, so that no 32-bit offset wraps

type Vetting = Callable[[KernelBackend], KernelBackend]
"""Gives the backend that may take the entropy's gradient: the same one, if that variant of its kernels has passed."""


def unvetted(backend: "KernelBackend") -> "KernelBackend":
    return backend


@dataclasses.dataclass(frozen=True)
class Backend(ABC):
    """One way to compute attention, at one tuning."""

    name: ClassVar[str]  # as the user gives it. All tunings share it
    hardware: ClassVar[str] = "any device"  # what `runs_on` asks for, in words
    # If False, entropy takes a second pass and is close only in each head's mean.
    exact_entropy: ClassVar[bool] = True

    tuning: str = ""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)  # so that a traced function can return the backend that it ran on

    @property
    def label(self) -> str:
        return f"{self.name} ({self.tuning})" if self.tuning else self.name

    def __str__(self) -> str:
        return self.label

    @property
    def is_experimental(self) -> bool:
        """Such a tuning is tried only in a child process, where a hang does no harm."""
        return False

    @property
    def serves_packed_rows(self) -> bool:
        """If False, rows that hold several documents go to the fallback."""
        return True

    def runs_on(self, device: Device) -> bool:
        return True

    def unsupported_reason(self, call: AttentionInputs, device: Device) -> str | None:
        """Why it cannot serve the call on a device that it runs on. The words follow "The backend"."""
        return None

    def bound_to(self, device: Device, fallback: "Backend") -> "Backend":
        """This backend as it runs on that device. `fallback` is the fastest there that gives exact entropy."""
        return self

    @abstractmethod
    def attend(self, call: AttentionInputs, entropy: bool, vetting: Vetting = unvetted) -> Result:
        """On one device's share of a call. The output and the statistics are differentiable."""


@dataclasses.dataclass(frozen=True)
class KernelBackend(Backend):
    """A backend that is a kernel's forward and backward pass. Merging, rings and the gradient rule are shared."""

    @abstractmethod
    def kernel(self, call: AttentionInputs, part: Part) -> Kernel: ...

    @property
    def for_statistics(self) -> "KernelBackend":
        """The backend whose backward pass runs where a statistic has a cotangent."""
        return self

    def attend(self, call: AttentionInputs, entropy: bool, vetting: Vetting = unvetted) -> Result:
        kernels = Kernels(
            usual=self._kernel_or_ring,
            for_lse=self.for_statistics._kernel_or_ring,
            for_entropy=lambda call, part: vetting(self.for_statistics)._kernel_or_ring(call, part),
            exact_entropy=self.exact_entropy,
        )
        return attend_parts(kernels, entropy, call)

    def _kernel_or_ring(self, call: AttentionInputs, part: Part) -> Kernel:
        return Ring(self.kernel(call, part), part.ring) if part.ring else self.kernel(call, part)
