"""The attention viewer: reads a text with a model, and keeps what fits in one page."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attnlab.attention.attend import Stats
from attnlab.attention.inputs import AttentionInputs
from attnlab.data.tokenizers import Ids, Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation import maps
from attnlab.evaluation.links import strongest
from attnlab.evaluation.translation import translate
from attnlab.models.config import Model
from attnlab.models.mixers.perceiver import PerceiverAR
from attnlab.models.transformer import EncoderDecoder, Transformer
from attnlab.reports.labels import summary_labels, token_labels
from attnlab.reports.page import WEIGHT_BITS, Page, pack, render

MAX_TOKENS = 131_072
MAX_TRANSLATED = 1024  # greedy translation takes a pass for each token
# Cells take a byte, and half as much again with summaries; links take four. That is 22.7 MB in base64, uncompressed.
_CELLS, _LINKS = 6_000_000, 2_000_000
_SHORTEN = "Shorten the text, or keep its start with --tokens={0} (tokens={0} in Python)."


class Detail(NamedTuple):
    """How much of each head a page holds."""

    size: int  # the most cells along a map's side
    queries: int  # in the head view
    kept: int  # keys for each of those

    @classmethod
    def fitting(cls, config: Model, length: int) -> "Detail":
        layers = config.layers + (config.layers + config.encoder().layers if config.shape == "encoder_decoder" else 0)
        cells, links = (total // (layers * config.heads) for total in (_CELLS, _LINKS))
        queries = max(min(length, 2048, links // 12), 1)
        kept = min(links // queries, 1024 if queries == length else 32)  # choosing many among many is slow
        return cls(min(math.isqrt(cells), 512), queries, kept)


def view(
    model: Transformer,
    tokenizer: Tokenizer,
    text: str | Iterable[str],
    target: str | None = None,
    *,
    tokens: int | None = None,
    focus: int | None = None,
    title: str = "Attention",
) -> Page:
    """The model's attention on a text, which may arrive in chunks. The start token is put before it.

    Args:
        target: what an encoder-decoder's decoder reads. By default, its own translation of the text.
        tokens: keep only this many of the first tokens, of the text and of the target.
        focus: where the head view's queries begin, if the page cannot hold them all. By default it holds the last.
    """
    texts = _encode_texts(model, tokenizer, text, target, tokens)
    tokenizer.require_embedded(np.concatenate([*texts.values()]), model.config.vocab_size)
    *_, read = texts.values()
    length = max(map(len, texts.values()))
    if focus is not None and not 0 <= focus < length:
        raise InputError(f"The focus must be a token's position, from 0 to {length - 1}, not {focus}.")
    latents = getattr(model.config.attention, "latents", 0)
    first_latent = max(len(read) - latents, 0) if isinstance(model, PerceiverAR) else 0
    detail = Detail.fitting(model.config, length if isinstance(model, PerceiverAR) else max(length, latents))

    def first_query(queries: int) -> int:
        return max(min(queries if focus is None else focus - first_latent, queries - detail.queries), 0)

    def probe(call: AttentionInputs, stats: Stats) -> tuple:
        queries = call.q.shape[1]
        links = strongest(call, stats, first_query(queries), min(queries, detail.queries), detail.kept)
        return maps.pool(call, stats, detail.size), links

    source: dict[str, Any] = {"source": texts["source"][None]} if "source" in texts else {}
    with _advice_on_length(model.config, length):
        # Without jit, layers share their compiled code.
        stats = jax.device_get(model.read(jnp.asarray(read[None]), probe=probe, **source).stats)
    labels: dict[str, Any] = {name: token_labels(tokenizer, ids) for name, ids in texts.items()}

    def describe(layer: str, axis: maps.Axis) -> dict[str, Any]:
        key, offset = axis.name, 0
        if axis.name == "summaries":
            names = summary_labels(model.config, layer, axis.length)
            labels[key := f"{names[-1]} of {len(names)}"] = names  # layers that are alike share a list
        elif axis.name == "latents" and isinstance(model, PerceiverAR):
            key, offset = "tokens", first_latent
        elif axis.name == "latents":
            labels[key] = [f"latent {index}" for index in range(axis.length)]
        return axis._asdict() | {"cells": axis.cells, "labels": key, "offset": offset, "isText": key in texts}

    layers = []
    for layer, pooled in maps.name_axes(model.config, {name: s.observed[0] for name, s in stats.items()}).items():
        each, links = stats[layer], stats[layer].observed[1]
        if not np.isfinite(each.entropy).all():
            raise InputError(f"The attention of {layer} is not finite. The model may have diverged in training.")
        layers.append(
            {
                "name": layer,
                "queries": describe(layer, pooled.queries),
                "keys": [describe(layer, axis) for axis in pooled.keys],
                "entropy": each.entropy[0].mean(axis=-1).tolist(),
                "panels": [maps.shades(panel) for panel in pooled.panels],
                "links": pack(links),
                "first": first_query(pooled.queries.length),
                "count": links.keys.shape[1],
                "kept": links.keys.shape[2],
                "mostSeen": int(each.visible.max()),
            }
        )
    facts = [f"{name}: {len(ids):,}" + (" tokens" if source else "") for name, ids in texts.items()]
    if source and target is None:
        facts.append("the target is the model's own translation")
    scales = {"palette": maps.palette().tolist(), "faintest": maps.FAINTEST, "weightBits": WEIGHT_BITS}
    return render(title, {"facts": facts, "labels": labels, "layers": layers, **scales})


def _encode_texts(
    model: Transformer, tokenizer: Tokenizer, text: str | Iterable[str], target: str | None, tokens: int | None
) -> dict[str, Ids]:
    """By the name of their axis. The last is the one that the model's outputs follow."""
    if tokens is not None and not 1 <= tokens <= MAX_TOKENS:
        raise InputError(f"The viewer takes 1 to {MAX_TOKENS:,} tokens, not {tokens:,}.")
    ids = _encode(tokenizer, text, tokens)
    if not isinstance(model, EncoderDecoder):
        if target is not None:
            raise InputError(f"Only an encoder-decoder reads a target, and this model is a plain {model.config.shape}.")
        return {"tokens": ids}
    if target is not None:
        return {"source": ids, "target": _encode(tokenizer, target, tokens)}
    if len(ids) > MAX_TRANSLATED:
        raise InputError(f"To view a source of more than {MAX_TRANSLATED:,} tokens, give its target too.")
    room = max(len(ids), min(2 * len(ids) + 16, model.config.max_length, tokens or MAX_TOKENS))
    with _advice_on_length(model.config, room):
        [translation] = translate(model, tokenizer, [tokenizer.decode(ids[1:])], room, 1)
    return {"source": ids, "target": np.insert(tokenizer.encode(translation), 0, tokenizer.start_id)[:room]}


def _encode(tokenizer: Tokenizer, text: str | Iterable[str], tokens: int | None) -> Ids:
    """Reads no further than it must."""
    ids = np.array([tokenizer.start_id], np.int32)
    for more in tokenizer.encode_stream([text] if isinstance(text, str) else text):
        ids = np.append(ids, more[:MAX_TOKENS])
        if len(ids) > (tokens or MAX_TOKENS):
            break
    if len(ids) == 1:
        raise InputError("The text to view is empty.")
    if len(ids[:tokens]) > MAX_TOKENS:
        raise InputError(f"The text is longer than the viewer's {MAX_TOKENS:,} tokens. {_SHORTEN.format(4096)}")
    return ids[:tokens]


@contextlib.contextmanager
def _advice_on_length(config: Model, length: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if length <= config.max_length or "Model.max_length" not in str(error):
            raise
        raise InputError(f"{error} {_SHORTEN.format(config.max_length)}") from error
