"""The strongest keys of each query, in memory linear in the length."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.observing import reduce_weights
from attnlab.attention.stats import Stats
from attnlab.evaluation.maps import key_groups, select_queries
from attnlab.kernels.tiling import Indices


class Links(NamedTuple):
    """Each query's strongest keys, strongest first. A query that sees too few keys is filled up with weights of 0."""

    weights: Float[Array, "heads queries top_k"]
    keys: Int[Array, "heads queries top_k"]  # counted through all of a map's axes of keys, one after another


@jax.jit(static_argnames=("count", "top_k"))
def strongest(inputs: AttentionInputs, stats: Stats, first: int, count: int, top_k: int) -> Links:
    """A probe that gives up to `top_k` keys for each of `count` queries from `first` on, in the batch's first row."""
    inputs, lse = select_queries(inputs, stats, first, count)
    groups = key_groups(inputs)
    key_counts = [inputs.key_shape(parts[0])[1] for parts in groups]
    top_k = min(top_k, inputs.top_k or top_k, sum(key_counts))

    def add_block(best_so_far: Array, weights: Array, indices: Indices) -> Array:
        block = Links(weights, jnp.broadcast_to(indices.key, weights.shape))
        return _pack(_top_k([_unpack(best_so_far), block], top_k))

    candidates = []
    first_key = 0
    for parts, key_count in zip(groups, key_counts, strict=True):
        by_part = reduce_weights(dataclasses.replace(inputs, parts=parts), lse, add_block, 2 * top_k, by_row=True)
        for packed in by_part:
            links = _unpack(packed[0])
            candidates.append(Links(links.weights, first_key + links.keys.astype(jnp.int32)))
        first_key += key_count
    return _top_k(candidates, top_k)


def _top_k(candidates: list[Links], top_k: int) -> Links:
    weights = jnp.concatenate([links.weights for links in candidates], axis=-1)
    keys = jnp.concatenate([links.keys for links in candidates], axis=-1)
    top_weights, chosen = lax.top_k(weights, top_k)
    return Links(top_weights, jnp.take_along_axis(keys, chosen, axis=-1))


def _pack(links: Links) -> Float[Array, "*queries 2*top_k"]:
    """`reduce_weights` carries one float32 vector for each query. That holds a key's index exactly up to 2**24."""
    return jnp.concatenate([links.weights, links.keys], axis=-1)


def _unpack(packed: Float[Array, "*queries 2*top_k"]) -> Links:
    weights, keys = jnp.split(packed, 2, axis=-1)
    return Links(weights, keys)
