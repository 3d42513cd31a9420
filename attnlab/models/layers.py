"""The layers that act on each token alone: projections, norms, dropout, the MLP and the vocabulary."""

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
from attnlab.models.initializers import embedding_table, initial_scale
from attnlab.models.lora import AdaptedLinear, Projection
from attnlab.sharding import chunks
from attnlab.sharding.mesh import TENSOR
from attnlab.sharding.own_tokens import on_own_tokens, own_shape
from attnlab.sharding.placement import gathered, shard_activations


def linear(config: Model, name: Projection, inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """The projection of that name, with the model's type, bias, initialisation and adapters."""
    scale = initial_scale(inputs)
    if name in ("output", "down"):
        # These write to the residual stream. As in GPT-2 they start smaller, so that it does not grow with depth.
        scale /= math.sqrt(2 * config.layers)
    kind: Any = nnx.Linear
    if config.lora and name in config.lora.targets:
        kind = functools.partial(AdaptedLinear, config.lora)
    kernel_init = nnx.initializers.normal(scale)
    return kind(inputs, outputs, use_bias=config.has_bias(name), dtype=config.dtype, kernel_init=kernel_init, rngs=rngs)


def norm(config: Model, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    kind = nnx.RMSNorm if config.norm == "rms" else nnx.LayerNorm
    return kind(config.width, epsilon=config.norm_epsilon, dtype=config.dtype, use_fast_variance=False, rngs=rngs)


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """Dropout, which is off without a key."""
    if key is None or rate == 0:
        return x
    is_kept = jax.random.bernoulli(key, 1 - rate, x.shape)
    return jnp.where(is_kept, x / (1 - rate), 0)


def subkey(key: PRNGKeyArray | None, index: int | Int[Array, ""]) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, index)


def checked_tokens(name: str, tokens: Any) -> Int[Array, "batch length"]:
    tokens = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers of the shape [batch, length], not {tokens.dtype} {tokens.shape}.")
    return tokens


class Mlp(nnx.Module):
    """The feed-forward layer: SwiGLU, or GELU where there is no gate."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.chunk = config.mlp_chunk
        has_gate = config.activation == "swiglu"
        self.gate = linear(config, "gate", config.width, config.hidden_width, rngs) if has_gate else None
        self.up = linear(config, "up", config.width, config.hidden_width, rngs)
        self.down = linear(config, "down", config.hidden_width, config.width, rngs)

    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        batch, length = own_shape(*x.shape[:2])
        chunk_count = 1 if self.chunk is None else chunks.chunk_count(batch, length, self.chunk)
        if chunk_count == 1:
            return self._transform(x)
        structure, state = nnx.split(self)

        def transform_chunk(weights: dict, chunk: Array) -> Array:
            return nnx.merge(structure, weights)._transform(chunk)

        def transform_in_chunks(weights: dict, own_tokens: Array) -> Array:
            transformed = chunks.transform_each(transform_chunk, weights, chunks.cut(own_tokens, chunk_count))
            return chunks.join(transformed, length)

        return on_own_tokens(transform_in_chunks, nnx.to_pure_dict(state), self.up.dtype or x.dtype, x)

    def _transform(self, x: Array) -> Array:
        hidden = jax.nn.gelu(self.up(x)) if self.gate is None else jax.nn.silu(self.gate(x)) * self.up(x)
        return self.down(shard_activations(hidden, (TENSOR,)))


class Vocabulary(nnx.Module):
    """The embedding of token ids, and the table that turns vectors back into logits."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        if config.vocab_size is None:
            raise InputError("Model.vocab_size is needed to build a model without a tokenizer.")
        self.config = config
        self.size = config.vocab_size
        self.embedding = embedding_table(self.size, config.width, rngs)
        self.unembedding = None if config.tie_embeddings else embedding_table(self.size, config.width, rngs)

    def embed(
        self, tokens: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"] | None = None
    ) -> Float[Array, "batch length width"]:
        """The tokens' vectors. Padding may hold any id, and is read as the token 0.

        An id outside the vocabulary is an error. Under `jit`, where nothing can raise, it gives NaN.
        """
        tokens = checked_tokens("tokens", tokens)
        is_traced = isinstance(tokens, jax.core.Tracer) or isinstance(segment_ids, jax.core.Tracer)
        if segment_ids is not None:
            arrays = jnp if is_traced else np
            tokens = arrays.where(arrays.asarray(segment_ids) == 0, 0, tokens)
        if not is_traced:
            self.require_known(np.asarray(tokens))
        table = gathered(self.embedding[...])
        vectors = table.at[shard_activations(tokens)].get(mode="fill", wrap_negative_indices=False)
        return shard_activations(vectors.astype(self.config.dtype))

    def require_known(self, ids: Int[np.ndarray, "*shape"]) -> None:
        if ids.min() < 0 or ids.max() >= self.size:
            raise InputError(f"Token ids run from {ids.min()} to {ids.max()}; the vocabulary has {self.size}.")

    @property
    def output_table(self) -> Float[Array, "vocabulary width"]:
        return (self.embedding if self.unembedding is None else self.unembedding)[...]


def logits(hidden: Float[Array, "*tokens width"], table: Float[Array, "vocabulary width"]) -> Array:
    return jnp.einsum("...w,vw->...v", hidden, table.astype(hidden.dtype), preferred_element_type=jnp.float32)
