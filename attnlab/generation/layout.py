"""The shapes in which prompts are read. They are rounded up, so that similar requests share compiled code."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from attnlab.data.loading import MAX_SEQ_LEN
from attnlab.data.tokenizers import Ids
from attnlab.errors import InputError
from attnlab.models.cached import Padded, has_cache
from attnlab.models.config import Model
from attnlab.models.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static sizes of one request to generate."""

    prompt_length: int  # with the padding on the left
    prefill_chunks: int  # the prompt is read in this many equal pieces
    capacity: int  # the tokens that the cache must hold
    tokens_per_prefill: int  # after this many new tokens, the whole text is read again

    @classmethod
    def of(cls, model: Transformer, lengths: Sequence[int], tokens: int) -> "Layout":
        """The layout for prompts of those lengths, and for that many new tokens."""
        config = model.config
        longest = max(lengths)
        _require_room(config, lengths, tokens)
        max_length = _max_length(config)
        whole_text_length = min(rounded(longest + tokens - 1), max_length)  # the last new token is never read

        if config.traits.max_outputs and model.prompt_outputs:
            prompt_length = max(whole_text_length, model.prompt_outputs)
            spare_outputs = config.traits.max_outputs - model.prompt_outputs
            return cls(prompt_length, 1, prompt_length + spare_outputs, tokens_per_prefill=spare_outputs + 1)
        if not has_cache(model):
            return cls(whole_text_length, 1, capacity=0, tokens_per_prefill=1)

        max_chunk = 1024 if jax.default_backend() == "cpu" else 8192
        # Queries in a prefix see ahead, so no chunk may end inside one.
        chunks = 1 if config.unscored_prefix else math.ceil(longest / max_chunk)
        prompt_length = chunks * min(rounded(math.ceil(longest / chunks)), max_length)
        return cls(prompt_length, chunks, prompt_length + rounded(tokens), tokens_per_prefill=rounded(tokens))


def room_after(config: Model, prompt_length: int) -> int:
    """How many tokens can follow a prompt. The last is never read, so it needs no position."""
    return _max_length(config) - prompt_length + 1


def rounded(length: int) -> int:
    """The length rounded up to a multiple of 32, or if it is long, by less than an eighth."""
    unit = max(32, 2 ** (length.bit_length() - 4))
    return math.ceil(length / unit) * unit


def pad_left(sequences: Sequence[Ids], length: int) -> Padded:
    tokens = np.stack([np.pad(each, (length - len(each), 0)) for each in sequences]).astype(np.int32)
    padding = np.array([[length - len(each)] for each in sequences], np.int32)
    return Padded(*jax.device_put((tokens, padding)))


def _require_room(config: Model, lengths: Sequence[int], tokens: int) -> None:
    longest = max(lengths)
    if tokens > room_after(config, longest):
        limit = "its learned positions end" if _positions_end(config) else "generation ends"
        raise InputError(
            f"A prompt of {longest:,} tokens leaves room for {max(room_after(config, longest), 0):,} new ones, "
            f"not {tokens:,}: {limit} at {_max_length(config):,}."
        )
    if min(lengths) <= config.unscored_prefix:
        raise InputError(f"A prompt must fill the model's Prefix of {config.unscored_prefix + 1} tokens.")


def _max_length(config: Model) -> int:
    return config.max_length if _positions_end(config) else MAX_SEQ_LEN


def _positions_end(config: Model) -> bool:
    return any(encoding.ends_at_max_length for encoding in config.encodings)
