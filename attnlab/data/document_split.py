"""The validation split of `Data.splitting='documents'`, which the runs of format 1 have.

Its results must never change, or those runs could not resume. New runs use `holdout.py`.
"""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Int, UInt

from attnlab.data import ranges
from attnlab.data.cache import CachedTokens
from attnlab.data.holdout import character_start
from attnlab.data.subsets import Subset
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.writer import RECORD

_DECODE_TOKENS = 1 << 18  # This many tokens are decoded at a time.


def split_documents(
    fields: list[CachedTokens], fraction: float, tokenizer: Tokenizer
) -> tuple[list[Subset], list[Subset]]:
    """The training and the validation subset of each field.

    About `fraction` of the tokens is held out as whole documents or, if there is one distinct document, as its tail.
    """
    hashes = fields[0].index["hash"]
    if (hashes == hashes[0]).all():
        head, tail = _head_and_tail(fields[0], fraction, tokenizer)
        return [head], [tail]
    lengths = np.sum([field.index["length"] for field in fields], axis=0)
    is_held_out = _hold_out(hashes, lengths, fraction)
    training = [_whole_documents(field, ~is_held_out) for field in fields]
    validation = [_whole_documents(field, is_held_out) for field in fields]
    return training, validation


def _whole_documents(field: CachedTokens, is_chosen: Bool[np.ndarray, "documents"]) -> Subset:
    return Subset(field.index[is_chosen], ranges.joined(field.documents()[is_chosen]))


def _hold_out(
    hashes: UInt[np.ndarray, "documents"], lengths: Int[np.ndarray, "documents"], fraction: float
) -> Bool[np.ndarray, "documents"]:
    """Which documents to validate on. Identical documents form one group, and sorting by hash shuffles the groups."""
    _, group_of_document = np.unique(hashes, return_inverse=True)
    group_sizes = np.bincount(group_of_document, weights=lengths)
    target = fraction * group_sizes.sum()

    # The first choice is the one group that is nearest to the target size, and holds at most half of the text.
    errors = np.where(group_sizes <= group_sizes.sum() / 2, np.abs(group_sizes - target), np.inf)
    chosen = np.argmin(errors, keepdims=True)

    # Many small groups are a better sample than one large one, unless together they fall well short.
    small_groups = np.flatnonzero(group_sizes <= target / 2)
    if small_groups.size:
        running_errors = np.abs(np.cumsum(group_sizes[small_groups]) - target)
        if running_errors.min() <= max(errors.min(), target / 4):
            chosen = small_groups[: np.argmin(running_errors) + 1]
    return np.isin(group_of_document, chosen)


def _head_and_tail(field: CachedTokens, fraction: float, tokenizer: Tokenizer) -> tuple[Subset, Subset]:
    """Cuts the first document in two between characters, so that the tail has about `fraction` of its tokens."""
    length, byte_count, digest = field.index[0].tolist()
    tokens = field.tokens[:length]
    nominal_cut = length - max(1, round(fraction * (length - 1)))

    # The tail is decoded in blocks to count its bytes.
    block_starts = [character_start(tokens, at, 1, tokenizer) for at in range(nominal_cut, length, _DECODE_TOKENS)]
    blocks = (tokens[start:end] for start, end in pairwise([*block_starts, length]))
    tail_bytes = sum(len(tokenizer.decode(block).encode()) for block in blocks)
    cut = block_starts[0]

    # The tail borrows the document's start token, and its hash is the complement of the head's.
    head_index = np.array([(cut, max(byte_count - tail_bytes, 1), digest)], RECORD)
    tail_index = np.array([(1 + length - cut, tail_bytes, ~digest % 2**64)], RECORD)
    head = Subset(head_index, runs=np.array([[0, cut]]))
    tail = Subset(tail_index, runs=np.array([[0, 1], [cut, length]]))
    return head, tail
