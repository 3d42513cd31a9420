"""Evaluation rows that one document fills, so that every target really has as much context as the row is long."""

import numpy as np

from attnlab.data.batches import Batch, Integers, last_positions_mask
from attnlab.data.corpus import Corpus


class FullWindows:
    """Windows of `length` tokens that each score their last `stride` targets.

    A window ends only where its document has `history` tokens or more before the last target. The targets depend on
    `history` and `stride` alone, so windows of any `length` up to `history` score the same ones.
    """

    def __init__(self, corpus: Corpus, length: int, stride: int, history: int) -> None:
        self.corpus = corpus
        self.length = length
        self.stride = stride
        self.history = history
        windows_per_document = np.maximum((document_tokens(corpus) - history) // stride + 1, 0)
        # The number of each document's first window, and lastly the number of all windows.
        self._first_windows = np.cumulative_sum(windows_per_document, include_initial=True)

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def take(self, index: Integers, salt: Integers) -> Batch:
        documents = np.searchsorted(self._first_windows, index, side="right") - 1
        window_in_document = index - self._first_windows[documents]
        last_targets = self.corpus.offsets[documents] + self.history + window_in_document * self.stride
        window = self.corpus.take(last_targets[:, None] + np.arange(-self.length, 1))
        return Batch(
            tokens=window[:, :-1],
            segment_ids=np.ones((len(index), self.length), np.int32),
            targets=window[:, 1:],
            scored=last_positions_mask(len(index), self.length, self.stride),
        )


def document_tokens(corpus: Corpus) -> Integers:
    """How many tokens each document has, without its start token. That is also the context of its last token."""
    return np.diff(corpus.offsets) - 1
