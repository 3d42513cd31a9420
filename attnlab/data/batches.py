"""Batches of rows. A training batch is a pure function of the seed and the step, so resuming needs no saved state."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

type Integers = Int[np.ndarray, "rows"]

_SAMPLED_ROWS = 32  # The number of targets in a row is estimated from this many rows.


class Batch(NamedTuple):
    """A model's inputs and targets.

    `segment_ids` numbers the documents that are packed into a row from 1, and is 0 on padding. `scored` is the loss
    mask. For an encoder-decoder, `source` is the encoder's input and `tokens` is the decoder's.
    """

    tokens: Int[np.ndarray, "rows length"]
    segment_ids: Int[np.ndarray, "rows length"]
    targets: Int[np.ndarray, "rows length"]
    scored: Bool[np.ndarray, "rows length"]
    source: Int[np.ndarray, "rows length"] | None = None
    source_segment_ids: Int[np.ndarray, "rows length"] | None = None


class Rows(Protocol):
    """A data set with random access: numbered rows that all have one length."""

    def __len__(self) -> int: ...

    def take(self, index: Integers, salt: Integers) -> Batch:
        """The rows with these numbers.

        Each row's `salt` seeds whatever is random in it, such as its masked tokens. In training it is one number for
        a whole epoch, and in evaluation it is 0.
        """


def last_positions_mask(rows: int, length: int, count: int) -> Bool[np.ndarray, "rows length"]:
    """The loss mask that scores the last `count` targets of each row."""
    return np.broadcast_to(np.arange(length) >= length - count, (rows, length))


def training_batch(rows: Rows, seed: int, step: int, size: int, local_rows: Integers | None = None) -> Batch:
    """The batch of one training step. Every epoch takes each row once, in a fresh order.

    With `local_rows`, only those rows of the batch are read, as a host needs only the rows of its own devices.
    """
    if local_rows is None:
        local_rows = np.arange(size)
    epochs, indices_in_epoch = np.divmod(step * size + local_rows, len(rows))
    index = np.empty(len(local_rows), np.int64)
    salt = np.empty(len(local_rows), np.int64)
    for epoch in np.unique(epochs).tolist():
        order, epoch_salt = _shuffle(seed, epoch, len(rows))
        in_epoch = epochs == epoch
        index[in_epoch] = order[indices_in_epoch[in_epoch]]
        salt[in_epoch] = epoch_salt
    return rows.take(index, salt)


def evaluation_batches(rows: Rows, size: int, limit: int | None = None) -> Iterator[Batch]:
    """Batches that hold each row once, or `limit` rows that are spread evenly. Rows of padding fill the last batch."""
    return (read(np.arange(size)) for read in evaluation_readers(rows, size, limit))


def evaluation_readers(rows: Rows, size: int, limit: int | None = None) -> list[Callable[[Integers], Batch]]:
    """For each batch of `evaluation_batches`, a function that reads only the given rows of that batch."""
    count = min(limit or len(rows), len(rows))

    def read(batch_start: int, local_rows: Integers) -> Batch:
        numbers = batch_start + local_rows  # These count among the `count` rows that are evaluated.
        index = np.minimum(numbers, count - 1) * len(rows) // count
        batch = rows.take(index, np.zeros(len(local_rows), np.int64))
        is_real = (numbers < count)[:, None]
        return Batch(*(None if field is None else field * is_real for field in batch))  # type: ignore[arg-type]

    return [functools.partial(read, batch_start) for batch_start in range(0, count, size)]


def rows_for_targets(rows: Rows, targets: int) -> int:
    """About how many rows hold that many scored targets, judging by a few rows that are spread evenly."""
    count = min(len(rows), _SAMPLED_ROWS)
    sample = next(evaluation_batches(rows, size=count, limit=count))
    return math.ceil(targets * count / max(int(sample.scored.sum()), 1))


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> tuple[Integers, int]:
    """An epoch's order of the rows, and its salt. Two epochs are cached, because a batch may straddle them."""
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(count)
    salt = int(rng.integers(1, 2**62))
    return order, salt
