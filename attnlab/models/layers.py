"""The small layers."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.lora import AdaptedLinear
from attnlab.models.positions import Learned, Sinusoidal
from attnlab.models.variants import Projection
from attnlab.sharding import chunks
from attnlab.sharding.mesh import TENSOR
from attnlab.sharding.own_tokens import on_own_tokens, own_shape
from attnlab.sharding.placement import gathered, shard_activations


def initial_scale(fan_in: int) -> float:
    """The standard deviation of fresh weights: GPT-2's 0.02 at GPT-2's width."""
    return 0.55 / math.sqrt(fan_in)


def linear(config: Model, name: Projection, inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """One that writes to the residual stream starts smaller, so that the stream's size does not grow with depth."""
    shrink = math.sqrt(2 * config.layers) if name in ("output", "down") else 1
    init = nnx.initializers.normal(initial_scale(inputs) / shrink)
    kind = functools.partial(AdaptedLinear, config.lora) if config.lora and name in config.lora.targets else nnx.Linear
    return kind(inputs, outputs, use_bias=config.has_bias(name), dtype=config.dtype, kernel_init=init, rngs=rngs)


def norm(config: Model, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    kind = nnx.RMSNorm if config.norm == "rms" else nnx.LayerNorm
    return kind(config.width, epsilon=config.norm_epsilon, dtype=config.dtype, use_fast_variance=False, rngs=rngs)


def vectors(config: Model, count: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(initial_scale(config.width) * jax.random.normal(rngs.params(), (count, config.width)))


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def subkey(key: PRNGKeyArray | None, index: int) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, index)


def require_length(config: Model, length: int, what: str) -> None:
    if length > config.max_length:
        raise InputError(
            f"{what} end at Model.max_length, {config.max_length}, so a length of {length} is unsupported."
        )


def checked_tokens(name: str, tokens: Any) -> Int[Array, "batch length"]:
    tokens = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers of the shape [batch, length], not {tokens.dtype} {tokens.shape}.")
    return tokens


class Mlp(nnx.Module):
    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        width, hidden, self.chunk = config.width, config.hidden_width, config.mlp_chunk
        self.gate = linear(config, "gate", width, hidden, rngs) if config.activation == "swiglu" else None
        self.up = linear(config, "up", width, hidden, rngs)
        self.down = linear(config, "down", hidden, width, rngs)

    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        batch, length = own_shape(*x.shape[:2])
        if self.chunk is None or (count := chunks.chunk_count(batch, length, self.chunk)) == 1:
            return self._transform(x)
        structure, state = nnx.split(self)

        def transform(weights: dict, chunk: Array) -> Array:
            return nnx.merge(structure, weights)._transform(chunk)

        def in_chunks(weights: dict, own: Array) -> Array:
            return chunks.join(chunks.transform_each(transform, weights, chunks.cut(own, count)), length)

        return on_own_tokens(in_chunks, nnx.to_pure_dict(state), self.up.dtype or x.dtype, x)

    def _transform(self, x: Array) -> Array:
        hidden = jax.nn.gelu(self.up(x)) if self.gate is None else jax.nn.silu(self.gate(x)) * self.up(x)
        return self.down(shard_activations(hidden, (TENSOR,)))


class Vocabulary(nnx.Module):
    """From token ids to vectors, and back to logits."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        if config.vocab_size is None:
            raise InputError("Model.vocab_size is needed to build a model without a tokenizer.")
        self.config, self.size = config, config.vocab_size
        self.embedding = vectors(config, self.size, rngs)
        self.unembedding = None if config.tie_embeddings else vectors(config, self.size, rngs)

    def embed(
        self, tokens: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"] | None = None
    ) -> Float[Array, "batch length width"]:
        """An id outside the vocabulary is an error, or under `jit`, where nothing can raise, gives NaN.

        Padding may hold any id, and is read as the token 0.
        """
        tokens = checked_tokens("tokens", tokens)
        is_traced = isinstance(tokens, jax.core.Tracer) or isinstance(segment_ids, jax.core.Tracer)
        if segment_ids is not None:
            arrays = jnp if is_traced else np
            tokens = arrays.where(arrays.asarray(segment_ids) == 0, 0, tokens)
        if not is_traced and not 0 <= (ids := np.asarray(tokens)).min() <= ids.max() < self.size:
            raise InputError(f"Token ids run from {ids.min()} to {ids.max()}; the vocabulary has {self.size}.")
        rows = gathered(self.embedding[...]).at[shard_activations(tokens)].get(mode="fill", wrap_negative_indices=False)
        return shard_activations(rows.astype(self.config.dtype))

    @property
    def output_table(self) -> Float[Array, "vocabulary width"]:
        return (self.embedding if self.unembedding is None else self.unembedding)[...]


def logits(hidden: Float[Array, "*tokens width"], table: Float[Array, "vocabulary width"]) -> Array:
    return jnp.einsum("...w,vw->...v", hidden, table.astype(hidden.dtype), preferred_element_type=jnp.float32)


class AddPositions(nnx.Module):
    """Applies the encodings that act on embeddings. Waves are scaled to a fresh table's size, to compare fairly."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.config, self.encoding = config, config.layer(0).positions
        self.table = vectors(config, config.max_length, rngs) if isinstance(self.encoding, Learned) else None

    def __call__(self, x: Float[Array, "batch length width"], positions: Int[Array, "#batch length"]) -> Array:
        if self.table is not None:
            require_length(self.config, x.shape[1], "Learned positions")
            # A cache may be read past the table's end. Traced code cannot raise, so that gives NaN.
            return x + gathered(self.table[...]).at[positions].get(mode="fill").astype(x.dtype)
        if isinstance(self.encoding, Sinusoidal):
            waves = self.encoding.table(positions, self.config.width)
            return x + (math.sqrt(2) * initial_scale(self.config.width) * waves).astype(x.dtype)
        return x
