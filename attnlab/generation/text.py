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
_BURST = 4  # tokens between looks at the text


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
    texts = list(map("".join, zip(*bursts, strict=True)))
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
    stops = [stop] if isinstance(stop, str | int) else stop
    if model.config.shape == "encoder":
        raise InputError("An encoder fills in masked tokens, and cannot continue a text.")
    if (tokens is not None and tokens < 1) or not 0 <= seed < 2**31 or "" in stops:
        raise InputError(
            f"Need 1 or more tokens, a seed from 0 to 2**31 - 1 and no empty stop, not {tokens, seed, stop}."
        )
    ids, sources = [_encode(model, tokenizer, prompt) for prompt in prompts], None
    if model.config.shape == "encoder_decoder":
        ids, sources = [np.array([tokenizer.start_id])] * len(ids), ids
    tokens = tokens or max(min(DEFAULT_TOKENS, room_after(model.config, max(map(len, ids)))), 1)
    stop_texts = [each for each in stops if isinstance(each, str)]
    stop_ids = (*tokenizer.stop_ids, *(int(each) for each in stops if not isinstance(each, str)))
    known = [*vars(Sampling()), "seed", "stop", "cache"]
    refuse_options("Generation", sampling.keys() - known, known)
    decoding = Decoding(Sampling(**sampling), stop_ids, tokenizer.vocab_size, cache)
    rows = [_Row(tokenizer, each, stop_ids, stop_texts) for each in ids]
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


class _Row:
    """One sequence's text so far. It holds back what later tokens may change, and whatever may become a stop text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Ids, stop_ids: Sequence[int], stop_texts: Sequence[str]) -> None:
        self.tokenizer, self.stop_ids, self.stop_texts = tokenizer, stop_ids, stop_texts
        # Many decoders drop a text's leading space, so new tokens are decoded after the token before them.
        self.context = list(islice(filter(self._is_text, map(int, reversed(prompt))), 1))
        if self.context and self.context[0] in tokenizer.fallback_ids:
            self.context = tokenizer.encode("a").tolist()  # the last byte of a character would spoil the bytes after it
        self.waiting: list[int] = []
        self.held = ""
        self.ended = False

    def _is_text(self, token: int) -> bool:
        return token < self.tokenizer.vocab_size and token not in self.tokenizer.special_ids

    def add(self, ids: Iterable[int], last: bool = False) -> str:
        if self.ended:
            return ""
        for token in ids:
            if last := token in self.stop_ids:
                break
            if self._is_text(token):
                self.waiting.append(token)
        # Byte fallback decodes a run of bytes as a whole: one bad byte makes replacement characters of them all.
        if not last and (not self.waiting or self.waiting[-1] in self.tokenizer.fallback_ids):
            return ""
        new = self.tokenizer.decode(self.context + self.waiting)[len(self.tokenizer.decode(self.context)) :]
        if not last and new.endswith("\ufffd"):  # this may be the first part of a character
            return ""
        self.context = self.waiting[-1:]
        self.waiting = []
        text = self.held + new
        found = [text.find(each) for each in self.stop_texts if each in text]
        self.ended = last or bool(found)
        begun = (n for each in self.stop_texts for n in range(1, len(each)) if text.endswith(each[:n]))
        cut = min(found, default=len(text)) if self.ended else len(text) - max(begun, default=0)
        self.held = text[cut:]
        return text[:cut]
