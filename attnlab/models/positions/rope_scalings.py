"""Scalings that stretch RoPE to contexts longer than the one that a model was trained on."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least
from attnlab.plugins import Plugin

type Frequencies = Float[np.ndarray, "dim//2"]


@dataclasses.dataclass(frozen=True)
class RopeScaling(Plugin):
    """The base of a RoPE scaling, which serves a context that is `factor` times as long as the original one.

    A subclass that has a field `original_length` is given the trained length by `eval --rope-scaling`.
    """

    factor: float

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "factor")

    def scale_frequencies(self, frequencies: Frequencies, base: float) -> Frequencies:
        """The new frequencies, from the unscaled ones, which are in radians a token and begin with the fastest."""
        raise NotImplementedError

    @property
    def gain(self) -> float:
        """What queries and keys are both multiplied by, which multiplies the scores by its square."""
        return 1

    @classmethod
    def stretching(cls, trained_length: int, length: int) -> Self:
        """The scaling that takes an unscaled model from its trained length to `length`."""
        has_original_length = any(field.name == "original_length" for field in dataclasses.fields(cls))
        settings: dict[str, Any] = {"original_length": trained_length} if has_original_length else {}
        return cls(factor=length / trained_length, **settings)

    def extended(self, trained_length: int, length: int) -> Self:
        """This scaling with its factor raised by as much as it falls short of `length`."""
        original_length = getattr(self, "original_length", 0)
        # A scaling that starts from the trained length was added after training, and so reaches further than that.
        # Any other is the scaling with which the model was trained.
        length_served = self.factor * original_length if original_length >= trained_length else trained_length
        return dataclasses.replace(self, factor=self.factor * max(length / length_served, 1))


@dataclasses.dataclass(frozen=True)
class LinearScaling(RopeScaling):
    """Position interpolation: every frequency is divided by `factor` (Chen et al. 2023)."""

    def scale_frequencies(self, frequencies: Frequencies, base: float) -> Frequencies:
        return frequencies * (1 / self.factor)


@dataclasses.dataclass(frozen=True)
class _RampedScaling(RopeScaling):
    """Interpolates only the slow channels, with a ramp between them and the fast ones.

    A channel that turns fewer than `slow_turns` times in the original length is divided by `factor`. One that turns
    more than `fast_turns` times is left alone.
    """

    original_length: int
    slow_turns: float = 1.0
    fast_turns: float = 32.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "original_length")
        if not 0 < self.slow_turns < self.fast_turns:
            raise InputError(f"{type(self).__name__} needs 0 < slow_turns < fast_turns.")

    def scale_frequencies(self, frequencies: Frequencies, base: float) -> Frequencies:
        ramp = self._ramp(frequencies, base)
        return frequencies * (1 - ramp + ramp / self.factor)

    def _ramp(self, frequencies: Frequencies, base: float) -> Frequencies:
        """For each channel, from 0 where it is left alone to 1 where it is fully interpolated."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class YarnScaling(_RampedScaling):
    """YaRN: the ramp is linear in the channel's index, and the softmax is sharpened (Peng et al. 2023)."""

    attention_factor: float | None = None  # multiplies queries and keys. None: 1 + 0.1 ln(factor), as in the paper
    truncate: bool = True  # the ramp starts and ends at whole channels

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1e-30, self, "attention_factor")

    @property
    def gain(self) -> float:
        return self.attention_factor or yarn_gain(self.factor)

    def _ramp(self, frequencies: Frequencies, base: float) -> Frequencies:
        def channel_making(turns: float) -> float:
            return len(frequencies) * math.log(self.original_length / (2 * math.pi * turns), base)

        low = channel_making(self.fast_turns)
        high = channel_making(self.slow_turns)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, 2 * len(frequencies) - 1)
        return np.clip((np.arange(len(frequencies)) - low) / max(high - low, 1e-3), 0, 1)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling(_RampedScaling):
    """Llama 3.1's scaling: the ramp is linear in the number of turns."""

    fast_turns: float = 4.0

    def _ramp(self, frequencies: Frequencies, base: float) -> Frequencies:
        turns = self.original_length * frequencies / (2 * math.pi)
        return np.clip((self.fast_turns - turns) / (self.fast_turns - self.slow_turns), 0, 1)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, for a context that is `factor` times as long."""
    return 1 + 0.1 * strength * math.log(factor)
