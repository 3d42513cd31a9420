"""Descriptions of the attention variants that are more than a pattern, and of adapters."""

import dataclasses
import functools
from typing import Literal, get_args

from attnlab.attention.patterns import Pattern
from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least


@dataclasses.dataclass(frozen=True)
class Linformer:
    """Keys and values projected along the sequence to a few rows (Wang et al. 2020).

    With `causal=False`, the paper's form: each document becomes `rows` rows. The causal form makes `rows` rows of
    each finished `chunk`, and adds a `window` of exact keys.

    `sharing` says what one projection serves: "none" (keys or values of one head), "headwise" (keys or values of one
    layer), "key_value" (one layer) or "layerwise" (the whole model).
    """

    rows: int | None = None  # None: 64 for a document, or an eighth of a chunk
    causal: bool = True
    chunk: int = 64
    window: int = 64
    sharing: Literal["none", "headwise", "key_value", "layerwise"] = "headwise"

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "rows", "chunk", "window")
        if self.causal and self.window < self.chunk:
            raise InputError(
                f"Linformer.window ({self.window}) is shorter than Linformer.chunk ({self.chunk}), "
                "so some keys of an unfinished chunk would be in neither the window nor a summary."
            )
        if self.causal and self.row_count > self.chunk:
            raise InputError(f"Linformer.rows ({self.rows}) is more than the chunk ({self.chunk}) that they summarise.")

    @property
    def row_count(self) -> int:
        return self.rows or (max(self.chunk // 8, 1) if self.causal else 64)


@dataclasses.dataclass(frozen=True)
class Perceiver:
    """All but the input's reading happens among `latents` positions: Perceiver AR in a decoder (Hawthorne et al.
    2022), and Perceiver IO in an encoder (Jaegle et al. 2021)."""

    latents: int

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "latents")


Projection = Literal["query", "key", "value", "output", "gate", "up", "down"]


@dataclasses.dataclass(frozen=True)
class Lora:
    """Adapters of this rank on these projections of every layer. The weights that training starts from stay frozen."""

    rank: int = 8
    alpha: float = 16.0
    targets: tuple[Projection, ...] = ("query", "value")

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "rank")
        require_at_least(1e-30, self, "alpha")
        if not self.targets or not set(self.targets) <= set(get_args(Projection)):
            raise InputError(f"Lora.targets must list some of {', '.join(get_args(Projection))}, not {self.targets}.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


# One layer's attention. A user's own is a Flax module class, or a partial of one, that takes (config, *, rngs).
LayerAttention = Pattern | Linformer | type | functools.partial
