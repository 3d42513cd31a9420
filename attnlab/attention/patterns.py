"""Which keys each query sees."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Protocol, runtime_checkable

import jax.numpy as jnp

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Part
from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least

MAX_LENGTH = 2**30  # sums of two positions stay inside int32


@runtime_checkable
class Pattern(Protocol):
    def parts(self, queries: Queries) -> Sequence[Part]:
        """The ranges of keys that each query sees. No key may lie in two of them."""


@dataclasses.dataclass(frozen=True)
class Full:
    """Every key of the document."""

    def parts(self, queries: Queries) -> Sequence[Part]:
        return [Part(queries.document_start, queries.document_end)]


@dataclasses.dataclass(frozen=True)
class Causal:
    """The query's own key and all before it."""

    causal: ClassVar[bool] = True

    def parts(self, queries: Queries) -> Sequence[Part]:
        return [Part(queries.document_start, queries.position + 1)]


@dataclasses.dataclass(frozen=True)
class Window:
    """Keys less than `size` away, and the document's first `sinks` keys where they lie before those."""

    size: int
    sinks: int = 0
    causal: bool = True

    def __post_init__(self) -> None:
        check_types(self)
        _check_counts(self, "size")
        _check_counts(self, "sinks", least=0)

    def parts(self, queries: Queries) -> Sequence[Part]:
        window = _neighbours(queries, self.size, self.causal)
        if not self.sinks:
            return [window]
        first = queries.document_start
        end = jnp.minimum(first + self.sinks, window.start)
        in_a_full_cache = self.sinks + self.size - 1  # the query's position, once tokens are being evicted
        # A document's first `size` queries find the sinks in their window, which keeps two documents' spans apart.
        sinks = Part(first, end, reach=self.sinks, opening=True, same_start=self.size, max_position=in_a_full_cache)
        return [window, sinks]


@dataclasses.dataclass(frozen=True)
class Strided:
    """Keys less than `stride` away, and those a multiple of `stride` away (Child et al. 2019)."""

    stride: int
    causal: bool = True

    def __post_init__(self) -> None:
        check_types(self)
        _check_counts(self, "stride")

    def parts(self, queries: Queries) -> Sequence[Part]:
        near = _neighbours(queries, self.stride, self.causal)
        before = Part(queries.document_start, near.start, self.stride)
        return [near, before] if self.causal else [near, before, Part(near.end, queries.document_end, self.stride)]


@dataclasses.dataclass(frozen=True)
class Dilated:
    """A window of `size` keys that lie `dilation` apart."""

    size: int
    dilation: int
    causal: bool = True

    def __post_init__(self) -> None:
        check_types(self)
        _check_counts(self, "size", "dilation")

    def parts(self, queries: Queries) -> Sequence[Part]:
        return [_neighbours(queries, self.size, self.causal, self.dilation)]


@dataclasses.dataclass(frozen=True)
class Prefix:
    """Causal, but every query sees the first `length` keys of its document."""

    length: int

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(0, self, "length")

    @property
    def unscored_prefix(self) -> int:
        """How many of a document's first positions see their own target. A decoder does not score them."""
        return max(self.length - 1, 0)

    def parts(self, queries: Queries) -> Sequence[Part]:
        first = queries.document_start
        return [Part(first, jnp.maximum(queries.position + 1, first + min(self.length, MAX_LENGTH)))]


@dataclasses.dataclass(frozen=True)
class TopK:
    """The `k` keys that score highest. Ties go to the earliest."""

    k: int
    causal: bool = True

    def __post_init__(self) -> None:
        check_types(self)
        _check_counts(self, "k")

    def parts(self, queries: Queries) -> Sequence[Part]:
        """The keys to choose from."""
        end = queries.position + 1 if self.causal else queries.document_end
        return [Part(queries.document_start, end, top_k=self.k)]


def _neighbours(queries: Queries, size: int, causal: bool, step: int = 1) -> Part:
    distance = min((size - 1) * step, MAX_LENGTH - 1)
    ahead, reach = (0, size) if causal else (distance, 2 * size - 1)
    return Part(queries.position - distance, queries.position + ahead + 1, step, reach, within=(distance, ahead))


def _check_counts(pattern: Pattern, *fields: str, least: int = 1) -> None:
    for field in fields:
        value = getattr(pattern, field)
        if not least <= value <= MAX_LENGTH:
            name = f"{type(pattern).__name__}.{field}"
            raise InputError(f"{name} must be a whole number from {least} to {MAX_LENGTH:,}, not {value!r}.")
