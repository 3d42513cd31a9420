"""Loads a text as a corpus of tokens, whole or as a training and a validation split.

A source has one field, or two if it holds pairs. The private functions here serve both cases, with a list that has a
corpus for each field.
"""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import xxhash
from jaxtyping import Int, Int32, Int64, Shaped, UInt

from attnlab.data import holdout
from attnlab.data.cache import CachedTokens, memoized, tokenise
from attnlab.data.document_split import split_documents
from attnlab.data.passages import overlap_fraction
from attnlab.data.ranges import Ranges
from attnlab.data.sources import Data, Source
from attnlab.data.subsets import Subset, subsets_of_pieces
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

_SPLIT_FORMAT = 1  # Raise this when the same tokens would be split, or their overlap measured, in another way.
_MIN_REPORTED_FRACTION = 0.0005  # A smaller fraction of a text would be printed as 0.0%.


class Corpus:
    """A stream of tokens in which every document is `[start_id, *its tokens]`. It is a view, and copies no tokens.

    Attributes:
        name: Says in words which text this is.
        offsets: The position at which each document starts, and lastly the length of the stream.
        byte_count: The size of the text in UTF-8.
        lost_share: The fraction of the source's bytes that the tokenizer drops or changes, measured on a sample.
        shared_with_training: For a validation text, the fraction of its tokens that lies in documents or long passages
            which the training text has too. It is None if that was not measured.
    """

    name = "text"
    lost_share = 0.0
    shared_with_training: float | None = None

    def __init__(
        self, tokens: UInt[np.ndarray, "stored"], index: Shaped[np.ndarray, "documents"], runs: Ranges | None = None
    ) -> None:
        """The stream is the ranges `runs` of `tokens`, end to end, or all of `tokens` if that is None.

        `index` has one `RECORD` for each document of the stream.
        """
        if runs is None:
            runs = np.array([[0, len(tokens)]])
        starts, ends = runs.T
        self._tokens = tokens
        self._index = index
        self._run_ends = np.cumsum(ends - starts)  # These are positions in the stream.
        self._run_shifts = ends - self._run_ends  # Adding these turns a position in the stream into one in `tokens`.
        self.offsets: Int64[np.ndarray, "documents+1"] = np.cumulative_sum(index["length"], include_initial=True)
        self.byte_count = int(index["bytes"].sum())

    @cached_property
    def fingerprint(self) -> str:
        """A hash that depends on the tokens and the documents' boundaries, and on nothing else."""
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
        index = range(len(self._index))[index]  # As in a list, a negative index counts from the end.
        return self.take(np.arange(self.offsets[index] + 1, self.offsets[index + 1]))


class Pairs(NamedTuple):
    """A parallel corpus: document i of `source` and document i of `target` are a pair."""

    source: Corpus
    target: Corpus


def load_corpus(data: Data, tokenizer: Tokenizer) -> Corpus:
    """All of `data.source`, with nothing held out.

    If its files are named as splits, this is `data.split`, or by default the validation or else the test split.
    """
    [corpus] = _load_whole(Source(data, paired=False, held_out=True), tokenizer)
    return corpus


def load_pairs(data: Data, tokenizer: Tokenizer) -> Pairs:
    """As `load_corpus`, for pairs."""
    return Pairs(*_load_whole(Source(data, paired=True, held_out=True), tokenizer))


def read_pairs(data: Data) -> Iterator[tuple[str, str]]:
    """The text of the pairs of `load_pairs`, in the same order."""
    return cast(Iterator[tuple[str, str]], Source(data, paired=True, held_out=True).rows())


def load_splits(data: Data, tokenizer: Tokenizer) -> tuple[Corpus, Corpus]:
    """The training and the validation text."""
    [training], [validation] = _load_splits(data, tokenizer, paired=False)
    return training, validation


def load_pair_splits(data: Data, tokenizer: Tokenizer) -> tuple[Pairs, Pairs]:
    """The training and the validation pairs."""
    training, validation = _load_splits(data, tokenizer, paired=True)
    return Pairs(*training), Pairs(*validation)


class _Splits(NamedTuple):
    training: list[Corpus]
    validation: list[Corpus]


def _load_whole(source: Source, tokenizer: Tokenizer) -> list[Corpus]:
    return [_corpus_of(field, source.name) for field in _tokenise(source, tokenizer)]


def _load_splits(data: Data, tokenizer: Tokenizer, paired: bool) -> _Splits:
    source = Source(data, paired)
    validation_data = data.validation() if data.validation_source else source.validation()
    if validation_data is None:
        splits = _automatic_splits(source, tokenizer)
    else:
        splits = _given_splits(source, Source(validation_data, paired, held_out=True), tokenizer)

    validation = splits.validation[0]
    overlap = validation.shared_with_training or 0
    if overlap >= _MIN_REPORTED_FRACTION:
        logger.warning(
            "%s of the validation text (%s) is in the training text too, as whole documents or long passages. "
            "Its loss will be too low.",
            f"{overlap:.1%}",
            validation.name,
        )
    return splits


