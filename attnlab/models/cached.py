"""Reads a sequence piece by piece, as generation does, while each token mixer carries its decoding state."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.cache.layers import CacheSpec, LayerCache
from attnlab.errors import InputError
from attnlab.models.context import Context, StateSlot
from attnlab.models.layers import logits
from attnlab.models.mixers.base import Mixer, is_cacheable
from attnlab.models.positions import PositionEncoding
from attnlab.models.transformer import EncoderDecoder, Transformer

type Tokens = Int[Array, "batch length"]
type Hidden = Float[Array, "batch outputs width"]


class Cache(NamedTuple):
    """All that a model keeps of the tokens that it has read."""

    layers: list[Any]  # each mixer's decoding state
    length: Int[Array, ""]  # the tokens read so far, with the padding
    padding: Int[Array, "batch 1"]  # the tokens of padding before each sequence
    cross: list[LayerCache] | None = None  # in an encoder-decoder, each layer's keys and values of the source


class Padded(NamedTuple):
    """Sequences of unequal length, padded on the left."""

    tokens: Tokens
    padding: Int[Array, "batch 1"]

    @property
    def segment_ids(self) -> Tokens:
        return (jnp.arange(self.tokens.shape[1]) >= self.padding).astype(jnp.int32)


def has_cache(model: Transformer) -> bool:
    """Whether every mixer and position encoding of the decoder says that it can be given only the new tokens."""
    model.require_unstacked("Generation")
    mixers = [block.attention for block in model.stack.blocks]
    inner_modules = (module for _, module in nnx.iter_modules(model.stack))
    encodings = [model.add_positions, *(module for module in inner_modules if isinstance(module, PositionEncoding))]
    return all(map(is_cacheable, [*mixers, *encodings]))


def new_cache(model: Transformer, spec: CacheSpec, prompt_length: int = 0, source: Padded | None = None) -> Cache:
    """The cache before any token is read. `prompt_length` counts the padding too."""
    layer_specs = model.cache_specs(spec, prompt_length)
    states = [_init_state(block.attention, each) for block, each in zip(model.stack.blocks, layer_specs, strict=True)]
    cache = Cache(states, jnp.int32(0), spec.padding)
    if source is None:
        return cache
    source_length = source.tokens.shape[1]
    encoded, _ = cast(EncoderDecoder, model).encode(source.tokens, Context.of(source_length, source.segment_ids))
    source_spec = CacheSpec(source.padding, source_length, spec.kind)
    cross = [block.cross_attention.init_cross_state(encoded, source_spec) for block in model.stack.blocks]
    return cache._replace(cross=cross)


def extend(model: Transformer, cache: Cache, tokens: Tokens) -> tuple[Cache, Hidden]:
    """Reads the next tokens. Past the capacity of a KV cache, the result is NaN."""
    count = tokens.shape[1]
    positions = cache.length + jnp.arange(count) - cache.padding  # negative in the padding
    segment_ids = (positions >= 0).astype(jnp.int32)
    positions = jnp.maximum(positions, 0)
    slots = [StateSlot(state) for state in cache.layers]
    context = Context(segment_ids, positions, positions, state_slot=slots)
    x = model.vocabulary.embed(tokens)
    if cache.cross is None:
        hidden = model.transform_next(x, context).hidden
    else:
        no_new_source = x[:, :0]
        cross_slots = [StateSlot(state) for state in cache.cross]
        cross_context = dataclasses.replace(context, source=no_new_source, state_slot=cross_slots)
        hidden, _ = cast(EncoderDecoder, model).decode(x, context, cross_context)
    return cache._replace(layers=[slot.state for slot in slots], length=cache.length + count), hidden


def prefill(
    model: Transformer, prompts: Padded, spec: CacheSpec, chunks: int = 1, source: Padded | None = None
) -> tuple[Cache | None, Float[Array, "batch vocabulary"]]:
    """A cache that holds the prompts, if the model can have one, and the next token's logits."""
    if not has_cache(model):
        return None, last_logits(model, read_whole(model, prompts, source))

    def read_chunk(cache: Cache, chunk: Tokens) -> tuple[Cache, Hidden]:
        cache, hidden = extend(model, cache, chunk)
        return cache, hidden[:, -1:]

    batch, length = prompts.tokens.shape
    token_chunks = prompts.tokens.reshape(batch, chunks, -1).swapaxes(0, 1)
    cache, last_of_each_chunk = lax.scan(read_chunk, new_cache(model, spec, length, source), token_chunks)
    return cache, last_logits(model, last_of_each_chunk[-1])


def read_whole(model: Transformer, text: Padded, source: Padded | None = None) -> Hidden:
    """Reads padded sequences without a cache."""
    options: Any = {} if source is None else {"source": source.tokens, "source_segment_ids": source.segment_ids}
    return model.read(text.tokens, text.segment_ids, **options).hidden


def last_logits(model: Transformer, hidden: Hidden) -> Float[Array, "batch vocabulary"]:
    return logits(hidden[:, -1], model.vocabulary.output_table)


def _init_state(mixer: Any, spec: CacheSpec) -> Any:
    for method in ("init_state", "extend"):
        if getattr(type(mixer), method, None) in (None, getattr(Mixer, method)):
            raise InputError(
                f"{type(mixer).__name__} has no {method}. To be read a piece at a time, a layer needs both "
                "init_state and extend, which a subclass of attnlab.Attention inherits."
            )
    return mixer.init_state(spec)
