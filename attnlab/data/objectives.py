"""The rows that each shape of model learns from and is scored on: next tokens, masked tokens and translations."""

import logging
import math

import numpy as np

from attnlab.data.batches import Batch, Integers, last_positions_mask
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.packing import Pieces, pack
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError

logger = logging.getLogger(__name__)


class NextTokens:
    """A decoder's rows: windows of `length` tokens, `stride` apart, that each score their last `stride` targets.

    In training, the stream wraps round, and all windows shift by a random offset in each epoch. The target after a
    document's last token is `end_id`, so that the model learns to end a document. If that is None, the target is the
    next document's start token.

    In evaluation, each token of the text is scored exactly once, and no start token or end token is.
    """

    def __init__(
        self, corpus: Corpus, length: int, stride: int, training: bool = False, end_id: int | None = None
    ) -> None:
        self.corpus = corpus
        self.length = length
        self.stride = stride
        self.training = training
        self.end_id = end_id

    def __len__(self) -> int:
        stream_length = int(self.corpus.offsets[-1])
        targets = stream_length if self.training else stream_length - 1  # Without wrapping, nothing predicts the first.
        return math.ceil(targets / self.stride)

    def take(self, index: Integers, salt: Integers) -> Batch:
        stream_length = self.corpus.offsets[-1]
        last_targets = (index + 1) * self.stride + salt % stream_length

        # A window has `length` + 1 tokens: the inputs are all but the last, and the targets are all but the first.
        positions = last_targets[:, None] + np.arange(-self.length, 1)
        wrapped_positions = positions % stream_length
        window = self.corpus.take(wrapped_positions)
        documents = np.searchsorted(self.corpus.offsets, wrapped_positions, side="right") - 1
        is_start_token = self.corpus.offsets[documents] == wrapped_positions

        tokens = window[:, :-1]
        segment_ids = 1 + np.cumsum(is_start_token[:, :-1], axis=1, dtype=np.int32)
        targets = window[:, 1:]
        ends_document = is_start_token[:, 1:]
        if self.end_id is not None:
            targets = np.where(ends_document, self.end_id, targets)

        scored = last_positions_mask(len(index), self.length, self.stride)
        if not self.training:
            is_inside_stream = (positions[:, :-1] >= 0) & (positions[:, 1:] < stream_length)
            segment_ids *= is_inside_stream
            scored = scored & is_inside_stream & ~ends_document
        return Batch(tokens, segment_ids, targets, scored)


class MaskedTokens:
    """An encoder's rows, for BERT's masked language modelling. A row packs up to `max_documents` documents.

    Each token is chosen as a target with the probability `masked_fraction`. Of the chosen tokens, 80% become the mask
    token, 10% become a random token, and 10% stay as they are.
    """

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, length: int, max_documents: int, masked_fraction: float
    ) -> None:
        self.tokenizer = tokenizer
        self.length = length
        self.masked_fraction = masked_fraction
        self.pieces = Pieces.documents(corpus).cut(length)
        self.first_pieces = pack([self.pieces], length, max_documents)

    def __len__(self) -> int:
        return len(self.first_pieces) - 1

    def take(self, index: Integers, salt: Integers) -> Batch:
        targets, segment_ids = self.pieces.fill_rows(
            self.first_pieces[index], self.first_pieces[index + 1], self.length
        )

        # Each token gets three uniform numbers. Each row has its own generator, so it is the same in any batch.
        draws = [np.random.default_rng(seed).random((3, self.length)) for seed in zip(salt, index, strict=True)]
        choice_draws, corruption_draws, token_draws = np.stack(draws, axis=1)

        is_text = (segment_ids > 0) & (targets != self.tokenizer.start_id)
        scored = is_text & (choice_draws < self.masked_fraction)
        mask_id = self.tokenizer.vocab_size  # The model has one more token than the tokenizer.
        random_ids = (token_draws * self.tokenizer.vocab_size).astype(np.int32)
        replacements = np.where(corruption_draws < 0.8, mask_id, random_ids)
        tokens = np.where(scored & (corruption_draws < 0.9), replacements, targets)
        return Batch(tokens, segment_ids, targets, scored)


class Translations:
    """An encoder-decoder's rows, which each pack up to `max_documents` whole pairs.

    The target after a target text's last token is `end_id`. Pairs that do not fit in a row are left out.
    """

    def __init__(self, pairs: Pairs, end_id: int, length: int, max_documents: int) -> None:
        self.end_id = end_id
        self.length = length
        sources = Pieces.documents(pairs.source)
        targets = Pieces.documents(pairs.target)
        needed = np.maximum(sources.lengths, targets.lengths)
        fits = needed <= length
        if not fits.any():
            raise InputError(f"No pair fits in SEQ_LEN, {length}: the shortest needs {needed.min()} tokens.")
        if not fits.all():
            logger.warning("Left out %d of %d pairs that are longer than %d tokens.", (~fits).sum(), len(fits), length)
        self.sources = sources.select(fits)
        self.targets = targets.select(fits)
        self.first_pieces = pack([self.sources, self.targets], length, max_documents)

    def __len__(self) -> int:
        return len(self.first_pieces) - 1

    def take(self, index: Integers, salt: Integers) -> Batch:
        first_pieces = self.first_pieces[index]
        stop_pieces = self.first_pieces[index + 1]
        source, source_segment_ids = self.sources.fill_rows(first_pieces, stop_pieces, self.length)
        tokens, segment_ids = self.targets.fill_rows(first_pieces, stop_pieces, self.length)

        next_is_same_segment = np.pad(segment_ids[:, 1:] == segment_ids[:, :-1], ((0, 0), (0, 1)))
        targets = np.where(next_is_same_segment, np.roll(tokens, -1, axis=1), self.end_id)
        scored = segment_ids > 0
        return Batch(tokens, segment_ids, targets, scored, source, source_segment_ids)
