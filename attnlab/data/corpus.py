"""Tokenised text as one stream of documents, and its split into training and validation text."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import xxhash
from jaxtyping import Int, Int32, Int64, Shaped, UInt

from attnlab.data import holdout, ranges
from attnlab.data.cache import Stored, remembered, tokenise
from attnlab.data.document_split import split_documents
from attnlab.data.passages import shared_share
from attnlab.data.ranges import Ranges
from attnlab.data.sources import Data, Source
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

_SPLIT_FORMAT = 1  # raise it when the same tokens would be split or measured in another way
_READ_TOKENS = 1 << 18
_NOTABLE_SHARE = 0.0005  # of a text. Less would be reported as 0.0%


class Corpus:
    """A stream in which every document is `[start_id, *its tokens]`: a view of runs of the cached tokens."""

    name = "text"  # says in words which text this is
    lost_share = 0.0  # of a sample of the source's bytes, which the tokenizer drops or changes
    # Of validation text: the share of its tokens that lies in documents or long passages of the training text.
    shared_with_training: float | None = None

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
    """All of `data.source`. Of files that are named as splits, it is `data.split`, or else the held-out one."""
    return _whole(Source(data, paired=False, held_out=True), tokenizer)[0]


def load_pairs(data: Data, tokenizer: Tokenizer) -> Pairs:
    """As `load_corpus`, for pairs."""
    return Pairs(*_whole(Source(data, paired=True, held_out=True), tokenizer))


def read_pairs(data: Data) -> Iterator[tuple[str, str]]:
    """The text of the pairs of `load_pairs`, in the same order."""
    return cast(Iterator[tuple[str, str]], Source(data, paired=True, held_out=True).rows())


def load_splits(data: Data, tokenizer: Tokenizer) -> tuple[Corpus, Corpus]:
    """The training and the validation text."""
    [train], [validation] = _load_splits(data, tokenizer, paired=False)
    return train, validation


def load_pair_splits(data: Data, tokenizer: Tokenizer) -> tuple[Pairs, Pairs]:
    """The training and the validation pairs."""
    train, validation = _load_splits(data, tokenizer, paired=True)
    return Pairs(*train), Pairs(*validation)


type _Sides = tuple[list[Corpus], list[Corpus]]  # training and validation, with a corpus for each field


def _view(stored: Stored, name: str, index: np.ndarray | None = None, runs: Ranges | None = None) -> Corpus:
    corpus = Corpus(stored.tokens, stored.records if index is None else index, runs)
    corpus.name = name
    corpus.lost_share = stored.lost_share
    return corpus


def _tokenise(source: Source, tokenizer: Tokenizer) -> list[Stored]:
    fields = tokenise(source, tokenizer)
    if (lost := max(stored.lost_share for stored in fields)) >= _NOTABLE_SHARE:
        logger.warning(
            "The tokenizer %s drops or changes %s of the bytes of %s, so bits per byte will be too low.",
            *(tokenizer.name, f"{lost:.1%}", source.name),
        )
    return fields


def _whole(source: Source, tokenizer: Tokenizer) -> list[Corpus]:
    return [_view(stored, source.name) for stored in _tokenise(source, tokenizer)]


def _load_splits(data: Data, tokenizer: Tokenizer, paired: bool) -> _Sides:
    source = Source(data, paired)
    if validation_data := data.validation() if data.validation_source else source.validation():
        train, validation = _given_sides(source, Source(validation_data, paired, held_out=True), tokenizer)
    else:
        train, validation = _automatic_sides(source, tokenizer)
    if (shared := validation[0].shared_with_training or 0) >= _NOTABLE_SHARE:
        logger.warning(
            "%s of the validation text (%s) is in the training text too, as whole documents or long passages. "
            "Its loss will be too low.",
            *(f"{shared:.1%}", validation[0].name),
        )
    return train, validation


def _given_sides(source: Source, validation_source: Source, tokenizer: Tokenizer) -> _Sides:
    if not source.data.as_format_1:
        source.leave_out(validation_source.files)
    held = _tokenise(validation_source, tokenizer)  # first, as it is the quicker to fail
    kept = _tokenise(source, tokenizer)
    key = ["shared", _SPLIT_FORMAT, kept[0].path.parent.name]
    measured = remembered(held[0], key, lambda: {"shared": np.array(shared_share(held[0], kept[0]))})
    validation = [_view(stored, validation_source.name) for stored in held]
    for corpus in validation:
        corpus.shared_with_training = float(measured["shared"])
    return [_view(stored, source.name) for stored in kept], validation


def _automatic_sides(source: Source, tokenizer: Tokenizer) -> _Sides:
    fields = _tokenise(source, tokenizer)
    share = source.data.validation_share
    if not holdout.can_split(fields[0], source.paired):
        unit = "source" if source.paired else "token or none"
        raise InputError(
            f"{source.name} is too small to split: it has one distinct {unit}. "
            "Give more text, or set Data.validation_source."
        )
    if source.data.as_format_1:
        shared = None
        sides = split_documents(fields, share, tokenizer)
    else:
        arrays = remembered(fields[0], ["split", _SPLIT_FORMAT, share], lambda: _split(fields, share, tokenizer))
        shared = float(arrays["shared"])
        sides = [
            [(arrays[f"{side} {n} index"], arrays[f"{side} {n} runs"]) for n in range(len(fields))]
            for side in ("training", "validation")
        ]
    train, validation = (
        [_view(stored, source.name, *selection) for stored, selection in zip(fields, side, strict=True)]
        for side in sides
    )
    total_bytes = sum(int(stored.records["bytes"].sum()) for stored in fields)
    for side, words in ((train, "of"), (validation, "held out of")):
        side_share = sum(corpus.byte_count for corpus in side) / total_bytes
        for corpus in side:
            corpus.name = f"{side_share:.1%} {words} {source.name}"
    for corpus in validation:
        corpus.shared_with_training = shared
    return train, validation


def _split(fields: list[Stored], share: float, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """The index and the runs of each side and field, as the cache keeps them."""
    split = holdout.hold_out(fields, share, tokenizer)
    arrays = {"shared": np.array(split.shared)}
    documents = fields[0].documents()
    for side, pieces in (("training", split.training), ("validation", split.validation)):
        numbers = ranges.locate(documents, pieces[:, 0])
        for n, stored in enumerate(fields):
            whole = stored.documents()[numbers]
            index, runs = _as_documents(stored, numbers, whole, whole if n else pieces, tokenizer)
            arrays |= {f"{side} {n} index": index, f"{side} {n} runs": runs}
    return arrays


def _as_documents(
    stored: Stored, numbers: Int[np.ndarray, "pieces"], whole: Ranges, pieces: Ranges, tokenizer: Tokenizer
) -> tuple[Shaped[np.ndarray, "pieces"], Ranges]:
    """The index and the runs of a stream in which each piece, of the documents of these `numbers`, is a document."""
    index = stored.records[numbers]
    lacks_start = pieces[:, 0] > whole[:, 0]
    for place in np.flatnonzero((pieces != whole).any(axis=1)):
        start, end = pieces[place].tolist()
        digest = xxhash.xxh3_64(stored.tokens[: int(lacks_start[place])].tobytes())
        byte_count = 0
        for first in range(start, end, _READ_TOKENS):
            tokens = stored.read(first, min(first + _READ_TOKENS, end))
            digest.update(tokens.data)
            byte_count += tokenizer.byte_lengths.take(tokens).sum()
        index[place] = (end - start + lacks_start[place], byte_count, digest.intdigest())
    start_token = np.array([0, 1])  # the stream opens with one
    return index, ranges.joined(np.insert(pieces, np.flatnonzero(lacks_start), start_token, axis=0))
