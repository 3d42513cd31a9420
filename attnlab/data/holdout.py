"""The automatic validation split: it holds out a fraction of a text, with no long passage in both splits.

There are two stages. `_split_by_size` chooses the documents to hold out, and cuts at most one distinct document to
reach the size. `_deduplicated` then removes each passage that both splits have from one of them.

A split is a list of pieces. A piece is a range of the cached tokens that is a document, or a part of one.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt

from attnlab.data import ranges
from attnlab.data.cache import READ_TOKENS, CachedTokens
from attnlab.data.passages import NgramIndex, splitmix64, tokens_in_passages
from attnlab.data.ranges import Ranges, total_length
from attnlab.data.tokenizers import Tokenizer

# The validation text may miss its size by this fraction, if that saves cutting a document.
_SIZE_TOLERANCE = 0.1
# A shared passage with at most this many copies in the training text is removed from the training text. One with more,
# such as a licence, is boilerplate, and is removed from the validation text instead. The second limit is tried if the
# first leaves too little to validate on.
_MAX_COPIES = (4, 16)
# If deduplication leaves less than this fraction of the validation text, more is held out.
_ENOUGH_KEPT = 0.8
# If it leaves less than this fraction of either split, the text is mostly repetition, and nothing is removed.
_MIN_KEPT = 0.1
_MAX_CHARACTER_BYTES = 4  # In UTF-8. So a character also takes at most this many tokens.


class Split(NamedTuple):
    """The pieces of the training and the validation text."""

    training: Ranges
    validation: Ranges
    overlap: float = 0.0  # The fraction of the validation tokens that lies in passages of the training text.


def can_split(field: CachedTokens, paired: bool) -> bool:
    """Whether there are two distinct documents, or one that may be cut and has two tokens after its start token."""
    hashes = field.index["hash"]
    if (hashes != hashes[0]).any():
        return True
    return not paired and bool(field.index["length"][0] > 2)


def hold_out(fields: list[CachedTokens], fraction: float, tokenizer: Tokenizer) -> Split:
    """Splits the first field, with about `fraction` of the bytes for validation.

    If there are two fields, their documents are pairs, and none is cut.
    """
    by_size = _split_by_size(fields, fraction, tokenizer)
    for max_copies in _MAX_COPIES:
        split, overlap = _deduplicated(fields, by_size, max_copies, tokenizer)
        kept = total_length(split.validation) / total_length(by_size.validation)
        if kept >= _ENOUGH_KEPT:
            break
    if _MIN_KEPT <= kept < _ENOUGH_KEPT:
        larger = _split_by_size(fields, min(fraction / kept, 0.5), tokenizer)
        split, _ = _deduplicated(fields, larger, max_copies, tokenizer)

    training_kept = total_length(split.training) / total_length(by_size.training)
    validation_kept = total_length(split.validation) / total_length(by_size.validation)
    if min(training_kept, validation_kept) < _MIN_KEPT:
        return by_size._replace(overlap=overlap)
    return split


def character_start(tokens: UInt[np.ndarray, "stream"], position: int, after: int, tokenizer: Tokenizer) -> int:
    """Moves a cut at `position` back to where a character begins, since one character may take several tokens.

    The result is greater than `after`. If there is no such position nearby, it is `position`.
    """
    for candidate in range(position, max(position - _MAX_CHARACTER_BYTES, after), -1):
        text = tokenizer.decode(tokens[candidate : candidate + _MAX_CHARACTER_BYTES])
        if not text.startswith("\N{REPLACEMENT CHARACTER}"):
            return candidate
    return position


def _character_start_in_file(field: CachedTokens, position: int, tokenizer: Tokenizer) -> int:
    """As `character_start`, but it reads the file, so that calls at many positions map no pages into memory."""
    first = max(position - _MAX_CHARACTER_BYTES, 0)
    tokens = field.read(first, position + _MAX_CHARACTER_BYTES)
    return first + character_start(tokens, position - first, 0, tokenizer)


def _split_by_size(fields: list[CachedTokens], fraction: float, tokenizer: Tokenizer) -> Split:
    """Holds out `fraction` of the bytes, without regard to shared passages.

    The choice depends on the documents' order and their sizes in bytes, so every tokenizer holds out the same text.
    """
    field = fields[0]
    sizes = np.sum([each.index["bytes"] for each in fields], axis=0)
    hashes = field.index["hash"]
    has_two_characters = (field.index["length"] > 2) & (sizes > _MAX_CHARACTER_BYTES)
    is_only_document = (hashes == hashes[0]).all()
    may_cut = (has_two_characters | is_only_document) & (len(fields) == 1)
    held_out = _held_out_fractions(hashes, sizes, may_cut, fraction)

    # Each document's head, before its cut, is for training, and its tail is for validation.
    starts, ends = field.documents().T
    cuts = np.where(held_out == 1, starts, ends)
    is_cut = (held_out > 0) & (held_out < 1)  # This holds for at most one document, and its copies.
    if is_cut.any():
        document = is_cut.argmax()
        tail_bytes = held_out[document] * sizes[document]
        cuts[is_cut] -= _tail_tokens(field, int(starts[document]), int(ends[document]), tail_bytes, tokenizer)
    heads = np.stack([starts, cuts], axis=1)
    tails = np.stack([cuts, ends], axis=1)
    return Split(training=heads[held_out < 1], validation=tails[held_out > 0])


def _held_out_fractions(
    hashes: UInt[np.ndarray, "documents"],
    sizes: Int[np.ndarray, "documents"],
    may_cut: Bool[np.ndarray, "documents"],
    fraction: float,
) -> Float[np.ndarray, "documents"]:
    """How much of each document to hold out, from 0 to 1. Identical documents form a group, and are treated alike.

    Short documents and long ones each give `fraction` of their bytes, so that the validation text has both kinds.
    """
    _, first_of_group, group_of_document = np.unique(hashes, return_index=True, return_inverse=True)
    group_sizes = np.bincount(group_of_document, weights=sizes)
    target = fraction * group_sizes.sum()
    tolerance = _SIZE_TOLERANCE * target

    shuffled = np.argsort(splitmix64(first_of_group))
    is_long = sizes[first_of_group[shuffled]] > 2 * tolerance
    is_short = group_sizes[shuffled] <= 2 * tolerance
    long_groups = shuffled[is_long]
    short_groups = shuffled[is_short]
    repeated_groups = shuffled[~is_long & ~is_short]  # These are short documents with many copies.

    # First, short groups are held out whole, until they come nearest to their part of the target.
    held_out = np.zeros(len(first_of_group))
    short_target = target - fraction * group_sizes[long_groups].sum()
    running_sizes = np.cumulative_sum(group_sizes[short_groups], include_initial=True)
    count = np.argmin(np.abs(running_sizes - short_target))
    held_out[short_groups[:count]] = 1

    # The other groups make up the rest: whole where they fit, and otherwise by cutting one.
    missing = target - running_sizes[count]
    for group in (*long_groups, *repeated_groups):
        if missing <= tolerance:
            break
        if group_sizes[group] <= missing + tolerance:
            held_out[group] = 1
        elif may_cut[first_of_group[group]]:
            held_out[group] = missing / group_sizes[group]
        missing -= held_out[group] * group_sizes[group]

    if not held_out.any():
        held_out[np.argmin(group_sizes)] = 1
    return held_out[group_of_document]


def _tail_tokens(field: CachedTokens, start: int, end: int, byte_count: float, tokenizer: Tokenizer) -> int:
    """How many of the last tokens of the document [start, end) hold about that many bytes.

    The head and the tail each keep at least one character.
    """
    first_token = start + 1  # The start token comes before it.
    past_first_character = min(first_token + _MAX_CHARACTER_BYTES, end - 1)
    earliest_cut = character_start(field.tokens, past_first_character, first_token, tokenizer)
    cut = end
    while byte_count > 0 and cut > earliest_cut:
        tokens = field.read(max(cut - READ_TOKENS, earliest_cut), cut)
        bytes_from_end = np.cumsum(tokenizer.byte_lengths[np.flip(tokens)])
        count = min(int(np.searchsorted(bytes_from_end, byte_count)) + 1, len(tokens))
        byte_count -= bytes_from_end[count - 1]
        cut -= count
    return end - character_start(field.tokens, cut, first_token, tokenizer)


def _deduplicated(
    fields: list[CachedTokens], split: Split, max_copies: int, tokenizer: Tokenizer
) -> tuple[Split, float]:
    """Removes each passage that both splits have from one of them, as `_MAX_COPIES` describes.

    Returns the new split, and the fraction of the validation tokens that were in such passages.
    """
    field = fields[0]
    ngrams = NgramIndex(field, split.validation, len(field.tokens))
    copies = ngrams.find_in(field, split.training, max_copies)
    # What is left of a document is dropped if it is shorter than an n-gram. A pair is always dropped whole.
    min_remnant = ngrams.n if len(fields) == 1 else np.inf

    def without_passages(pieces: Ranges, ngram_positions: ranges.Positions) -> Ranges:
        passages = ngrams.passages_at(ngram_positions, pieces)
        is_new_edge = ~np.isin(passages, pieces)
        new_edges = passages[is_new_edge].tolist()
        passages[is_new_edge] = [_character_start_in_file(field, edge, tokenizer) for edge in new_edges]
        return ranges.subtract(pieces, ranges.merged(passages), min_remnant)

    is_boilerplate = copies.counts > max_copies
    validation = without_passages(split.validation, ngrams.positions[is_boilerplate])
    # An n-gram that straddles the end of boilerplate has few copies, but it has just left the validation text with the
    # boilerplate. The training text may keep its copies.
    still_in_validation = ngrams.ngram_ids[ranges.contains(validation, ngrams.positions, ngrams.n)]
    training = without_passages(split.training, copies.positions[np.isin(copies.ngram_ids, still_in_validation)])

    overlap = tokens_in_passages(ngrams, copies.counts, split.validation) / total_length(split.validation)
    return Split(training, validation), overlap
