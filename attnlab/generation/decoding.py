"""New token ids: one compiled prefill, and one compiled loop that updates the cache in place."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.cache.layers import CacheKind, CacheSpec
from attnlab.checking import conform
from attnlab.data.tokenizers import Ids
from attnlab.errors import InputError
from attnlab.generation.layout import Layout, pad_left, rounded
from attnlab.generation.sampling import Sampling
from attnlab.models import cached
from attnlab.models.cached import Cache, Padded
from attnlab.models.transformer import Transformer
from attnlab.models.weights import Weights, by_path, constant_paths, nested, weights_of


@dataclasses.dataclass(frozen=True)
class Decoding:
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    stop_ids: tuple[int, ...] = ()
    vocabulary: int | None = None  # only ids below this are chosen
    cache: CacheKind = "plain"

    def __post_init__(self) -> None:
        conform(self.cache, CacheKind, "cache")


class Progress(NamedTuple):
    tokens: Int[Array, "batch round"]  # token n lies in column n % round
    length: Int[Array, ""]
    live: Bool[Array, "batch"]
    finite: Bool[Array, ""]
    seed: Int[Array, ""]


def generate_ids(
    model: Transformer,
    prompts: Sequence[Ids],
    tokens: int,
    decoding: Decoding,
    *,
    sources: Sequence[Ids] | None = None,
    seed: int = 0,
    burst: int | None = None,
) -> Iterator[Int[np.ndarray, "batch new"]]:
    """The new tokens, at most `burst` at a time, until every row has had a stop token. What follows one is junk."""
    config, layout = model.config, Layout.of(model, list(map(len, prompts)), tokens)
    if decoding.cache != "plain" and not cached.has_cache(model):
        raise InputError(f"The cache {decoding.cache!r} needs every attention layer to set cacheable = True.")
    source, texts = None, np.concatenate([*prompts, *(sources or ())])
    if not 0 <= texts.min() <= texts.max() < model.vocabulary.size:
        raise InputError(
            f"Token ids run from {texts.min()} to {texts.max()}; the vocabulary has {model.vocabulary.size}."
        )
    if sources is not None:
        longest = max(map(len, sources))
        source = pad_left(sources, max(min(rounded(longest), config.max_length), longest))
    # Matrices are cast once here, where the layers would cast them for every token.
    weights: Any = by_path(weights_of(model))
    for path in weights.keys() - constant_paths(model):  # a layer's fixed tables keep their types
        if weights[path].ndim > 1:
            weights[path] = weights[path].astype(config.dtype)
    weights = nested(weights)
    structure, batch, done = nnx.graphdef(model), len(prompts), 0
    progress = Progress(
        *jax.device_put((np.zeros((batch, layout.round), np.int32), 0, np.ones(batch, bool), True, seed))
    )
    cache, on_host = None, jax.device_get(progress)
    while done < tokens and on_host.live.any():
        if first := done % layout.round:
            until = min(done + (burst or tokens), done - first + layout.round, tokens)
            cache, progress = _decode(structure, decoding, weights, cache, progress, until)
        else:
            prompts = [np.append(*pair) for pair in zip(prompts, on_host.tokens, strict=True)] if done else prompts
            padded = pad_left(prompts, layout.width)
            cache, progress = _prefill(structure, decoding, layout, weights, padded, source, progress)
        on_host = jax.device_get(progress)
        if not on_host.finite:
            raise InputError("The model's logits are not finite. It may have diverged in training.")
        yield on_host.tokens[:, first : first + on_host.length - done]
        done = int(on_host.length)


@jax.jit(static_argnums=(0, 1, 2))
def _prefill(
    structure: nnx.GraphDef,
    decoding: Decoding,
    layout: Layout,
    weights: Weights,
    prompts: Padded,
    source: Padded | None,
    progress: Progress,
) -> tuple[Cache | None, Progress]:
    room = CacheSpec(prompts.padding, layout.capacity, decoding.cache)
    cache, logits = cached.prefill(nnx.merge(structure, weights), prompts, room, layout.chunks, source)
    return cache, _choose(decoding, logits, progress)


@jax.jit(static_argnums=(0, 1), donate_argnums=3)
def _decode(
    structure: nnx.GraphDef, decoding: Decoding, weights: Weights, cache: Cache, progress: Progress, until: int
) -> tuple[Cache, Progress]:
    model = nnx.merge(structure, weights)

    def advance(state: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
        cache, progress = state
        last = progress.tokens[:, (progress.length - 1) % progress.tokens.shape[1], None]
        cache, hidden = cached.extend(model, cache, last)
        return cache, _choose(decoding, cached.last_logits(model, hidden), progress)

    return lax.while_loop(lambda state: (state[1].length < until) & state[1].live.any(), advance, (cache, progress))


def _choose(decoding: Decoding, logits: Float[Array, "batch vocabulary"], progress: Progress) -> Progress:
    tokens, length, live, finite, seed = progress
    key = jax.random.fold_in(jax.random.key(seed), length)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(logits)))
    chosen = jax.vmap(decoding.sampling)(logits[:, : decoding.vocabulary], keys)
    live &= ~jnp.isin(chosen, jnp.array(decoding.stop_ids, jnp.int32))
    finite &= jnp.isfinite(logits[:, : decoding.vocabulary].max(axis=1)).all()  # one NaN makes the maximum NaN
    return Progress(tokens.at[:, length % tokens.shape[1]].set(chosen), length + 1, live, finite, seed)
