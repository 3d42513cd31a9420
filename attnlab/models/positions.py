"""Position encodings. Positions count from the start of each document, and angles are always float32."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least


@dataclasses.dataclass(frozen=True)
class NoPositions:
    """Order shows only through the causal mask."""


@dataclasses.dataclass(frozen=True)
class Learned:
    """A table of `Model.max_length` vectors, added to the embeddings."""


@dataclasses.dataclass(frozen=True)
class Sinusoidal:
    """Fixed waves, added to the embeddings (Vaswani et al. 2017)."""

    base: float = 10_000.0

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(2, self, "base")

    def table(self, positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape width"]:
        angles = _angles(positions, _frequencies(self.base, width))
        return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, -1)[..., :width]


@dataclasses.dataclass(frozen=True)
class Alibi:
    """A penalty that grows with distance, at a fixed slope for each head (Press et al. 2022)."""


@dataclasses.dataclass(frozen=True)
class AlibiScores:
    """ALiBi as a `score_mod`. Slopes are computed, not looked up, so that every kernel can run it."""

    heads: int

    def __call__(self, score: Array, head: Array, query: Array, key: Array) -> Array:
        whole = 2 ** int(math.log2(self.heads))  # heads past a power of two take the slopes in between
        half_steps = jnp.where(head < whole, 2 * head + 2, 2 * (head - whole) + 1)
        return score - jnp.exp2(half_steps * (-4 / whole)) * jnp.abs(query - key)


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Slows every frequency by `factor` (Chen et al. 2023)."""

    factor: float

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "factor")

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        return np.ones_like(frequencies)


@dataclasses.dataclass(frozen=True)
class _RampedScaling:
    """Slows the channels that turn less than `slow_turns` times in the original length, and keeps those that turn
    more than `fast_turns` times."""

    factor: float
    original_length: int
    slow_turns: float = 1.0
    fast_turns: float = 32.0

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "factor", "original_length")
        if not 0 < self.slow_turns < self.fast_turns:
            raise InputError(f"{type(self).__name__} needs 0 < slow_turns < fast_turns.")


@dataclasses.dataclass(frozen=True)
class YarnScaling(_RampedScaling):
    """Ramps by channel, and sharpens the softmax (Peng et al. 2023)."""

    attention_factor: float | None = None  # multiplies queries and keys. None: 1 + 0.1 ln(factor), as in the paper
    truncate: bool = True  # the ramp starts and ends at whole channels

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1e-30, self, "attention_factor")

    @property
    def gain(self) -> float:
        return self.attention_factor or yarn_gain(self.factor)

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        def channel(turns: float) -> float:
            return len(frequencies) * math.log(self.original_length / (2 * math.pi * turns), base)

        low = channel(self.fast_turns)
        high = channel(self.slow_turns)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low = max(low, 0)
        high = min(high, 2 * len(frequencies) - 1)
        return np.clip((np.arange(len(frequencies)) - low) / max(high - low, 1e-3), 0, 1)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling(_RampedScaling):
    """Ramps by the number of turns."""

    fast_turns: float = 4.0

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        turns = self.original_length * frequencies / (2 * math.pi)
        return np.clip((self.fast_turns - turns) / (self.fast_turns - self.slow_turns), 0, 1)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates queries and keys, pairing channel c with c + dim / 2 (Su et al. 2021)."""

    base: float = 10_000.0
    scaling: LinearScaling | YarnScaling | Llama3Scaling | None = None

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(2, self, "base")

    def frequencies(self, dim: int) -> Float[np.ndarray, "dim//2"]:
        frequencies = _frequencies(self.base, dim)
        if self.scaling is None:
            return frequencies
        slowed = self.scaling.slowed_share(frequencies, self.base)
        return frequencies * (1 - slowed + slowed / self.scaling.factor)

    def rotate(self, x: Float[Array, "batch length heads dim"], positions: Int[Array, "#batch length"]) -> Array:
        angles = _angles(positions, self.frequencies(x.shape[-1]))[:, :, None]
        gain = self.scaling.gain if isinstance(self.scaling, YarnScaling) else 1
        cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


Positions = Rope | Sinusoidal | Learned | Alibi | NoPositions


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, for a context that is `factor` times as long."""
    return 1 + 0.1 * strength * math.log(factor)


def _frequencies(base: float, dim: int) -> np.ndarray:
    return base ** (-np.arange(0, dim, 2) / dim)


def _angles(positions: Int[Array, "*shape"], frequencies: np.ndarray) -> Float[Array, "*shape channels"]:
    return positions[..., None].astype(jnp.float32) * frequencies.astype(np.float32)
