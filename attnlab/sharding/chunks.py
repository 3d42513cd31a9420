"""Cuts sequences into chunks to be taken in turn. Each device cuts its own tokens, so nothing moves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

from attnlab.sharding.mesh import BATCH, CONTEXT
from attnlab.sharding.placement import dividing, ways


def chunk_count(batch: int, length: int, most: int) -> int:
    """The fewest chunks that give no device more than about `most` tokens at a time."""
    mesh, own_length = jax.sharding.get_abstract_mesh(), length // _stretches(length)
    return min(-(-batch // ways(mesh, dividing(mesh, batch, BATCH)) * own_length // most), own_length)


def cut(x: Shaped[Array, "batch length *rest"], count: int) -> Shaped[Array, "count batch piece *rest"]:
    """Zeros fill the last chunk."""
    batch, length, *rest = x.shape
    x = x.reshape(batch, _stretches(length), -1, *rest)
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % count), *[(0, 0)] * len(rest)])
    return jnp.moveaxis(x.reshape(*x.shape[:2], count, -1, *rest), 2, 0).reshape(count, batch, -1, *rest)


def join(chunks: Shaped[Array, "count batch piece *rest"], length: int) -> Shaped[Array, "batch length *rest"]:
    (count, batch, _, *rest), stretches = chunks.shape, _stretches(length)
    x = jnp.moveaxis(chunks.reshape(count, batch, stretches, -1, *rest), 0, 2).reshape(batch, stretches, -1, *rest)
    return x[:, :, : length // stretches].reshape(batch, length, *rest)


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

    def pull(index: Array, sums: tuple[Any, Array]) -> tuple[Any, Array]:
        d_weights, d_chunk = jax.vjp(function, weights, chunks[index])[1](sums[1][index])
        return jax.tree.map(jnp.add, sums[0], d_weights), sums[1].at[index].set(d_chunk)

    return lax.fori_loop(0, len(chunks), pull, (jax.tree.map(jnp.zeros_like, weights), d_chunks))


transform_each.defvjp(_forward, _backward)


def _stretches(length: int) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return ways(mesh, dividing(mesh, length, (CONTEXT,)))
