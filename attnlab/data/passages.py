"""Finds the long passages that two texts share, in one pass over each.

A passage is found by the hashes of its n-grams, of about 200 bytes each. Only the n-grams that begin at an anchor are
hashed. Whether a position is an anchor depends on the tokens there alone, so all copies of a passage have the same
anchors. The anchors are spaced so that a validation text of any size has at most about two million.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int64, UInt, UInt64
from numpy.lib.stride_tricks import sliding_window_view

from attnlab.data import ranges
from attnlab.data.cache import Stored
from attnlab.data.ranges import Positions, Ranges

PASSAGE_BYTES = 200  # about 35 words
_ANCHOR_TOKENS = 16  # decide whether a position is an anchor
_MOST_ANCHORS = 1 << 21  # in the validation text
_ENOUGH_ANCHORS = 1 << 18  # a training text of fewer tokens has an anchor at every position
_BLOCK_TOKENS = 1 << 17
_MARGIN = 3  # mean gaps between anchors, by which a passage may reach past its first and last n-gram

type Hashes = UInt64[np.ndarray, "ngrams"]


def scrambled(numbers: Int64[np.ndarray, "numbers"]) -> UInt64[np.ndarray, "numbers"]:
    """The SplitMix64 generator's outputs. Unlike NumPy's generators, they are the same in every release."""
    mixed = (numbers.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return mixed ^ (mixed >> 31)


class Copies(NamedTuple):
    """Where the n-grams of an index are in another text."""

    counts: Int64[np.ndarray, "anchors"]  # of the copies of each anchor's n-gram
    positions: Positions  # of the copies of the n-grams that have few
    ngram_ids: Int64[np.ndarray, "positions"]


class NgramIndex:
    """The n-grams at the anchors of a validation text, which is these `pieces` of `stored`."""

    def __init__(self, stored: Stored, pieces: Ranges, training_tokens: int) -> None:
        tokens_per_byte = len(stored.tokens) / stored.records["bytes"].sum()
        self.n = max(4 * round(PASSAGE_BYTES * tokens_per_byte / 4), _ANCHOR_TOKENS)  # a whole number of 64-bit words
        usual_gap = min(training_tokens // _ENOUGH_ANCHORS, self.n // 4)
        self.gap = max(usual_gap, int(ranges.lengths(pieces).sum()) // _MOST_ANCHORS, 1)  # the mean, between anchors
        blocks = [(np.empty(0, np.int64), np.empty(0, np.uint64)), *self._ngrams(stored, pieces)]
        self.positions: Positions = np.concatenate([positions for positions, _ in blocks])
        self._hashes, self.ngram_ids = np.unique(np.concatenate([each for _, each in blocks]), return_inverse=True)

    def find_in(self, stored: Stored, pieces: Ranges, most_copies: int) -> Copies:
        """Positions are kept only for n-grams with at most `most_copies`, which bounds the memory."""
        counts = np.zeros(len(self._hashes), np.int64)
        hits = [np.empty((2, 0), np.int64)]
        # Most n-grams are not ours. A table of the hashes' leading bits says so faster than a search does.
        bits = len(self._hashes).bit_length() + 4
        may_be_ours = np.zeros(1 << bits, bool)
        may_be_ours[self._hashes >> (64 - bits)] = True
        for positions, hashes in self._ngrams(stored, pieces) if len(self._hashes) else ():
            likely = may_be_ours[(hashes >> (64 - bits)).view(np.int64)]
            positions, hashes = positions[likely], hashes[likely]
            found = np.minimum(np.searchsorted(self._hashes, hashes), len(self._hashes) - 1)
            is_ours = self._hashes[found] == hashes
            np.add.at(counts, found[is_ours], 1)
            hits.append(np.stack([positions, found])[:, is_ours & (counts[found] <= most_copies)])
        positions, found = np.concatenate(hits, axis=1)
        is_rare = counts[found] <= most_copies
        return Copies(counts[self.ngram_ids], positions[is_rare], found[is_rare])

    def passages_at(self, positions: Positions, pieces: Ranges) -> Ranges:
        """The passages that hold the n-grams at these positions, each within its piece."""
        margin = _MARGIN * (self.gap - 1)
        passages = positions[:, None] + np.array([-margin, self.n + margin])
        bounds = pieces[ranges.locate(pieces, positions)]
        return ranges.merged(np.clip(passages, bounds[:, :1], bounds[:, 1:]))

    def _ngrams(self, stored: Stored, pieces: Ranges) -> Iterator[tuple[Positions, Hashes]]:
        """The positions and hashes of the anchored n-grams that lie within a piece, a block at a time."""
        pieces = np.asfortranarray(pieces[ranges.lengths(pieces) >= self.n])  # so that a search copies no column
        factors = scrambled(np.arange(self.n * stored.tokens.itemsize // 8)) | 1
        for start in range(0, len(stored.tokens) - self.n + 1, _BLOCK_TOKENS):
            first = np.searchsorted(pieces[:, 1], start, side="right")
            nearby = pieces[first : np.searchsorted(pieces[:, 0], start + _BLOCK_TOKENS)]
            if len(nearby):
                tokens = stored.read(start, start + _BLOCK_TOKENS + self.n - 1)
                ngrams = sliding_window_view(tokens, self.n)
                anchors = np.flatnonzero(self._is_anchor(tokens)[: len(ngrams)])
                anchors = anchors[ranges.contains(nearby, start + anchors, self.n)]
                yield start + anchors, np.einsum("nw,w->n", ngrams[anchors].view(np.uint64), factors)

    def _is_anchor(self, tokens: UInt[np.ndarray, "tokens"]) -> Bool[np.ndarray, "positions"]:
        """Each step joins the 16-bit hashes of two neighbouring spans, until a span is `_ANCHOR_TOKENS` long."""
        hashes = tokens.astype(np.uint16, copy=False)
        for span, factor in ((1, 0x9E37), (2, 0x79B9), (4, 0x7F4B), (8, 0x85EB)):
            hashes = hashes[:-span] * np.uint16(factor) + hashes[span:]
        return hashes * np.uint16(0xC2B3) + np.uint16(0x8001) <= 0xFFFF // self.gap


def shared_share(validation: Stored, training: Stored) -> float:
    """The share of the validation tokens that are in copies of training documents, or in passages of them."""
    is_copy = np.isin(validation.records["hash"], training.records["hash"])
    others = validation.documents()[~is_copy]
    index = NgramIndex(validation, others, len(training.tokens))
    counts = index.find_in(training, training.documents(), most_copies=0).counts
    in_copies = validation.records["length"][is_copy].sum()
    return float(in_copies + tokens_in_passages(index, counts, others)) / len(validation.tokens)


def tokens_in_passages(index: NgramIndex, counts: Int64[np.ndarray, "anchors"], pieces: Ranges) -> float:
    """An estimate, from the share of the anchors of these pieces whose n-gram was found."""
    lengths = ranges.lengths(pieces)
    return float(np.count_nonzero(counts) / max(len(counts), 1) * lengths[lengths >= index.n].sum())
