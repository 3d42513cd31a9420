"""Whole pieces of text packed into rows, for the objectives that must not cut them anywhere."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from attnlab.data.corpus import Corpus


class Pieces(NamedTuple):
    """Stretches of a corpus."""

    corpus: Corpus
    starts: Int[np.ndarray, "pieces"]
    lengths: Int[np.ndarray, "pieces"]

    @classmethod
    def documents(cls, corpus: Corpus) -> "Pieces":
        return cls(corpus, corpus.offsets[:-1], np.diff(corpus.offsets))

    def select(self, which: np.ndarray | slice) -> "Pieces":
        return Pieces(self.corpus, self.starts[which], self.lengths[which])

    def cut(self, longest: int) -> "Pieces":
        counts = -(-self.lengths // longest)
        offsets = _count_within(counts) * longest
        lengths = np.minimum(np.repeat(self.lengths, counts) - offsets, longest)
        return Pieces(self.corpus, np.repeat(self.starts, counts) + offsets, lengths)

    def fill(
        self, first: np.ndarray, stop: np.ndarray, length: int
    ) -> tuple[Int[np.ndarray, "rows length"], np.ndarray]:
        """The tokens and segment ids of rows that hold the pieces [first, stop)."""
        tokens, segment_ids = np.zeros((2, len(first), length), np.int32)
        for row, chosen in enumerate(map(slice, first, stop)):
            starts, lengths = self.starts[chosen], self.lengths[chosen]
            used = lengths.sum()
            tokens[row, :used] = self.corpus.take(np.repeat(starts, lengths) + _count_within(lengths))
            segment_ids[row, :used] = np.repeat(np.arange(len(lengths)) + 1, lengths)
        return tokens, segment_ids


def pack(sides: list[Pieces], length: int, most: int) -> Int[np.ndarray, "rows+1"]:
    """Each row's first piece, when rows take up to `most` pieces in order and every side must fit."""
    count = len(sides[0].lengths)
    following = np.minimum(np.arange(count) + most, count)
    for side in sides:
        ends = np.cumsum(side.lengths)
        following = np.minimum(following, np.searchsorted(ends, ends - side.lengths + length, side="right"))
    firsts = [0]
    while firsts[-1] < count:
        firsts.append(int(following[firsts[-1]]))
    return np.array(firsts)


def _count_within(counts: Int[np.ndarray, "runs"]) -> Int[np.ndarray, "total"]:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
