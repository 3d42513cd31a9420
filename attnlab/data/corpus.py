"""Tokenised text as one stream of documents, and its split into training and validation text."""

import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import xxhash
from jaxtyping import Bool, Int, Int32, Int64, Shaped, UInt

from attnlab.data.cache import tokenise
from attnlab.data.sources import Data, Source
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.writer import RECORD
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

_DECODE_TOKENS = 1 << 18


class Corpus:
    """A stream in which every document is `[start_id, *its tokens]`: a view of runs of the cached tokens."""

    name = "text"  # says in words which text this is

    def __init__(
        self,
        tokens: UInt[np.ndarray, "stored"],
        index: Shaped[np.ndarray, "documents"],
        runs: Int64[np.ndarray, "runs 2"] | None = None,
    ) -> None:
        """`index` has one RECORD a document. `runs` are the [start, end) ranges of `tokens` to join; None is all."""
        runs = np.array([[0, len(tokens)]]) if runs is None else runs
        self._tokens, self._index = tokens, index
        self._run_ends = np.cumsum(runs[:, 1] - runs[:, 0])
        self._run_shifts = runs[:, 1] - self._run_ends
        self.offsets: Int64[np.ndarray, "documents+1"] = np.cumulative_sum(index["length"], include_initial=True)
        self.byte_count = int(index["bytes"].sum())

    @cached_property
    def fingerprint(self) -> str:
        """Follows the tokens and the documents' boundaries, and nothing else."""
        return xxhash.xxh3_128_hexdigest(self._index["hash"].tobytes() + self.offsets.tobytes())

    def take(self, positions: Int[np.ndarray, "*shape"]) -> Int32[np.ndarray, "*shape"]:
        """The tokens at these positions of the stream."""
        positions = np.asarray(positions, np.int64)
        if positions.size and not 0 <= positions.min() <= positions.max() < self.offsets[-1]:
            raise IndexError(f"Positions must lie in [0, {self.offsets[-1]}).")
        run = np.searchsorted(self._run_ends, positions, side="right") if len(self._run_ends) > 1 else 0
        return self._tokens.take(positions + self._run_shifts[run]).astype(np.int32)

    def document(self, index: int) -> Int32[np.ndarray, "tokens"]:
        """A document's tokens, without the start token."""
        index = range(len(self._index))[index]
        return self.take(np.arange(self.offsets[index] + 1, self.offsets[index + 1]))


class Pairs(NamedTuple):
    """Document i of `source` and document i of `target` are a pair."""

    source: Corpus
    target: Corpus


def load_corpus(data: Data, tokenizer: Tokenizer) -> Corpus:
    """All of `data.source`."""
    return _load(Source(data, paired=False), tokenizer)[0]


def load_pairs(data: Data, tokenizer: Tokenizer) -> Pairs:
    """All the pairs of `data.source`."""
    return Pairs(*_load(Source(data, paired=True), tokenizer))


def read_pairs(data: Data) -> Iterator[tuple[str, str]]:
    """The text of the pairs of `load_pairs`, in the same order."""
    return cast(Iterator[tuple[str, str]], Source(data, paired=True).rows())


def load_splits(data: Data, tokenizer: Tokenizer) -> tuple[Corpus, Corpus]:
    """The training and the validation text."""
    [train], [validation] = _load_splits(data, tokenizer, paired=False)
    return train, validation


def load_pair_splits(data: Data, tokenizer: Tokenizer) -> tuple[Pairs, Pairs]:
    """The training and the validation pairs."""
    train, validation = _load_splits(data, tokenizer, paired=True)
    return Pairs(*train), Pairs(*validation)


def _load(source: Source, tokenizer: Tokenizer) -> list[Corpus]:
    return [Corpus(*stored) for stored in tokenise(source, tokenizer)]


def _load_splits(data: Data, tokenizer: Tokenizer, paired: bool) -> tuple[list[Corpus], list[Corpus]]:
    source = Source(data, paired)
    if validation_data := data.validation():
        validation = _load(Source(validation_data, paired), tokenizer)  # first, as it is the quicker to fail
        train = _load(source, tokenizer)
        if seen := np.isin(validation[0]._index["hash"], train[0]._index["hash"]).sum():
            logger.warning(
                "%d of %d validation documents are in the training text too.", seen, len(validation[0]._index)
            )
        return train, validation
    whole = _load(source, tokenizer)
    hashes = whole[0]._index["hash"]
    if (hashes != hashes[0]).any():
        held = _hold_out(hashes, np.sum([corpus._index["length"] for corpus in whole], axis=0), data.validation_share)
        return [_select(corpus, ~held) for corpus in whole], [_select(corpus, held) for corpus in whole]
    if paired or whole[0].offsets[1] < 3:
        raise InputError(
            f"{source.name} is too small to split: it has one distinct {'source' if paired else 'token or none'}. "
            "Give more text, or set Data.validation_source."
        )
    head, tail = _split_tail(whole[0], data.validation_share, tokenizer)
    return [head], [tail]


def _hold_out(
    hashes: UInt[np.ndarray, "documents"], lengths: Int[np.ndarray, "documents"], share: float
) -> Bool[np.ndarray, "documents"]:
    """Which documents to validate on. Copies count as one group, and the order of the hashes is the shuffle."""
    _, group_of = np.unique(hashes, return_inverse=True)
    sizes = np.bincount(group_of, weights=lengths)
    target = share * sizes.sum()
    misses = np.where(sizes <= sizes.sum() / 2, np.abs(sizes - target), np.inf)
    chosen = np.argmin(misses, keepdims=True)
    small = np.flatnonzero(sizes <= target / 2)
    if small.size:
        running_misses = np.abs(np.cumsum(sizes[small]) - target)
        # Many small documents are a better sample than one large one, unless they fall well short.
        if running_misses.min() <= max(misses.min(), target / 4):
            chosen = small[: np.argmin(running_misses) + 1]
    return np.isin(group_of, chosen)


def _select(whole: Corpus, keep: Bool[np.ndarray, "documents"]) -> Corpus:
    edges = np.flatnonzero(np.diff(keep, prepend=False, append=False))
    return Corpus(whole._tokens, whole._index[keep], whole.offsets[edges].reshape(-1, 2))


def _split_tail(whole: Corpus, share: float, tokenizer: Tokenizer) -> tuple[Corpus, Corpus]:
    """The head and the tail of the first document."""
    end, byte_count, digest = whole._index[0].tolist()
    tokens = whole._tokens[:end]

    def between_characters(position: int) -> int:
        nearby = range(position, max(position - 4, 1), -1)
        return next((at for at in nearby if not tokenizer.decode(tokens[at : at + 4]).startswith("\ufffd")), position)

    nominal = end - max(1, round(share * (end - 1)))
    cuts = [*map(between_characters, range(nominal, end, _DECODE_TOKENS)), end]
    tail_bytes = sum(len(tokenizer.decode(tokens[start:stop]).encode()) for start, stop in pairwise(cuts))
    cut = cuts[0]
    head = np.array([(cut, max(byte_count - tail_bytes, 1), digest)], RECORD)
    tail = np.array([(1 + end - cut, tail_bytes, ~digest % 2**64)], RECORD)
    return Corpus(tokens, head, np.array([[0, cut]])), Corpus(tokens, tail, np.array([[0, 1], [cut, end]]))
