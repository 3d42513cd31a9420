"""Gives each part the keys that it needs from other devices, in the cheapest way that its promises allow.

| the part | how its keys come |
|---|---|
| promises `within` | a halo from the neighbouring devices |
| promises `opening` | each device is sent the first few keys of one document |
| top-k, or a step that does not divide the shard | an all-gather |
| any other | ring attention |

In each case the part gets its keys as a `Memory`, which carries their true positions.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Memory, Part


def fetch_keys(shard: AttentionInputs, axis: Any, keys_are_split: bool) -> AttentionInputs:
    """Makes a shard ready for the kernels.

    Args:
        shard: this device's queries and keys. Its spans still count the keys of all devices.
        axis: the mesh axis that splits the queries.
        keys_are_split: whether it splits the keys too. If not, there is nothing to fetch.
    """
    parts = tuple(_fetch(shard, part, axis) if keys_are_split and not part.memory else part for part in shard.parts)
    # Folding needs only the first query's position modulo the step. If each step divides the shard's length, that is
    # the same on every device.
    is_aligned = all(shard.q.shape[1] % part.step == 0 for part in parts)
    return dataclasses.replace(shard, parts=parts, known_offset=shard.known_offset if is_aligned else None)


def _fetch(shard: AttentionInputs, part: Part, axis: Any) -> Part:
    length = shard.k.shape[1]
    first_key = lax.axis_index(axis) * length
    if shard.top_k is not None or length % part.step:
        return _with_all_keys(shard, part, axis)

    holds_own_keys = shard.known_offset == 0 and shard.q.shape[1] == length
    if holds_own_keys and part.within is not None:
        before, after = (math.ceil(distance / part.step) * part.step for distance in part.within)
        keys_elsewhere = (lax.axis_size(axis) - 1) * length
        if before + after < keys_elsewhere:
            k, v = (_with_halo(x, before, after, axis) for x in (shard.k, shard.v))
            return _with_keys(part, k, v, first_key - before)
    if holds_own_keys and part.opening and part.reach is not None and part.reach <= length:
        return _with_opening(shard, part, part.reach, axis)
    if shard.needs_two_positions(part):  # The second position is looked up on this device, and a ring moves queries.
        return _with_all_keys(shard, part, axis)
    return dataclasses.replace(part, memory=Memory(shard.k, shard.v, _positions(shard.k, first_key)), ring=axis)


def _positions(k: Float[Array, "batch keys kv_heads dim"], first_key: Array | int) -> Int[Array, "batch keys"]:
    batch, keys, _, _ = k.shape
    return jnp.broadcast_to(first_key + jnp.arange(keys), (batch, keys))


def _with_all_keys(shard: AttentionInputs, part: Part, axis: Any) -> Part:
    k, v = lax.all_gather((shard.k, shard.v), axis, axis=1, tiled=True)
    return _with_keys(part, k, v, first_key=0)


def _with_keys(part: Part, k: Array, v: Array, first_key: Array | int) -> Part:
    """The part on consecutive keys, of which the first has the position `first_key`."""
    return part.on_memory(Memory(k, v, _positions(k, first_key)), first_key)


def _with_halo(x: Float[Array, "batch length heads dim"], before: int, after: int, axis: Any) -> Array:
    """This device's rows, with `before` earlier and `after` later ones. Past the sequence's ends they are zeros."""
    length = x.shape[1]
    devices = lax.axis_size(axis)

    def sent(rows: Array, hops: int) -> Array:
        """The `rows` of the device that lies `hops` places before this one."""
        pairs = [(source, source + hops) for source in range(devices) if 0 <= source + hops < devices]
        return lax.ppermute(rows, axis, pairs)

    pieces = [x]
    for hops, fetched in enumerate(range(0, before, length), start=1):
        count = min(before - fetched, length)
        pieces.insert(0, sent(x[:, -count:], hops))
    for hops, fetched in enumerate(range(0, after, length), start=1):
        count = min(after - fetched, length)
        pieces.append(sent(x[:, :count], -hops))
    return jnp.concatenate(pieces, axis=1)


def _with_opening(shard: AttentionInputs, part: Part, count: int, axis: Any) -> Part:
    """The part on this device's keys, after the first `count` keys of the shard's first document.

    No other document of the shard can have begun on another device.
    """
    length = shard.k.shape[1]
    first_key = lax.axis_index(axis) * length
    document_start = shard.queries.document_start
    wanted = document_start[:, :1] + jnp.arange(count)
    # The keys that every device wants, as indices into this device's shard.
    requests = lax.all_gather(wanted, axis, axis=1, tiled=True)[..., None, None] - first_key
    is_here = (requests >= 0) & (requests < length)

    def with_opening(x: Array) -> Array:
        offered = jnp.where(is_here, jnp.take_along_axis(x, requests, axis=1, mode="clip"), 0)
        received = lax.psum_scatter(offered, axis, scatter_dimension=1, tiled=True)
        return jnp.concatenate([received, x], axis=1)

    positions = jnp.concatenate([wanted, _positions(shard.k, first_key)], axis=1)
    memory = Memory(with_opening(shard.k), with_opening(shard.v), positions)
    began_elsewhere = document_start < first_key
    return part.on_memory(memory, jnp.where(began_elsewhere, document_start, first_key - count))
