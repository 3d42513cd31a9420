"""Batches. Each is a pure function of the seed and the step, so a resumed run needs no iterator state."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

type Integers = Int[np.ndarray, "rows"]


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "rows length"]
    segment_ids: Int[np.ndarray, "rows length"]
    targets: Int[np.ndarray, "rows length"]
    scored: Bool[np.ndarray, "rows length"]
    source: Int[np.ndarray, "rows length"] | None = None  # an encoder-decoder's input
    source_segment_ids: Int[np.ndarray, "rows length"] | None = None


class Rows(Protocol):
    """A data set as numbered rows of one length."""

    def __len__(self) -> int: ...

    def take(self, index: Integers, salt: Integers) -> Batch:
        """`salt` seeds whatever is random in a row. It is one number for a whole epoch, and 0 in evaluation."""


def training_batch(rows: Rows, seed: int, step: int, size: int, own: Integers | None = None) -> Batch:
    """Every epoch takes each row once, in a fresh order. With `own`, only those places of the batch are read."""
    epochs, places = np.divmod(step * size + (np.arange(size) if own is None else own), len(rows))
    index, salt = np.empty((2, len(places)), np.int64)
    for epoch in np.unique(epochs).tolist():
        order, salt[epochs == epoch] = _shuffle(seed, epoch, len(rows))
        index[epochs == epoch] = order[places[epochs == epoch]]
    return rows.take(index, salt)


def evaluation_batches(rows: Rows, size: int, limit: int | None = None) -> Iterator[Batch]:
    """Each row once, or `limit` rows spread evenly. Empty rows fill the last batch."""
    return (read(np.arange(size)) for read in evaluation_readers(rows, size, limit))


def evaluation_readers(rows: Rows, size: int, limit: int | None = None) -> list[Callable[[Integers], Batch]]:
    """For each of those batches, a function that reads some places of it."""
    count = min(limit or len(rows), len(rows))

    def read(first: int, own: Integers) -> Batch:
        places = first + own
        batch = rows.take(np.minimum(places, count - 1) * len(rows) // count, np.zeros(len(own), np.int64))
        real = (places < count)[:, None]
        return Batch(*(None if field is None else field * real for field in batch))  # type: ignore[arg-type]

    return [functools.partial(read, first) for first in range(0, count, size)]


def rows_for_targets(rows: Rows, targets: int) -> int:
    """About how many rows hold that many targets, judging by a few that are spread evenly."""
    count = min(len(rows), 32)
    sample = next(evaluation_batches(rows, count, count))
    return math.ceil(targets * count / max(int(sample.scored.sum()), 1))


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> tuple[Integers, int]:
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(count), int(rng.integers(1, 2**62))
