"""The rows that each shape of model learns from, and is scored on."""

import logging

import numpy as np

from attnlab.data.batches import Batch, Integers
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.packing import Pieces, pack
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError

logger = logging.getLogger(__name__)


class NextTokens:
    """Windows of `length` tokens, `stride` apart, that each score their last `stride` targets.

    In training, the stream is a ring that turns by a random amount each epoch, and the target after a document's
    last token is `end_id`, so that the model learns to end a document. None stands for the next one's start token.
    In evaluation each token of the text is a target once, and no other.
    """

    def __init__(
        self, corpus: Corpus, length: int, stride: int, training: bool = False, end_id: int | None = None
    ) -> None:
        self.corpus, self.length, self.stride, self.training = corpus, length, stride, training
        self.end_id = end_id

    def __len__(self) -> int:
        return -(-(int(self.corpus.offsets[-1]) - (not self.training)) // self.stride)

    def take(self, index: Integers, salt: Integers) -> Batch:
        total = self.corpus.offsets[-1]
        places = ((index + 1) * self.stride + salt % total)[:, None] + np.arange(-self.length, 1)
        stream = self.corpus.take(places % total)
        documents = np.searchsorted(self.corpus.offsets, places % total, side="right")
        opens = self.corpus.offsets[documents - 1] == places % total
        segment_ids = 1 + np.cumsum(opens[:, :-1], axis=1, dtype=np.int32)
        scored = np.broadcast_to(np.arange(self.length) >= self.length - self.stride, segment_ids.shape)
        if not self.training:
            segment_ids *= (places[:, :-1] >= 0) & (places[:, 1:] < total)
            scored = scored & (segment_ids > 0) & ~opens[:, 1:]
        targets = stream[:, 1:] if self.end_id is None else np.where(opens[:, 1:], self.end_id, stream[:, 1:])
        return Batch(stream[:, :-1], segment_ids, targets, scored)


class MaskedTokens:
    """BERT's objective. Of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, length: int, documents: int, share: float) -> None:
        self.tokenizer, self.length, self.share = tokenizer, length, share
        self.pieces = Pieces.documents(corpus).cut(length)
        self.firsts = pack([self.pieces], length, documents)

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def take(self, index: Integers, salt: Integers) -> Batch:
        targets, segment_ids = self.pieces.fill(self.firsts[index], self.firsts[index + 1], self.length)
        draws = [np.random.default_rng(seed).random((3, self.length)) for seed in zip(salt, index, strict=True)]
        choice, treatment, other = np.stack(draws, axis=1)
        scored = (choice < self.share) & (segment_ids > 0) & (targets != self.tokenizer.start_id)
        mask_id = self.tokenizer.vocab_size  # the model has one more token than the tokenizer
        changed = np.where(treatment < 0.8, mask_id, (other * self.tokenizer.vocab_size).astype(np.int32))
        return Batch(np.where(scored & (treatment < 0.9), changed, targets), segment_ids, targets, scored)


class Translations:
    """Whole pairs, packed. A target text ends with `end_id`. Pairs that do not fit a row are left out."""

    def __init__(self, pairs: Pairs, end_id: int, length: int, documents: int) -> None:
        self.end_id = end_id
        self.length = length
        sides = [Pieces.documents(corpus) for corpus in pairs]
        longer = np.maximum(sides[0].lengths, sides[1].lengths)
        if longer.min() > length:
            raise InputError(f"No pair fits in SEQ_LEN, {length}: the shortest needs {longer.min()} tokens.")
        if left_out := (longer > length).sum():
            logger.warning("Left out %d of %d pairs that are longer than %d tokens.", left_out, len(longer), length)
        self.sides = [side.select(longer <= length) for side in sides]
        self.firsts = pack(self.sides, length, documents)

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def take(self, index: Integers, salt: Integers) -> Batch:
        source, (tokens, ids) = (
            side.fill(self.firsts[index], self.firsts[index + 1], self.length) for side in self.sides
        )
        continues = np.pad(ids[:, 1:] == ids[:, :-1], ((0, 0), (0, 1)))
        return Batch(tokens, ids, np.where(continues, np.roll(tokens, -1, axis=1), self.end_id), ids > 0, *source)