def _given_splits(source: Source, validation_source: Source, tokenizer: Tokenizer) -> _Splits:
    """The splits when the user gives the validation text. It is used whole, and its overlap is only measured."""
    if not source.data.as_format_1:
        source.leave_out(validation_source.files)
    # The validation text is the smaller, so it goes first, and a mistake in it is reported sooner.
    validation_fields = _tokenise(validation_source, tokenizer)
    training_fields = _tokenise(source, tokenizer)

    def measure_overlap() -> dict[str, np.ndarray]:
        return {"shared": np.array(overlap_fraction(validation_fields[0], training_fields[0]))}

    training_entry = training_fields[0].path.parent.name
    measured = memoized(validation_fields[0], ["shared", _SPLIT_FORMAT, training_entry], measure_overlap)

    training = [_corpus_of(field, source.name) for field in training_fields]
    validation = [_corpus_of(field, validation_source.name) for field in validation_fields]
    for corpus in validation:
        corpus.shared_with_training = float(measured["shared"])
    return _Splits(training, validation)


def _automatic_splits(source: Source, tokenizer: Tokenizer) -> _Splits:
    """The splits when the validation text is held out of the source."""
    fields = _tokenise(source, tokenizer)
    fraction = source.data.validation_share
    if not holdout.can_split(fields[0], source.paired):
        unit = "source" if source.paired else "token or none"
        raise InputError(
            f"{source.name} is too small to split: it has one distinct {unit}. "
            "Give more text, or set Data.validation_source."
        )
    if source.data.as_format_1:
        training_subsets, validation_subsets = split_documents(fields, fraction, tokenizer)
        overlap = None
    else:
        key = ["split", _SPLIT_FORMAT, fraction]
        arrays = memoized(fields[0], key, lambda: _split_as_arrays(fields, fraction, tokenizer))
        training_subsets = _subsets_from_arrays(arrays, "training", len(fields))
        validation_subsets = _subsets_from_arrays(arrays, "validation", len(fields))
        overlap = float(arrays["shared"])

    training = _corpora_of_split(fields, training_subsets, f"of {source.name}")
    validation = _corpora_of_split(fields, validation_subsets, f"held out of {source.name}")
    for corpus in validation:
        corpus.shared_with_training = overlap

    kept_tokens = sum(int(corpus.offsets[-1]) for corpus in training + validation)
    dropped = 1 - kept_tokens / sum(len(field.tokens) for field in fields)
    if dropped >= _MIN_REPORTED_FRACTION:
        logger.info("%s of %s is left out, so that no long passage is on both sides.", f"{dropped:.1%}", source.name)
    return _Splits(training, validation)


def _split_as_arrays(fields: list[CachedTokens], fraction: float, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """Holds out the validation text, and returns each field's `Subset` in each split as arrays for the cache."""
    splits = holdout.hold_out(fields, fraction, tokenizer)
    arrays = {"shared": np.array(splits.overlap)}
    for split, pieces in (("training", splits.training), ("validation", splits.validation)):
        for number, subset in enumerate(subsets_of_pieces(fields, pieces, tokenizer)):
            arrays[f"{split} {number} index"] = subset.index
            arrays[f"{split} {number} runs"] = subset.runs
    return arrays


def _subsets_from_arrays(arrays: dict[str, np.ndarray], split: str, field_count: int) -> list[Subset]:
    return [
        Subset(arrays[f"{split} {number} index"], arrays[f"{split} {number} runs"]) for number in range(field_count)
    ]


def _corpora_of_split(fields: list[CachedTokens], subsets: list[Subset], name: str) -> list[Corpus]:
    """The corpus of each field in one split. Its name is `name`, after the split's percentage of the source's bytes."""
    total_bytes = sum(int(field.index["bytes"].sum()) for field in fields)
    split_bytes = sum(int(subset.index["bytes"].sum()) for subset in subsets)
    name = f"{split_bytes / total_bytes:.1%} {name}"
    return [_corpus_of(field, name, subset) for field, subset in zip(fields, subsets, strict=True)]


def _corpus_of(field: CachedTokens, name: str, subset: Subset | None = None) -> Corpus:
    corpus = Corpus(field.tokens, field.index) if subset is None else Corpus(field.tokens, subset.index, subset.runs)
    corpus.name = name
    corpus.lost_share = field.lost_share
    return corpus


def _tokenise(source: Source, tokenizer: Tokenizer) -> list[CachedTokens]:
    """Tokenises the source, and warns if the tokenizer loses some of its text."""
    fields = tokenise(source, tokenizer)
    lost_share = max(field.lost_share for field in fields)
    if lost_share >= _MIN_REPORTED_FRACTION:
        logger.warning(
            "The tokenizer %s drops or changes %s of the bytes of %s, so bits per byte will be too low.",
            tokenizer.name,
            f"{lost_share:.1%}",
            source.name,
        )
    return fields
