"""Rows that one document fills, so that every target really has the context that the row's length promises."""

import numpy as np

from attnlab.data.batches import Batch, Integers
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
        tokens = document_tokens(corpus)
        windows = np.maximum((tokens - history) // stride + 1, 0)
        self._first_windows = np.cumulative_sum(windows, include_initial=True)  # of each document

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def take(self, index: Integers, salt: Integers) -> Batch:
        documents = np.searchsorted(self._first_windows, index, side="right") - 1
        within_document = self.history + (index - self._first_windows[documents]) * self.stride
        last_targets = self.corpus.offsets[documents] + within_document
        stream = self.corpus.take(last_targets[:, None] + np.arange(-self.length, 1))
        segment_ids = np.ones((len(index), self.length), np.int32)
        scored = np.broadcast_to(np.arange(self.length) >= self.length - self.stride, segment_ids.shape)
        return Batch(stream[:, :-1], segment_ids, stream[:, 1:], scored)


def document_tokens(corpus: Corpus) -> Integers:
    """How many tokens each document has, without its start token. That is also the context of its last token."""
    return np.diff(corpus.offsets) - 1
