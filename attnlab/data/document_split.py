"""The split of `Data.splitting='documents'`, which the runs of format 1 have. Any change to it would orphan them."""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt

from attnlab.data import ranges
from attnlab.data.cache import Stored
from attnlab.data.holdout import between_characters
from attnlab.data.ranges import Ranges
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.writer import RECORD

type Selection = tuple[Shaped[np.ndarray, "documents"], Ranges]  # the index and the runs of a corpus

_DECODE_TOKENS = 1 << 18


def split_documents(fields: list[Stored], share: float, tokenizer: Tokenizer) -> list[list[Selection]]:
    """The training and the validation side of each field: whole documents, or the head and tail of the only one."""
    hashes = fields[0].records["hash"]
    if (hashes == hashes[0]).all():
        return [[side] for side in _head_and_tail(fields[0], share, tokenizer)]
    held = _hold_out(hashes, np.sum([stored.records["length"] for stored in fields], axis=0), share)
    return [
        [(stored.records[keep], ranges.joined(stored.documents()[keep])) for stored in fields] for keep in (~held, held)
    ]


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


def _head_and_tail(stored: Stored, share: float, tokenizer: Tokenizer) -> tuple[Selection, Selection]:
    end, byte_count, digest = stored.records[0].tolist()
    tokens = stored.tokens[:end]
    nominal = end - max(1, round(share * (end - 1)))
    cuts = [*(between_characters(tokens, at, 1, tokenizer) for at in range(nominal, end, _DECODE_TOKENS)), end]
    tail_bytes = sum(len(tokenizer.decode(tokens[start:stop]).encode()) for start, stop in pairwise(cuts))
    cut = cuts[0]
    head = np.array([(cut, max(byte_count - tail_bytes, 1), digest)], RECORD)
    tail = np.array([(1 + end - cut, tail_bytes, ~digest % 2**64)], RECORD)
    return (head, np.array([[0, cut]])), (tail, np.array([[0, 1], [cut, end]]))
