"""Describes a part of the cached tokens, such as a validation split, so that a `Corpus` can view it without a copy."""

from dataclasses import dataclass

import numpy as np
import xxhash
from jaxtyping import Int, Shaped

from attnlab.data import ranges
from attnlab.data.cache import READ_TOKENS, CachedTokens
from attnlab.data.ranges import Ranges
from attnlab.data.tokenizers import Tokenizer

# The cached stream opens with a start token, which a piece that begins inside a document borrows.
_START_TOKEN_RANGE = np.array([0, 1])


@dataclass(frozen=True, eq=False)
class Subset:
    """A stream of documents that is made of ranges of one field's cached tokens."""

    index: Shaped[np.ndarray, "documents"]  # One `RECORD` for each document of the subset.
    runs: Ranges  # The ranges of the cached tokens which, end to end, make up the subset.


def subsets_of_pieces(fields: list[CachedTokens], pieces: Ranges, tokenizer: Tokenizer) -> list[Subset]:
    """The subset of each field in which every piece, a document of the first field or a part of one, is a document.

    Pairs are never cut, so a second field gives the whole target of each source among the pieces.
    """
    first_field, *other_fields = fields
    numbers = ranges.locate(first_field.documents(), pieces[:, 0])
    subsets = [_subset(first_field, numbers, pieces, tokenizer)]
    subsets += [_subset(field, numbers, field.documents()[numbers], tokenizer) for field in other_fields]
    return subsets


def _subset(field: CachedTokens, numbers: Int[np.ndarray, "pieces"], pieces: Ranges, tokenizer: Tokenizer) -> Subset:
    """`numbers` says which document each piece lies in."""
    documents = field.documents()[numbers]
    lacks_start_token = pieces[:, 0] > documents[:, 0]
    is_partial = (pieces != documents).any(axis=1)

    index = field.index[numbers]
    for piece in np.flatnonzero(is_partial):
        start, end = pieces[piece].tolist()
        index[piece] = _record_of_piece(field, start, end, bool(lacks_start_token[piece]), tokenizer)
    runs = np.insert(pieces, np.flatnonzero(lacks_start_token), _START_TOKEN_RANGE, axis=0)
    return Subset(index, ranges.joined(runs))


def _record_of_piece(
    field: CachedTokens, start: int, end: int, lacks_start_token: bool, tokenizer: Tokenizer
) -> tuple[int, int, int]:
    """The `RECORD` that the tokens [start, end) have as a document of their own: its length, bytes and hash."""
    length = end - start
    byte_count = 0
    digest = xxhash.xxh3_64()
    if lacks_start_token:
        length += 1
        digest.update(field.tokens[:1].tobytes())
    for block_start in range(start, end, READ_TOKENS):
        tokens = field.read(block_start, min(block_start + READ_TOKENS, end))
        digest.update(tokens.data)
        byte_count += tokenizer.byte_lengths.take(tokens).sum()
    return length, byte_count, digest.intdigest()
