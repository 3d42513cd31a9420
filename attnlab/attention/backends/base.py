"""The interface of a backend."""

import dataclasses
from abc import ABC, abstractmethod
from typing import ClassVar

import jax

from attnlab.attention.devices import Device
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels.interface import Kernel

MAX_ELEMENTS = 2**31 - 1  # in any one tensor on one device, so that no 32-bit offset wraps


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to compute attention, at one tuning. It says for itself where it runs and what it serves.

    Attributes:
        name: what the user asks for. All tunings of a backend share it.
        hardware: the devices that `runs_on` accepts, in words.
        exact_entropy: if False, the entropy takes a second pass, and only each head's mean of it is accurate.
        tuning: the name of a variant of the kernel, or "" for the default.
    """

    name: ClassVar[str]
    hardware: ClassVar[str] = "any device"
    exact_entropy: ClassVar[bool] = True

    tuning: str = ""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)  # so that a traced function can return the backend that it ran on

    @property
    def label(self) -> str:
        """The name with the tuning, under which verdicts and a run's choices are stored."""
        return f"{self.name} ({self.tuning})" if self.tuning else self.name

    def __str__(self) -> str:
        return self.label

    @property
    def is_experimental(self) -> bool:
        """Whether this tuning may be checked only in a child process, where a hang does no harm."""
        return False

    @property
    def serves_packed_rows(self) -> bool:
        """Whether it takes rows that hold several documents. If not, it leaves them to its fallback."""
        return True

    def runs_on(self, device: Device) -> bool:
        return True

    def unsupported_reason(self, inputs: AttentionInputs, device: Device) -> str | None:
        """Why it cannot serve these inputs on a device that it runs on, or None if it can.

        The words complete a sentence that begins "The backend".
        """
        return None

    def bound_to(self, device: Device, fallback: "Backend") -> "Backend":
        """This backend as it runs on that device. `fallback` is the fastest one there that gives exact entropy."""
        return self


@dataclasses.dataclass(frozen=True)
class KernelBackend(Backend, ABC):
    """A backend that supplies a kernel for each part of a pattern. attention/merged.py runs and merges them."""

    @abstractmethod
    def kernel(self, inputs: AttentionInputs, part: Part) -> Kernel:
        """The kernel for one part of one device's inputs."""

    @property
    def for_statistics(self) -> "KernelBackend":
        """The backend whose backward pass runs when the log-sum-exp or the entropy has a cotangent."""
        return self
