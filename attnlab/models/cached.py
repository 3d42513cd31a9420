"""Reads a sequence piece by piece, with a cache of keys and values."""

import dataclasses
import math
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.cache.layers import CacheSpec, LayerCache
from attnlab.errors import InputError
from attnlab.models.attention import Attention
from attnlab.models.context import Context
from attnlab.models.layers import logits
from attnlab.models.perceiver import PerceiverAR
from attnlab.models.transformer import EncoderDecoder, Transformer
from attnlab.models.variants import Perceiver

type Tokens = Int[Array, "batch length"]
type Hidden = Float[Array, "batch outputs width"]


class Cache(NamedTuple):
    layers: list[LayerCache]
    cross: list[LayerCache] | None = None  # an encoder-decoder's source


class Padded(NamedTuple):
    """Sequences of unequal length, padded on the left."""

    tokens: Tokens
    padding: Int[Array, "batch 1"]

    @property
    def segment_ids(self) -> Tokens:
        return (jnp.arange(self.tokens.shape[1]) >= self.padding).astype(jnp.int32)


def has_cache(model: Transformer) -> bool:
    """A user's layer may mix tokens in ways that no cache knows of, so it must say that it does not."""
    return all(vars(type(block.attention)).get("cacheable") for block in model.stack.blocks)


def prompt_latents(model: Transformer) -> int:
    """Perceiver AR gives a prompt half of its latents, and keeps the others for new tokens."""
    return min(math.ceil(cast(Perceiver, model.config.attention).latents / 2), model.config.max_length)


def new_cache(model: Transformer, room: CacheSpec, prompt_length: int = 0, source: Padded | None = None) -> Cache:
    """`prompt_length`, with its padding, tells Perceiver AR where its latents begin."""
    rooms = [room] * model.config.layers
    if isinstance(model, PerceiverAR):
        padding = jnp.maximum(room.padding - (prompt_length - prompt_latents(model)), 0)
        rooms[1:] = [CacheSpec(padding, cast(Perceiver, model.config.attention).latents, room.kind)] * (len(rooms) - 1)
    layers = [cast(Attention, block.attention).new_cache(r) for block, r in zip(model.stack.blocks, rooms, strict=True)]
    if not isinstance(model, EncoderDecoder):
        return Cache(layers)
    assert source is not None
    length = source.tokens.shape[1]
    encoded = model.encode(source.tokens, Context.of(length, source.segment_ids)).hidden
    crossing = (cast(Attention, block.cross_attention) for block in model.stack.blocks)
    return Cache(layers, [layer.cache_of(encoded, CacheSpec(source.padding, length, room.kind)) for layer in crossing])


def extend(model: Transformer, cache: Cache, tokens: Tokens) -> tuple[Cache, Hidden]:
    """Reads the next tokens. Past the cache's capacity, the result is NaN."""
    layers = list(map(dataclasses.replace, cache.layers))  # the layers write to these copies
    length, x = tokens.shape[1], model.vocabulary.embed(tokens)
    positions = jnp.maximum(layers[0].length + jnp.arange(length) - layers[0].padding, 0)
    context = Context(None, positions, positions, cache=layers)
    if isinstance(model, EncoderDecoder):
        crossing = dataclasses.replace(
            context, source=x[:, :0], cache=list(map(dataclasses.replace, cache.cross or ()))
        )
        output = model.decode(x, context, crossing)
    elif isinstance(model, PerceiverAR):
        output = model.transform(x, context, None, first_latent=max(length - prompt_latents(model), 0))
    else:
        output = model.transform(x, context, None)
    for block, layer in zip(model.stack.blocks, layers, strict=True):
        if layer.calls != 1:
            raise InputError(
                f"{type(block.attention).__name__} sets cacheable = True, so it must call self.attend once, "
                f"and it does so {layer.calls} times."
            )
        layer.calls = 0
    return Cache(layers, cache.cross), output.hidden


def prefill(
    model: Transformer, prompts: Padded, room: CacheSpec, chunks: int = 1, source: Padded | None = None
) -> tuple[Cache | None, Float[Array, "batch vocabulary"]]:
    """A cache that holds the prompts, if the model can have one, and the next token's logits."""
    if not has_cache(model):
        options: Any = {} if source is None else {"source": source.tokens, "source_segment_ids": source.segment_ids}
        return None, last_logits(model, model.read(prompts.tokens, prompts.segment_ids, **options).hidden)

    def read(cache: Cache, chunk: Tokens) -> tuple[Cache, Hidden]:
        cache, hidden = extend(model, cache, chunk)
        return cache, hidden[:, -1:]

    batch, length = prompts.tokens.shape
    cache = new_cache(model, room, length, source)
    cache, hidden = lax.scan(read, cache, prompts.tokens.reshape(batch, chunks, -1).swapaxes(0, 1))
    return cache, last_logits(model, hidden[-1])


def last_logits(model: Transformer, hidden: Hidden) -> Float[Array, "batch vocabulary"]:
    return logits(hidden[:, -1], model.vocabulary.output_table)
