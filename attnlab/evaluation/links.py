"""The strongest keys of each query, in memory linear in the length."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.attend import Stats
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.observing import reduce_weights
from attnlab.evaluation.maps import key_groups, select_queries
from attnlab.kernels.tiling import Indices


class Links(NamedTuple):
    """Strongest first, and filled up with weights of 0. Keys are counted through a map's axes, one after another."""

    weights: Float[Array, "heads queries kept"]
    keys: Int[Array, "heads queries kept"]


@jax.jit(static_argnames=("count", "kept"))
def strongest(call: AttentionInputs, stats: Stats, first: int, count: int, kept: int) -> Links:
    """Up to `kept` keys for each of `count` queries of the batch's first row."""
    call = select_queries(call, first, count)
    lse = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, count, axis=2), stats.exact_lse)
    groups = key_groups(call)
    lengths = [call.keys_and_values(parts[0])[0].shape[1] for parts in groups]
    kept = min(kept, call.top_k or kept, sum(lengths))

    def add_block(best: Array, weights: Array, where: Indices) -> Array:
        """`best` holds the weights, then their keys: float32 is exact up to 2**24."""
        block = Links(weights, jnp.broadcast_to(where.key, weights.shape))
        return jnp.concatenate(_best([Links(*jnp.split(best, 2, axis=-1)), block], kept), axis=-1)

    found = []
    for index, parts in enumerate(groups):
        for best in reduce_weights(dataclasses.replace(call, parts=parts), lse, add_block, 2 * kept, by_row=True):
            weights, keys = jnp.split(best[0], 2, axis=-1)
            found.append(Links(weights, keys.astype(jnp.int32) + sum(lengths[:index])))
    return _best(found, kept)


def _best(candidates: list[Links], kept: int) -> Links:
    weights, keys = (jnp.concatenate(each, axis=-1) for each in zip(*candidates, strict=True))
    top, places = lax.top_k(weights, kept)
    return Links(top, jnp.take_along_axis(keys, places, axis=-1))
