"""Finds the long passages that a validation text shares with a training text, in one pass over each.

A passage is found by the hashes of its n-grams, which have about 200 bytes each. To save time and memory, only the
n-grams that begin at certain positions, the anchors, are hashed. Whether a position is an anchor depends on the tokens
there alone, as in content-defined chunking, so all copies of a passage have the same anchors. The anchors are spaced so
that a validation text of any size has at most about a million.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int64, UInt, UInt64
from numpy.lib.stride_tricks import sliding_window_view

from attnlab.data import ranges
from attnlab.data.cache import CachedTokens
from attnlab.data.ranges import Positions, Ranges

PASSAGE_BYTES = 200  # That is about 35 words.
_ANCHOR_TOKENS = 16  # The tokens from a position on that decide whether it is an anchor.
_MAX_VALIDATION_ANCHORS = 1 << 20
_ENOUGH_TRAINING_ANCHORS = 1 << 18  # A training text with fewer tokens has an anchor at every position.
_BLOCK_TOKENS = 1 << 17  # This many positions are hashed at a time.
_MARGIN_GAPS = 3  # A passage is taken to reach this many mean gaps past its first and last anchored n-gram.

type Hashes = UInt64[np.ndarray, "ngrams"]


def splitmix64(numbers: Int64[np.ndarray, "numbers"]) -> UInt64[np.ndarray, "numbers"]:
    """These outputs of the SplitMix64 generator. Unlike NumPy's random numbers, they are the same in every release."""
    x = (numbers.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


class Copies(NamedTuple):
    """Where the n-grams of an `NgramIndex` occur in another text."""

    counts: Int64[np.ndarray, "anchors"]  # For each anchor of the index, how many copies its n-gram has there.
    positions: Positions  # The position of each copy, for the n-grams that have few copies.
    ngram_ids: Int64[np.ndarray, "positions"]  # Which n-gram is at each of `positions`.


class NgramIndex:
    """The n-grams at the anchors of a validation text, which is these `pieces` of `field`.

    Attributes:
        n: The number of tokens in an n-gram.
        gap: The mean distance between anchors.
        positions: The position of each anchor.
        ngram_ids: The n-gram at each anchor, as a number that equal n-grams share.
    """

    def __init__(self, field: CachedTokens, pieces: Ranges, training_tokens: int) -> None:
        # An n-gram is hashed as 64-bit words, so n is a multiple of 4.
        tokens_per_byte = len(field.tokens) / field.index["bytes"].sum()
        self.n = max(4 * round(PASSAGE_BYTES * tokens_per_byte / 4), _ANCHOR_TOKENS)

        gap_for_speed = min(training_tokens // _ENOUGH_TRAINING_ANCHORS, self.n // 4)
        gap_for_memory = ranges.total_length(pieces) // _MAX_VALIDATION_ANCHORS
        self.gap = max(gap_for_speed, gap_for_memory, 1)

        all_positions = [np.empty(0, np.int64)]
        all_hashes = [np.empty(0, np.uint64)]
        for positions, hashes in self._anchored_ngrams(field, pieces):
            all_positions.append(positions)
            all_hashes.append(hashes)
        self.positions: Positions = np.concatenate(all_positions)
        self._sorted_hashes, self.ngram_ids = np.unique(np.concatenate(all_hashes), return_inverse=True)

    def find_in(self, field: CachedTokens, pieces: Ranges, max_copies: int) -> Copies:
        """Counts the copies of this index's n-grams in another text, which is these `pieces` of `field`.

        Positions are kept only for the n-grams with at most `max_copies` copies, which bounds the memory.
        """
        counts = np.zeros(len(self._sorted_hashes), np.int64)
        all_positions = [np.empty(0, np.int64)]
        all_ids = [np.empty(0, np.int64)]
        for positions, ids in self._matches(field, pieces):
            np.add.at(counts, ids, 1)
            is_rare_so_far = counts[ids] <= max_copies
            all_positions.append(positions[is_rare_so_far])
            all_ids.append(ids[is_rare_so_far])
        positions = np.concatenate(all_positions)
        ids = np.concatenate(all_ids)
        is_rare = counts[ids] <= max_copies
        return Copies(counts[self.ngram_ids], positions[is_rare], ids[is_rare])

    def passages_at(self, positions: Positions, pieces: Ranges) -> Ranges:
        """The passages that hold the n-grams at these positions, each clipped to its piece."""
        margin = _MARGIN_GAPS * (self.gap - 1)
        passages = positions[:, None] + np.array([-margin, self.n + margin])
        piece_starts, piece_ends = pieces[ranges.locate(pieces, positions)].T
        return ranges.merged(np.clip(passages, piece_starts[:, None], piece_ends[:, None]))

    def _matches(self, field: CachedTokens, pieces: Ranges) -> Iterator[tuple[Positions, Int64[np.ndarray, "matches"]]]:
        """The positions and ids of another text's n-grams that are in this index, a block at a time."""
        known = self._sorted_hashes
        if not len(known):
            return
        # Most n-grams are not in the index. A table of its hashes' leading bits says so faster than a search does.
        prefix_bits = len(known).bit_length() + 4
        shift = 64 - prefix_bits
        is_known_prefix = np.zeros(1 << prefix_bits, bool)
        is_known_prefix[known >> shift] = True
        for positions, hashes in self._anchored_ngrams(field, pieces):
            is_candidate = is_known_prefix[(hashes >> shift).view(np.int64)]
            candidates = hashes[is_candidate]
            ids = np.minimum(np.searchsorted(known, candidates), len(known) - 1)
            is_match = known[ids] == candidates
            yield positions[is_candidate][is_match], ids[is_match]

    def _anchored_ngrams(self, field: CachedTokens, pieces: Ranges) -> Iterator[tuple[Positions, Hashes]]:
        """The positions and hashes of the anchored n-grams that lie within one piece, a block at a time."""
        # In Fortran order each column is contiguous, so a search in it makes no copy.
        pieces = np.asfortranarray(pieces[ranges.lengths(pieces) >= self.n])
        piece_starts, piece_ends = pieces.T
        # An n-gram's hash is the dot product of its 64-bit words with these odd numbers, modulo 2^64.
        words_per_ngram = self.n * field.tokens.itemsize // 8
        multipliers = splitmix64(np.arange(words_per_ngram)) | 1

        for block_start in range(0, len(field.tokens) - self.n + 1, _BLOCK_TOKENS):
            block_end = block_start + _BLOCK_TOKENS
            first = np.searchsorted(piece_ends, block_start, side="right")
            stop = np.searchsorted(piece_starts, block_end)
            pieces_in_block = pieces[first:stop]
            if not len(pieces_in_block):
                continue
            tokens = field.read(block_start, block_end + self.n - 1)
            ngrams = sliding_window_view(tokens, self.n)
            anchors = np.flatnonzero(self._is_anchor(tokens)[: len(ngrams)])
            anchors = anchors[ranges.contains(pieces_in_block, block_start + anchors, self.n)]
            yield block_start + anchors, np.einsum("nw,w->n", ngrams[anchors].view(np.uint64), multipliers)

    def _is_anchor(self, tokens: UInt[np.ndarray, "tokens"]) -> Bool[np.ndarray, "positions"]:
        """A position is an anchor if a 16-bit hash of its next `_ANCHOR_TOKENS` is among the lowest 1 / `gap`."""
        # Each step joins the hashes of two neighbouring spans into that of a span of twice the length.
        hashes = tokens.astype(np.uint16, copy=False)
        for span, multiplier in ((1, 0x9E37), (2, 0x79B9), (4, 0x7F4B), (8, 0x85EB)):
            hashes = hashes[:-span] * np.uint16(multiplier) + hashes[span:]
        hashes = hashes * np.uint16(0xC2B3) + np.uint16(0x8001)
        return hashes <= 0xFFFF // self.gap


def overlap_fraction(validation: CachedTokens, training: CachedTokens) -> float:
    """The fraction of the validation tokens that lies in copies of training documents, or in passages of them."""
    is_copy = np.isin(validation.index["hash"], training.index["hash"])
    tokens_in_copies = validation.index["length"][is_copy].sum()
    other_documents = validation.documents()[~is_copy]
    ngrams = NgramIndex(validation, other_documents, len(training.tokens))
    counts = ngrams.find_in(training, training.documents(), max_copies=0).counts
    return float(tokens_in_copies + tokens_in_passages(ngrams, counts, other_documents)) / len(validation.tokens)


def tokens_in_passages(ngrams: NgramIndex, counts: Int64[np.ndarray, "anchors"], pieces: Ranges) -> float:
    """Estimates how many tokens of the indexed `pieces` lie in shared passages, from the `counts` of their `Copies`."""
    fraction_found = np.count_nonzero(counts) / max(len(counts), 1)
    lengths = ranges.lengths(pieces)
    return float(fraction_found * lengths[lengths >= ngrams.n].sum())
