"""The shapes in which prompts are read. They are rounded up, so that similar requests share compiled code."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from attnlab.data.loading import MAX_SEQ_LEN
from attnlab.data.tokenizers import Ids
from attnlab.errors import InputError
from attnlab.models.cached import Padded, has_cache, prompt_latents
from attnlab.models.config import Model
from attnlab.models.positions import Learned
from attnlab.models.transformer import Transformer
from attnlab.models.variants import Perceiver


@dataclasses.dataclass(frozen=True)
class Layout:
    width: int  # of the padded prompts
    chunks: int
    capacity: int
    round: int  # new tokens until the prompt, with them, must be read again

    @classmethod
    def of(cls, model: Transformer, lengths: Sequence[int], tokens: int) -> "Layout":
        config, longest = model.config, max(lengths)
        if tokens > room_after(config, longest):
            limit = "its learned positions end" if _is_learned(config) else "generation ends"
            raise InputError(
                f"A prompt of {longest:,} tokens leaves room for {max(room_after(config, longest), 0):,} new ones, "
                f"not {tokens:,}: {limit} at {room_after(config, 1):,}."
            )
        if min(lengths) <= config.unscored_prefix:
            raise InputError(f"A prompt must fill the model's Prefix of {config.unscored_prefix + 1} tokens.")
        most = room_after(config, 1)
        if isinstance(config.attention, Perceiver):
            width = max(min(rounded(longest + tokens - 1), most), prompt_latents(model))
            spare = config.attention.latents - prompt_latents(model)
            return cls(width, 1, width + spare, spare + 1)
        if not has_cache(model):
            return cls(min(rounded(longest + tokens - 1), most), 1, 0, 1)
        # A prefix sees ahead, so no chunk may end inside one.
        chunks = (
            1 if config.unscored_prefix else math.ceil(longest / (1024 if jax.default_backend() == "cpu" else 8192))
        )
        width = chunks * min(rounded(math.ceil(longest / chunks)), most)
        return cls(width, chunks, width + rounded(tokens), rounded(tokens))


def room_after(config: Model, prompt_length: int) -> int:
    """How many tokens can follow. The last is never read, so it needs no position."""
    return (config.max_length if _is_learned(config) else MAX_SEQ_LEN) - prompt_length + 1


def rounded(length: int) -> int:
    """Up to a multiple of 32, or for a long one by less than an eighth."""
    unit = max(32, 2 ** (length.bit_length() - 4))
    return math.ceil(length / unit) * unit


def pad_left(sequences: Sequence[Ids], width: int) -> Padded:
    tokens = np.stack([np.pad(each, (width - len(each), 0)) for each in sequences]).astype(np.int32)
    return jax.device_put(Padded(tokens, np.array([[width - len(each)] for each in sequences], np.int32)))  # type: ignore[arg-type]


def _is_learned(config: Model) -> bool:
    return isinstance(config.layer(0).positions, Learned)
