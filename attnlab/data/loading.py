"""From a description of data to the rows that a model needs."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from attnlab.checking import check_types, kept_by_run
from attnlab.data import corpus
from attnlab.data.batches import Rows
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.objectives import MaskedTokens, NextTokens, Translations
from attnlab.data.sources import Data
from attnlab.data.synthetic import Task, TaskRows
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.models.config import Model

type Text = Corpus | Pairs | None  # None where a task makes the rows

MAX_SEQ_LEN = 2**24  # float32 holds every position up to here
_SCANNED_TOKENS = 1 << 20  # at a time


@dataclasses.dataclass(frozen=True)
class Objective:
    """How text becomes rows."""

    seq_len: int = 256
    scored: int | None = None  # a decoder's targets at the end of each row. None: all that the model predicts
    masked_share: float = 0.15  # of an encoder's tokens
    task: Task | None = None  # takes the place of the data
    document_end: Literal["auto", "eos", "start"] = kept_by_run("eos")  # the target after a document's last token

    def __post_init__(self) -> None:
        check_types(self)
        if not 1 <= self.seq_len <= MAX_SEQ_LEN:
            raise InputError(f"The sequence length (SEQ_LEN) must be from 1 to {MAX_SEQ_LEN:,}, not {self.seq_len:,}.")
        if not 0 < self.masked_share < 1:
            raise InputError(f"Objective.masked_share must lie between 0 and 1, not {self.masked_share}.")

    def stride(self, model: Model) -> int:
        """How many targets a decoder's row scores."""
        most = min(model.traits.max_outputs or self.seq_len, self.seq_len)
        if self.scored is not None and model.shape != "decoder":
            raise InputError(f"A stride, or SCORED, applies to decoders alone, and this is an {model.shape}.")
        if self.scored is not None and not 1 <= self.scored <= most:
            raise InputError(
                f"A row can score from 1 to {most} targets here, but the stride (SCORED) is {self.scored}."
            )
        if self.task is not None and model.shape != "decoder":
            raise InputError(f"Objective.task is for decoders, and this is an {model.shape}.")
        if model.unscored_prefix >= self.seq_len:
            raise InputError(f"Prefix.length leaves nothing to predict in a sequence of {self.seq_len}.")
        return self.scored or most

    def end_id(self, tokenizer: Tokenizer) -> int:
        return tokenizer.start_id if self.document_end == "start" else tokenizer.end_id

    def rows(self, text: Text, model: Model, tokenizer: Tokenizer, training: bool = False) -> Rows:
        # A decoder's evaluation scores only the text's own tokens.
        end_id = self.end_id(tokenizer) if training or isinstance(text, Pairs) else tokenizer.start_id
        tokenizer.require_embedded(np.array([tokenizer.start_id, end_id]), model.vocab_size)
        _require_embedded(text, model, tokenizer)
        if text is None:
            assert self.task is not None
            return TaskRows(self.task, tokenizer, self.seq_len, self.stride(model), 2**20 if training else 512)
        if isinstance(text, Pairs):
            is_limited = model.encoder().traits.limits_documents or model.traits.limits_documents
            return Translations(text, end_id, self.seq_len, model.max_documents if is_limited else self.seq_len)
        if model.shape == "encoder":
            return MaskedTokens(text, tokenizer, self.seq_len, model.max_documents, self.masked_share)
        return NextTokens(text, self.seq_len, self.stride(model), training, end_id)


class Splits(NamedTuple):
    training: Text
    validation: Text

    @property
    def fingerprint(self) -> str:
        return "-".join(side.fingerprint for text in self for side in corpora_of(text))


def load_splits(data: Data, objective: Objective, model: Model, tokenizer: Tokenizer) -> Splits:
    if objective.task is not None:
        return Splits(None, None)
    load = corpus.load_pair_splits if model.shape == "encoder_decoder" else corpus.load_splits
    return Splits(*load(data, tokenizer))


def load_whole(data: Data, model: Model, tokenizer: Tokenizer) -> Corpus | Pairs:
    """All of the data, with nothing held out."""
    load = corpus.load_pairs if model.shape == "encoder_decoder" else corpus.load_corpus
    return load(data, tokenizer)


def with_vocabulary(model: Model, tokenizer: Tokenizer) -> Model:
    """The model with its `vocab_size` filled in, or checked against the tokenizer's."""
    needed = tokenizer.vocab_size + (model.shape == "encoder")  # an encoder has a mask token too
    size = model.vocab_size or needed
    # A pretrained model may lack special tokens that were added to its tokenizer later. No text gives those.
    if size < needed and (model.shape == "encoder" or tokenizer.byte_lengths[size:].any()):
        raise InputError(f"Model.vocab_size is {size}, and the tokenizer {tokenizer.name} needs {needed}.")
    return dataclasses.replace(model, vocab_size=size)


def corpora_of(text: Text) -> tuple[Corpus, ...]:
    """The one corpus of plain text, the source and the target of pairs, or none for a task."""
    if text is None:
        return ()
    return tuple(text) if isinstance(text, Pairs) else (text,)


def _require_embedded(text: Text, model: Model, tokenizer: Tokenizer) -> None:
    """Reads through the text only if the tokenizer has ids past the model's embedding table."""
    if model.vocab_size is None or tokenizer.vocab_size <= model.vocab_size:
        return
    for side in corpora_of(text):
        total = int(side.offsets[-1])
        for first in range(0, total, _SCANNED_TOKENS):
            ids = side.take(np.arange(first, min(first + _SCANNED_TOKENS, total)))
            tokenizer.require_embedded(ids, model.vocab_size)
