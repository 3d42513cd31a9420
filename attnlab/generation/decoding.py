"""New token ids: one compiled prefill, and one compiled loop that updates the cache in place."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
from attnlab.models.weights import Weights, by_path, nested, weights_of


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The settings that the compiled loop depends on."""

    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    stop_ids: tuple[int, ...] = ()
    vocabulary: int | None = None  # only ids below this are chosen
    cache: CacheKind = "plain"

    def __post_init__(self) -> None:
        conform(self.cache, CacheKind, "cache")


class Progress(NamedTuple):
    """What the decoding loop carries beside the cache."""

    tokens: Int[Array, "batch columns"]  # the new tokens since the last prefill. Token n lies in column n % columns
    length: Int[Array, ""]  # the number of new tokens so far
    is_live: Bool[Array, "batch"]  # False once a row has had a stop token
    is_finite: Bool[Array, ""]  # False once any logit has been NaN or infinitely large
    seed: Int[Array, ""]

    @classmethod
    def start(cls, batch: int, columns: int, seed: int) -> "Progress":
        no_tokens = np.zeros((batch, columns), np.int32)
        return cls(*jax.device_put((no_tokens, 0, np.ones(batch, bool), True, seed)))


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
    """Yields the new tokens, at most `burst` at a time, until there are `tokens` or every row has had a stop token.

    A row that has stopped goes on while others are live, so the caller must drop what follows its stop token.
    """
    layout = Layout.of(model, [len(prompt) for prompt in prompts], tokens)
    if decoding.cache != "plain" and not cached.has_cache(model):
        raise InputError(
            f"The cache {decoding.cache!r} needs every layer and position encoding to set cacheable = True."
        )
    model.vocabulary.require_known(np.concatenate([*prompts, *(sources or ())]))
    source = None if sources is None else _padded_sources(sources, model.config.max_length)
    structure = nnx.graphdef(model)
    weights = _weights_for_decoding(model)

    cache = None
    progress = Progress.start(len(prompts), layout.tokens_per_prefill, seed)
    on_host = jax.device_get(progress)
    done = 0
    while done < tokens and on_host.is_live.any():
        column = done % layout.tokens_per_prefill
        if column == 0:
            if done:
                prompts = [np.append(prompt, new) for prompt, new in zip(prompts, on_host.tokens, strict=True)]
            padded = pad_left(prompts, layout.prompt_length)
            cache, progress = _prefill(structure, decoding, layout, weights, padded, source, progress)
        else:
            next_prefill = done - column + layout.tokens_per_prefill
            until = min(done + (burst or tokens), next_prefill, tokens)
            cache, progress = _decode(structure, decoding, weights, cache, progress, until)
        on_host = jax.device_get(progress)
        if not on_host.is_finite:
            raise InputError("The model's logits are not finite. It may have diverged in training.")
        yield on_host.tokens[:, column : column + on_host.length - done]
        done = int(on_host.length)


def _padded_sources(sources: Sequence[Ids], max_length: int) -> Padded:
    """Their length is rounded up, but not past the end of a learned table."""
    longest = max(map(len, sources))
    return pad_left(sources, max(min(rounded(longest), max_length), longest))


def _weights_for_decoding(model: Transformer) -> Weights:
    """The weights, with each matrix cast once where its layer would otherwise cast it for every token.

    A user's other weights keep their types, since a decay rate, for example, may need float32.
    """
    weights = by_path(weights_of(model))
    dtypes = {path: module.dtype for path, module in nnx.iter_modules(model) if isinstance(module, nnx.Linear)}
    dtypes["vocabulary",] = model.config.dtype
    for path, values in weights.items():
        if dtype := dtypes.get(path[:-1]):
            weights[path] = values.astype(dtype) if values.ndim > 1 else values
    return nested(weights)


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
    """Reads the prompts, and chooses one token."""
    spec = CacheSpec(prompts.padding, layout.capacity, decoding.cache)
    cache, logits = cached.prefill(nnx.merge(structure, weights), prompts, spec, layout.prefill_chunks, source)
    return cache, _choose_token(decoding, logits, progress)


@jax.jit(static_argnums=(0, 1), donate_argnums=3)
def _decode(
    structure: nnx.GraphDef, decoding: Decoding, weights: Weights, cache: Cache, progress: Progress, until: int
) -> tuple[Cache, Progress]:
    """Chooses tokens until there are `until` of them, or no row is live."""
    model = nnx.merge(structure, weights)

    def goes_on(carry: tuple[Cache, Progress]) -> Bool[Array, ""]:
        _, progress = carry
        return (progress.length < until) & progress.is_live.any()

    def decode_step(carry: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
        cache, progress = carry
        last_token = progress.tokens[:, (progress.length - 1) % progress.tokens.shape[1], None]
        cache, hidden = cached.extend(model, cache, last_token)
        return cache, _choose_token(decoding, cached.last_logits(model, hidden), progress)

    return lax.while_loop(goes_on, decode_step, (cache, progress))


def _choose_token(decoding: Decoding, logits: Float[Array, "batch vocabulary"], progress: Progress) -> Progress:
    logits = logits[:, : decoding.vocabulary]
    step_key = jax.random.fold_in(jax.random.key(progress.seed), progress.length)
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(len(logits)))
    chosen = jax.vmap(decoding.sampling)(logits, row_keys)
    return progress._replace(
        tokens=progress.tokens.at[:, progress.length % progress.tokens.shape[1]].set(chosen),
        length=progress.length + 1,
        is_live=progress.is_live & ~jnp.isin(chosen, jnp.array(decoding.stop_ids, jnp.int32)),
        is_finite=progress.is_finite & jnp.isfinite(logits.max(axis=1)).all(),  # one NaN makes the maximum NaN
    )
