"""Cuts one device's tokens into chunks along the sequence, so that a wide layer can process one chunk at a time.

This bounds the memory of the MLP's hidden layer and of the logits. `own_tokens.py` gives each device its tokens.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped


def chunk_count(batch: int, length: int, max_tokens: int) -> int:
    """The fewest chunks that hold no more than about `max_tokens` each. A chunk has at least one position."""
    return min(math.ceil(batch * length / max_tokens), length)


def cut(x: Shaped[Array, "batch length *rest"], count: int) -> Shaped[Array, "count batch chunk *rest"]:
    """Cuts each sequence into `count` chunks of equal length, after padding its end with zeros."""
    batch, length, *rest = x.shape
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, -length % count)
    return jnp.pad(x, padding).reshape(batch, count, -1, *rest).swapaxes(0, 1)


def join(chunks: Shaped[Array, "count batch chunk *rest"], length: int) -> Shaped[Array, "batch length *rest"]:
    """The inverse of `cut`, for sequences that had this `length`."""
    _, batch, _, *rest = chunks.shape
    return chunks.swapaxes(0, 1).reshape(batch, -1, *rest)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def transform_each[Weights](function: Callable[[Weights, Array], Array], weights: Weights, chunks: Array) -> Array:
    """Applies `function(weights, chunk)`, which must keep a chunk's shape, to each chunk in turn.

    The backward pass computes `function` again, so no activations are saved. Both passes overwrite their input in
    place. `lax.map` would fill a new array instead, and XLA would allocate every layer's at the start of the step.
    """

    def transform_chunk(index: Array, x: Array) -> Array:
        return x.at[index].set(function(weights, x[index]))

    return lax.fori_loop(0, len(chunks), transform_chunk, chunks)


def _forward(function: Callable, weights: Any, chunks: Array) -> tuple[Array, tuple]:
    return transform_each(function, weights, chunks), (weights, chunks)


def _backward(function: Callable, residuals: tuple, d_outputs: Array) -> tuple[Any, Array]:
    weights, chunks = residuals

    def backward_chunk(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        # `cotangents` has those of the inputs before `index`, and still those of the outputs from `index` on.
        d_weights, cotangents = carry
        _, vjp_fn = jax.vjp(function, weights, chunks[index])
        d_weights_of_chunk, d_chunk = vjp_fn(cotangents[index])
        d_weights = jax.tree.map(jnp.add, d_weights, d_weights_of_chunk)
        return d_weights, cotangents.at[index].set(d_chunk)

    zeros = jax.tree.map(lambda weight: jnp.zeros_like(weight, jnp.float32), weights)
    d_weights, d_chunks = lax.fori_loop(0, len(chunks), backward_chunk, (zeros, d_outputs))
    d_weights = jax.tree.map(lambda gradient, weight: gradient.astype(weight.dtype), d_weights, weights)
    return d_weights, d_chunks


transform_each.defvjp(_forward, _backward)
