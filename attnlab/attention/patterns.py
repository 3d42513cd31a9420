"""The patterns, each of which says which keys a query sees."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Protocol, runtime_checkable

import jax.numpy as jnp

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Part, StandardMask
from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least

MAX_LENGTH = 2**30  # so that the sum of two positions fits in an int32


@runtime_checkable
class Pattern(Protocol):
    """Any object with this method is a pattern."""

    def parts(self, queries: Queries) -> Sequence[Part]:
        """The spans of keys that each query sees. No key may lie in two of them."""


@dataclasses.dataclass(frozen=True)
class Full:
    """Every key of the document."""

    def parts(self, queries: Queries) -> Sequence[Part]:
        document = Part(queries.document_start, queries.document_end)
        return [document.marked_as(StandardMask(causal=False), queries)]


@dataclasses.dataclass(frozen=True)
class Causal:
    """The query's own key and all before it."""

    causal: ClassVar[bool] = True

    def parts(self, queries: Queries) -> Sequence[Part]:
        so_far = Part(queries.document_start, queries.position + 1)
        return [so_far.marked_as(StandardMask(causal=True), queries)]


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
        if self.causal:
            window = window.marked_as(StandardMask(causal=True, window=int(self.size)), queries)
        if not self.sinks:
            return [window]
        sinks = Part(
            start=queries.document_start,
            end=jnp.minimum(queries.document_start + self.sinks, window.start),
            reach=self.sinks,
            opening=True,
            # A document's first `size` queries have the sinks in their window, so this part is empty for them.
            same_start=self.size,
            max_position=self.sinks + self.size - 1,  # the last place of a full cache
        )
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
        if self.causal:
            return [near, before]
        after = Part(near.end, queries.document_end, self.stride)
        return [near, before, after]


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
        prefix_end = queries.document_start + min(self.length, MAX_LENGTH)
        return [Part(queries.document_start, jnp.maximum(queries.position + 1, prefix_end))]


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


def top_k_of(pattern: Pattern, parts: Sequence[Part]) -> int | None:
    """How many keys each query chooses from the pattern's `parts`, or None if it attends to them all.

    A subclass of `TopK` chooses its `k` best from whatever span it returns.
    """
    if isinstance(pattern, TopK):
        return pattern.k
    return next((part.top_k for part in parts if part.top_k), None)


def _neighbours(queries: Queries, size: int, causal: bool, step: int = 1) -> Part:
    """The query's own key, and `size - 1` keys `step` apart before it. If not causal, as many after it too."""
    before = min((size - 1) * step, MAX_LENGTH - 1)
    after = 0 if causal else before
    reach = size if causal else 2 * size - 1
    return Part(queries.position - before, queries.position + after + 1, step, reach, within=(before, after))


def _check_counts(pattern: Pattern, *fields: str, least: int = 1) -> None:
    for field in fields:
        value = getattr(pattern, field)
        if not least <= value <= MAX_LENGTH:
            name = f"{type(pattern).__name__}.{field}"
            raise InputError(f"{name} must be a whole number from {least} to {MAX_LENGTH:,}, not {value!r}.")
