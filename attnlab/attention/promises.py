"""Holds a pattern's parts to what they promise. Kernels, caches and meshes rely on that without looking."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Part
from attnlab.attention.patterns import MAX_LENGTH, Pattern
from attnlab.errors import InputError


def is_trusted(pattern: Pattern) -> bool:
    """attnlab's own patterns are held to their promises by its tests, and not in every call."""
    return type(pattern).__module__.startswith("attnlab.")


def require_promises(pattern: Pattern, parts: Sequence[Part], queries: Queries) -> Bool[Array, "batch queries"] | None:
    """Raises if a promise is broken. Traced spans cannot raise, so for those it returns the queries that break one."""
    faults = _faults(tuple(parts), queries)
    if any(isinstance(where, jax.core.Tracer) for where in faults.values()):
        return jnp.stack(list(faults.values())).any(axis=0)
    for fault, where in jax.device_get(faults).items():
        if where.any():
            position = jax.device_get(queries.position)[where][0]
            raise InputError(f"In {type(pattern).__name__}.parts(), query {position} {fault}.")
    return None


@jax.jit
def _faults(parts: tuple[Part, ...], queries: Queries) -> dict[str, Bool[Array, "batch queries"]]:
    """For each way of breaking a promise, in words, the queries that do so."""
    position, faults = queries.position, {}
    own_keys = [(index, part) for index, part in enumerate(parts) if part.memory is None]
    for (index, one), (other_index, other) in itertools.combinations(own_keys, 2):
        step = min(math.lcm(one.step, other.step), MAX_LENGTH)
        first, stop = Part(jnp.maximum(one.start, other.start), jnp.minimum(one.end, other.end), step).rows(position)
        faults[f"sees a key through two parts, {index} and {other_index}"] = stop > first
    for index, part in enumerate(parts):
        first, stop = part.rows(position)
        is_live = stop > first
        lowest, highest = (row * part.step + position % part.step for row in (first, stop - 1))
        if part.reach is not None:
            faults[f"sees more keys than the `reach` of part {index}"] = stop - first > min(part.reach, MAX_LENGTH)
        if part.within is not None and part.memory is None:
            before, after = (min(distance, MAX_LENGTH) for distance in part.within)
            is_outside = (position - lowest > before) | (highest - position > after)
            faults[f"sees a key that the `within` of part {index} rules out"] = is_live & is_outside
        if part.opening and part.reach is not None and part.memory is None:
            is_outside = highest - queries.document_start >= min(part.reach, MAX_LENGTH)
            faults[f"sees a key that the `opening` of part {index} rules out"] = is_live & is_outside
        if part.same_start is not None:
            faults[f"breaks the `same_start` of part {index}"] = _changes_start_too_soon(part)
    return faults


def _changes_start_too_soon(part: Part) -> Bool[Array, "batch queries"]:
    start, is_live = jnp.asarray(part.start), jnp.asarray(part.end > part.start)
    index = jnp.arange(start.shape[1])
    last_live = lax.cummax(jnp.where(is_live, index, -1), axis=1)
    previous = jnp.pad(last_live[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    is_near = (previous >= 0) & (index - previous < min(part.same_start or 0, MAX_LENGTH))
    return is_live & is_near & (start != jnp.take_along_axis(start, jnp.maximum(previous, 0), axis=1))
