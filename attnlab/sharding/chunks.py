"""Cuts one device's tokens into chunks, to be taken in turn. `own_tokens.py` gives each device its tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped


def chunk_count(batch: int, length: int, most: int) -> int:
    """The fewest chunks that hold no more than about `most` tokens each."""
    return min(-(-batch * length // most), length)


def cut(x: Shaped[Array, "batch length *rest"], count: int) -> Shaped[Array, "count batch piece *rest"]:
    """Zeros fill the last chunk."""
    batch, length, *rest = x.shape
    x = jnp.pad(x, [(0, 0), (0, -length % count), *[(0, 0)] * len(rest)])
    return x.reshape(batch, count, -1, *rest).swapaxes(0, 1)


def join(chunks: Shaped[Array, "count batch piece *rest"], length: int) -> Shaped[Array, "batch length *rest"]:
    _, batch, _, *rest = chunks.shape
    return chunks.swapaxes(0, 1).reshape(batch, -1, *rest)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def transform_each[Weights](function: Callable[[Weights, Array], Array], weights: Weights, chunks: Array) -> Array:
    """`function` keeps a chunk's shape, and is computed again for the gradients.

    Both passes overwrite their input. `lax.map` would fill a new array, and XLA makes every layer's at the start.
    """
    return lax.fori_loop(0, len(chunks), lambda index, x: x.at[index].set(function(weights, x[index])), chunks)


def _forward(function: Callable, weights: Any, chunks: Array) -> tuple[Array, tuple]:
    return transform_each(function, weights, chunks), (weights, chunks)


def _backward(function: Callable, saved: tuple, d_chunks: Array) -> tuple[Any, Array]:
    weights, chunks = saved

    def add_chunk(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        sums, cotangents = carry
        _, vjp_fn = jax.vjp(function, weights, chunks[index])
        d_weights, d_chunk = vjp_fn(cotangents[index])
        return jax.tree.map(jnp.add, sums, d_weights), cotangents.at[index].set(d_chunk)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), weights)
    sums, d_chunks = lax.fori_loop(0, len(chunks), add_chunk, (zeros, d_chunks))
    return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, weights), d_chunks


transform_each.defvjp(_forward, _backward)
