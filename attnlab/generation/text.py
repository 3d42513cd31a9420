"""Text in, text out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

import numpy as np

from attnlab.attention.arguments import refuse_options
from attnlab.attention.cache.layers import CacheKind
from attnlab.data.tokenizers import Ids, Tokenizer
from attnlab.errors import InputError
from attnlab.generation.decoding import Decoding, generate_ids
from attnlab.generation.layout import room_after
from attnlab.generation.sampling import Sampling
from attnlab.models.transformer import Transformer

DEFAULT_TOKENS = 100
_BURST = 4  # the tokens decoded at a time, where the text is streamed or searched for a stop text


@overload
def generate(
    model: Transformer, tokenizer: Tokenizer, prompts: str, tokens: int | None = None, **options: Any
) -> str: ...  # type: ignore[overload-overlap]
@overload
def generate(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[str | Ids], tokens: int | None = None, **options: Any
) -> list[str]: ...
def generate(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: str | Sequence[str | Ids],
    tokens: int | None = None,
    **options: Any,
) -> str | list[str]:
    """What follows a prompt, or each of a list of them. For an encoder-decoder, the prompt is the source.

    Args:
        prompts: text, or in a list also arrays of token ids, which are read as they are.
        tokens: the most to add. By default 100, or as many as learned positions allow.
        **options: any of
            temperature, top_k, top_p: sample, in place of taking the likeliest token.
            seed: of the sampling.
            stop: texts and token ids that end a row, beside the tokenizer's own. They are left out of the result.
            cache: "plain", "fp8", "host" or "host-fp8".
    """
    batch = [prompts] if isinstance(prompts, str) else prompts
    bursts = list(_bursts(model, tokenizer, batch, tokens, False, **options)) if len(batch) else []
    texts = ["".join(pieces) for pieces in zip(*bursts, strict=True)]
    return texts[0] if isinstance(prompts, str) else texts


def stream(
    model: Transformer, tokenizer: Tokenizer, prompt: str | Ids, tokens: int | None = None, **options: Any
) -> Iterator[str]:
    """As `generate` for one prompt, in pieces as they come."""
    return (piece for [piece] in _bursts(model, tokenizer, [prompt], tokens, True, **options) if piece)


def _bursts(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Ids],
    tokens: int | None,
    streaming: bool,
    *,
    seed: int = 0,
    stop: str | int | Sequence[str | int] = (),
    cache: CacheKind = "plain",
    **sampling: Any,
) -> Iterator[list[str]]:
    """Yields the new text of every row, each time that some tokens have been decoded."""
    stops = [stop] if isinstance(stop, str | int) else stop
    if model.config.shape == "encoder":
        raise InputError("An encoder fills in masked tokens, and cannot continue a text.")
    if (tokens is not None and tokens < 1) or not 0 <= seed < 2**31 or "" in stops:
        raise InputError(
            f"Need 1 or more tokens, a seed from 0 to 2**31 - 1 and no empty stop, not {tokens, seed, stop}."
        )
    ids = [_encode(model, tokenizer, prompt) for prompt in prompts]
    sources = None
    if model.config.shape == "encoder_decoder":  # the encoder reads the prompts, and the decoder starts from nothing
        sources = ids
        ids = [np.array([tokenizer.start_id])] * len(sources)
    tokens = tokens or max(min(DEFAULT_TOKENS, room_after(model.config, max(map(len, ids)))), 1)
    stop_texts = [each for each in stops if isinstance(each, str)]
    stop_ids = (*tokenizer.stop_ids, *(int(each) for each in stops if not isinstance(each, str)))
    known = [*vars(Sampling()), "seed", "stop", "cache"]
    refuse_options("Generation", sampling.keys() - known, known)
    decoding = Decoding(Sampling(**sampling), stop_ids, tokenizer.vocab_size, cache)
    rows = [_Detokenizer(tokenizer, each, stop_ids, stop_texts) for each in ids]
    burst = _BURST if streaming or stop_texts else None
    for new in generate_ids(model, ids, tokens, decoding, sources=sources, seed=seed, burst=burst):
        yield [row.add(each.tolist()) for row, each in zip(rows, new, strict=True)]
        if all(row.ended for row in rows):
            break
    yield [row.add([], last=True) for row in rows]


def _encode(model: Transformer, tokenizer: Tokenizer, prompt: str | Ids) -> Ids:
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
        if tokenizer.opens_prompts or not len(ids):
            ids = np.insert(ids, 0, tokenizer.start_id)
        tokenizer.require_embedded(ids, model.config.vocab_size)
        return ids
    if np.ndim(prompt) != 1 or np.asarray(prompt).dtype.kind not in "iu" or not len(prompt):
        raise InputError(f"A prompt must be text, or a row of one or more token ids, not {prompt!r}.")
    return np.asarray(prompt)


class _Detokenizer:
    """Turns one row's new tokens into text as they come.

    It holds back the text that later tokens may still change, and any that may be the beginning of a stop text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Ids, stop_ids: Sequence[int], stop_texts: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.stop_texts = stop_texts
        # Many decoders drop a text's leading space, so new tokens are decoded together with the token before them.
        self.previous = list(islice(filter(self._is_text, map(int, reversed(prompt))), 1))
        if self.previous and self.previous[0] in tokenizer.fallback_ids:
            self.previous = tokenizer.encode("a").tolist()  # a character's last byte would spoil the bytes after it
        self.undecoded: list[int] = []
        self.held_text = ""
        self.ended = False

    def add(self, ids: Iterable[int], last: bool = False) -> str:
        """The text that has become certain with these tokens. `last` says that no more will come."""
        if self.ended:
            return ""
        for token in ids:
            if token in self.stop_ids:
                last = True
                break
            if self._is_text(token):
                self.undecoded.append(token)
        new_text = self._decode(last)
        if new_text is None:
            return ""

        text = self.held_text + new_text
        stop_places = [text.find(stop) for stop in self.stop_texts if stop in text]
        self.ended = last or bool(stop_places)
        end = min(stop_places, default=len(text)) if self.ended else len(text) - self._begun_stop_length(text)
        self.held_text = text[end:]
        return text[:end]

    def _decode(self, last: bool) -> str | None:
        """The text of the undecoded tokens, or None if later tokens may still change it."""
        # Byte fallback decodes a run of bytes as a whole: one bad byte makes replacement characters of them all.
        if not last and (not self.undecoded or self.undecoded[-1] in self.tokenizer.fallback_ids):
            return None
        known_length = len(self.tokenizer.decode(self.previous))
        text = self.tokenizer.decode(self.previous + self.undecoded)[known_length:]
        if not last and text.endswith("\ufffd"):  # this may be the first part of a character
            return None
        self.previous = self.undecoded[-1:]
        self.undecoded = []
        return text

    def _begun_stop_length(self, text: str) -> int:
        """The length of the longest end of the text with which a stop text begins."""
        lengths = (n for stop in self.stop_texts for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return max(lengths, default=0)

    def _is_text(self, token: int) -> bool:
        return token < self.tokenizer.vocab_size and token not in self.tokenizer.special_ids
