"""Gives each part of a local call the keys that it needs from other devices, by the cheapest way that is right."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Memory, Part
from attnlab.attention.streaming import has_bias_by_query


def fetch_keys(call: AttentionInputs, axis: Any, keys_are_split: bool) -> AttentionInputs:
    """`call` has this device's queries, with spans that count the keys of all devices."""
    parts = tuple(_fetch(call, part, axis) if keys_are_split and not part.memory else part for part in call.parts)
    # Folding needs only the first position's remainder, which may be the same on every device.
    aligned = all(call.q.shape[1] % part.step == 0 for part in parts)
    return dataclasses.replace(call, parts=parts, known_offset=call.known_offset if aligned else None)


def _fetch(call: AttentionInputs, part: Part, axis: Any) -> Part:
    length = call.k.shape[1]
    first = lax.axis_index(axis) * length
    if call.top_k is not None or length % part.step:
        return _with_all_keys(call, part, axis)
    if call.known_offset == 0 and call.q.shape[1] == length:  # the queries lie beside their own keys
        if part.within is not None:
            before, after = (math.ceil(distance / part.step) * part.step for distance in part.within)
            if before + after < (lax.axis_size(axis) - 1) * length:
                return _with_keys(part, [_with_halo(x, before, after, axis) for x in (call.k, call.v)], first - before)
        if part.opening and part.reach is not None and part.reach <= length:
            return _with_opening(call, part, axis)
    if part.viewpoint is not None and has_bias_by_query(call.scoring):  # its scoring needs the queries to stay here
        return _with_all_keys(call, part, axis)
    positions = jnp.broadcast_to(first + jnp.arange(length), call.k.shape[:2])
    return dataclasses.replace(part, memory=Memory(call.k, call.v, positions), ring=axis)


def _with_all_keys(call: AttentionInputs, part: Part, axis: Any) -> Part:
    return _with_keys(part, lax.all_gather((call.k, call.v), axis, axis=1, tiled=True), 0)


def _with_keys(part: Part, keys_and_values: Sequence[Array], first: Array | int) -> Part:
    """The keys are consecutive, from the position `first`."""
    k, v = keys_and_values
    start, end = (jnp.clip(bound - first, 0, k.shape[1]) for bound in (part.start, part.end))
    positions = jnp.broadcast_to(first + jnp.arange(k.shape[1]), k.shape[:2])
    return dataclasses.replace(part, start=start, end=end, memory=Memory(k, v, positions))


def _with_halo(x: Float[Array, "batch length heads dim"], before: int, after: int, axis: Any) -> Array:
    """Past the ends of the sequence, the halo is zeros."""
    length, size = x.shape[1], lax.axis_size(axis)

    def from_neighbour(rows: Array, places: int) -> Array:
        return lax.ppermute(
            rows, axis, [(index, index + places) for index in range(size) if 0 <= index + places < size]
        )

    earlier = [
        from_neighbour(x[:, -min(before - had, length) :], had // length + 1) for had in range(0, before, length)
    ]
    later = [from_neighbour(x[:, : after - had], -1 - had // length) for had in range(0, after, length)]
    return jnp.concatenate([*reversed(earlier), x, *later], axis=1)


def _with_opening(call: AttentionInputs, part: Part, axis: Any) -> Part:
    """Of all its documents, only the first on a device can have opened on another."""
    length, count, opens = call.k.shape[1], part.reach or 0, call.queries.document_start
    first = lax.axis_index(axis) * length
    wanted = opens[:, :1] + jnp.arange(count)
    asked = lax.all_gather(wanted, axis, axis=1, tiled=True)[..., None, None] - first

    def with_opening(x: Array) -> Array:
        offered = jnp.where((asked >= 0) & (asked < length), jnp.take_along_axis(x, asked, axis=1, mode="clip"), 0)
        return jnp.concatenate([lax.psum_scatter(offered, axis, scatter_dimension=1, tiled=True), x], axis=1)

    shift = jnp.where(opens < first, opens, first - count)
    start, end = (jnp.clip(bound - shift, 0, count + length) for bound in (part.start, part.end))
    positions = jnp.concatenate([wanted, jnp.broadcast_to(first + jnp.arange(length), call.k.shape[:2])], axis=1)
    memory = Memory(with_opening(call.k), with_opening(call.v), positions)
    return dataclasses.replace(part, start=start, end=end, memory=memory)
