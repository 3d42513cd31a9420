"""Sequence packing for the objectives whose texts must stay whole: masked tokens, and pairs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from attnlab.data.batches import Integers
from attnlab.data.corpus import Corpus


class Pieces(NamedTuple):
    """Ranges of a corpus, each of which becomes one segment of a row."""

    corpus: Corpus
    starts: Int[np.ndarray, "pieces"]
    lengths: Int[np.ndarray, "pieces"]

    @classmethod
    def documents(cls, corpus: Corpus) -> "Pieces":
        """One piece for each document, with its start token."""
        return cls(corpus, corpus.offsets[:-1], np.diff(corpus.offsets))

    def select(self, is_chosen: Bool[np.ndarray, "pieces"]) -> "Pieces":
        return Pieces(self.corpus, self.starts[is_chosen], self.lengths[is_chosen])

    def cut(self, max_length: int) -> "Pieces":
        """Cuts each piece that is too long into pieces of `max_length`, and a remainder."""
        counts = (self.lengths + max_length - 1) // max_length
        offsets = _concatenated_aranges(counts) * max_length
        starts = np.repeat(self.starts, counts) + offsets
        lengths = np.minimum(np.repeat(self.lengths, counts) - offsets, max_length)
        return Pieces(self.corpus, starts, lengths)

    def fill_rows(
        self, first_pieces: Integers, stop_pieces: Integers, length: int
    ) -> tuple[Int[np.ndarray, "rows length"], Int[np.ndarray, "rows length"]]:
        """The tokens and the segment ids of rows that each hold the pieces [first, stop), and then padding."""
        tokens = np.zeros((len(first_pieces), length), np.int32)
        segment_ids = np.zeros_like(tokens)
        for row, (first, stop) in enumerate(zip(first_pieces, stop_pieces, strict=True)):
            lengths = self.lengths[first:stop]
            positions = np.repeat(self.starts[first:stop], lengths) + _concatenated_aranges(lengths)
            tokens[row, : len(positions)] = self.corpus.take(positions)
            segment_ids[row, : len(positions)] = np.repeat(np.arange(len(lengths)) + 1, lengths)
        return tokens, segment_ids


def pack(sides: list[Pieces], length: int, max_pieces: int) -> Int[np.ndarray, "rows+1"]:
    """Packs the pieces greedily and in order. Returns each row's first piece, and lastly the number of pieces.

    A row takes up to `max_pieces`, as long as they fit in `length` tokens. For pairs, `sides` has the sources and the
    targets, which must both fit.
    """
    count = len(sides[0].lengths)
    # If a row begins with piece i, the next row begins with piece `next_first[i]`.
    next_first = np.minimum(np.arange(count) + max_pieces, count)
    for side in sides:
        ends = np.cumsum(side.lengths)
        starts = ends - side.lengths
        next_first = np.minimum(next_first, np.searchsorted(ends, starts + length, side="right"))

    first_pieces = [0]
    while first_pieces[-1] < count:
        first_pieces.append(int(next_first[first_pieces[-1]]))
    return np.array(first_pieces)


def _concatenated_aranges(counts: Int[np.ndarray, "runs"]) -> Int[np.ndarray, "total"]:
    """`arange(count)` for each count, end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
