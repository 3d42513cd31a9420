"""Holds a share of a text out for validation, so that no long passage is on both sides."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt

from attnlab.data import ranges
from attnlab.data.cache import Stored
from attnlab.data.passages import NgramIndex, scrambled, tokens_in_passages
from attnlab.data.ranges import Ranges
from attnlab.data.tokenizers import Tokenizer

_TOLERANCE = 0.1  # by which the held-out text may miss its size, rather than cut a document
# A passage with this many copies in the training text loses those. One with more, such as a licence, is boilerplate,
# and leaves the validation text instead. The second limit is tried if the first leaves too little to validate on.
_MOST_COPIES = (4, 64)
_ENOUGH_KEPT = 0.8  # of the validation text. With less, more is held out
_LEAST_KEPT = 0.1  # of either side. With less, the text is all repetition, and its sides cannot be told apart
_READ_TOKENS = 1 << 18


class Split(NamedTuple):
    """Each side is a list of pieces of the stored stream. A piece is a document, or a part of one."""

    training: Ranges
    validation: Ranges
    shared: float = 0.0  # the share of the validation tokens that is in passages of the training text


def can_split(stored: Stored, paired: bool) -> bool:
    hashes = stored.records["hash"]
    return bool((hashes != hashes[0]).any() or (not paired and stored.records["length"][0] > 2))


def hold_out(fields: list[Stored], share: float, tokenizer: Tokenizer) -> Split:
    """Splits the first field. If there are two, they are pairs, and no document is cut."""
    whole = _by_size(fields, share, tokenizer)
    for most_copies in _MOST_COPIES:
        split, shared = _separated(fields, whole, most_copies, tokenizer)
        kept = _size(split.validation) / _size(whole.validation)
        if kept >= _ENOUGH_KEPT:
            break
    if _LEAST_KEPT <= kept < _ENOUGH_KEPT:
        split, _ = _separated(fields, _by_size(fields, min(share / kept, 0.5), tokenizer), most_copies, tokenizer)
    is_usable = all(
        _size(after) >= _LEAST_KEPT * _size(before) for after, before in zip(split[:2], whole, strict=False)
    )
    return split if is_usable else whole._replace(shared=shared)


def between_characters(tokens: UInt[np.ndarray, "stream"], position: int, first: int, tokenizer: Tokenizer) -> int:
    """`position`, or the nearest one before it and after `first` at which a character begins."""
    nearby = range(position, max(position - 4, first), -1)
    return next((at for at in nearby if not tokenizer.decode(tokens[at : at + 4]).startswith("\ufffd")), position)


def _size(pieces: Ranges) -> int:
    return int(ranges.lengths(pieces).sum())


def _by_size(fields: list[Stored], share: float, tokenizer: Tokenizer) -> Split:
    """Sizes are in bytes and the order is that of the documents, so that every tokenizer holds out the same text."""
    stored = fields[0]
    sizes = np.sum([field.records["bytes"] for field in fields], axis=0)
    may_cut = (stored.records["length"] > 2) & (len(fields) == 1)
    fractions = _held_fractions(stored.records["hash"], sizes, may_cut, share)
    documents = stored.documents()
    cuts = np.where(fractions == 1, documents[:, 0], documents[:, 1])
    if (is_cut := (fractions > 0) & (fractions < 1)).any():  # one document, with its copies
        index = is_cut.argmax()
        cuts[is_cut] -= _tail_tokens(stored, *documents[index].tolist(), fractions[index] * sizes[index], tokenizer)
    heads = np.stack([documents[:, 0], cuts], axis=1)
    tails = np.stack([cuts, documents[:, 1]], axis=1)
    return Split(heads[fractions < 1], tails[fractions > 0])


def _held_fractions(
    hashes: UInt[np.ndarray, "documents"], sizes: Int[np.ndarray, "documents"], may_cut: np.ndarray, share: float
) -> Float[np.ndarray, "documents"]:
    """How much of each document to hold out. Copies form a group, and are treated alike.

    Short documents and long ones each give their own share, so that neither kind stands in for the whole text.
    """
    _, firsts, group_of = np.unique(hashes, return_index=True, return_inverse=True)
    group_sizes = np.bincount(group_of, weights=sizes)
    target = share * group_sizes.sum()
    slack = _TOLERANCE * target
    shuffled = np.argsort(scrambled(firsts))
    is_long = sizes[firsts[shuffled]] > 2 * slack
    is_small = group_sizes[shuffled] <= 2 * slack
    long, short, repeated = shuffled[is_long], shuffled[is_small], shuffled[~is_long & ~is_small]

    fractions = np.zeros(len(firsts))
    running_sizes = np.cumulative_sum(group_sizes[short], include_initial=True)
    count = np.argmin(np.abs(running_sizes - (target - share * group_sizes[long].sum())))
    fractions[short[:count]] = 1
    missing = target - running_sizes[count]
    for group in (*long, *repeated):
        if missing <= slack:
            break
        if group_sizes[group] <= missing + slack:
            fractions[group] = 1
        elif may_cut[firsts[group]]:
            fractions[group] = missing / group_sizes[group]
        missing -= fractions[group] * group_sizes[group]
    if not fractions.any():
        fractions[np.argmin(group_sizes)] = 1
    return fractions[group_of]


def _tail_tokens(stored: Stored, start: int, end: int, byte_count: float, tokenizer: Tokenizer) -> int:
    """How many of a document's last tokens hold about that many bytes. Both sides get at least one."""
    cut = end
    while byte_count > 0 and cut > start + 2:
        tokens = stored.read(max(cut - _READ_TOKENS, start + 2), cut)
        running_bytes = np.cumsum(tokenizer.byte_lengths[tokens[::-1]])
        count = min(int(np.searchsorted(running_bytes, byte_count)) + 1, len(tokens))
        byte_count -= running_bytes[count - 1]
        cut -= count
    return end - between_characters(stored.tokens, cut, start + 1, tokenizer)


def _separated(fields: list[Stored], split: Split, most_copies: int, tokenizer: Tokenizer) -> tuple[Split, float]:
    """The split with each shared passage left on one side only, and the share of validation tokens that were shared."""
    stored = fields[0]
    index = NgramIndex(stored, split.validation, len(stored.tokens))
    copies = index.find_in(stored, split.training, most_copies)

    def without(pieces: Ranges, positions: ranges.Positions) -> Ranges:
        passages = index.passages_at(positions, pieces)
        is_inside = ~np.isin(passages, pieces)
        passages[is_inside] = [
            between_characters(stored.tokens, at, 0, tokenizer) for at in passages[is_inside].tolist()
        ]
        return ranges.subtract(pieces, ranges.merged(passages), shortest=index.n if len(fields) == 1 else np.inf)

    validation = without(split.validation, index.positions[copies.counts > most_copies])
    # An n-gram that straddles the end of boilerplate has few copies, but it has left with the boilerplate.
    still_held = index.ngram_ids[ranges.contains(validation, index.positions, index.n)]
    training = without(split.training, copies.positions[np.isin(copies.ngram_ids, still_held)])
    shared = tokens_in_passages(index, copies.counts, split.validation) / _size(split.validation)
    return Split(training, validation), shared
