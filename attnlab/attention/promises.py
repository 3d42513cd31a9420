"""Checks that a pattern's parts keep their promises. Kernels, caches and meshes rely on them without looking."""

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

type Faults = dict[str, Bool[Array, "batch queries"]]
"""For each way of breaking a promise, in words, the queries that do so."""


def is_trusted(pattern: Pattern) -> bool:
    """Whether the pattern is one of attnlab's own, whose promises the tests check so that no call has to."""
    return type(pattern).__module__.startswith("attnlab.")


def require_promises(pattern: Pattern, parts: Sequence[Part], queries: Queries) -> Bool[Array, "batch queries"] | None:
    """Raises if the clipped `parts` overlap or break a promise.

    Traced code cannot raise. So if the spans are traced, this returns the queries at fault, and otherwise None.
    """
    faults = _faults(tuple(parts), queries)
    if any(isinstance(at_fault, jax.core.Tracer) for at_fault in faults.values()):
        return jnp.stack(list(faults.values())).any(axis=0)
    for fault, at_fault in jax.device_get(faults).items():
        if at_fault.any():
            first_position = jax.device_get(queries.position)[at_fault][0]
            raise InputError(f"In {type(pattern).__name__}.parts(), query {first_position} {fault}.")
    return None


@jax.jit
def _faults(parts: tuple[Part, ...], queries: Queries) -> Faults:
    faults = {}
    without_memory = [(index, part) for index, part in enumerate(parts) if part.memory is None]
    for (index, part), (other_index, other) in itertools.combinations(without_memory, 2):
        faults[f"sees a key through two parts, {index} and {other_index}"] = _overlap(part, other, queries)
    for index, part in enumerate(parts):
        faults |= _faults_of_part(part, f"part {index}", queries)
    return faults


def _overlap(part: Part, other: Part, queries: Queries) -> Bool[Array, "batch queries"]:
    """Whether two parts share a key. The keys that they share are themselves a span with a step."""
    shared = Part(
        start=jnp.maximum(part.start, other.start),
        end=jnp.minimum(part.end, other.end),
        step=min(math.lcm(part.step, other.step), MAX_LENGTH),
    )
    first_row, end_row = shared.rows(queries.position)
    return end_row > first_row


def _faults_of_part(part: Part, name: str, queries: Queries) -> Faults:
    position = queries.position
    first_row, end_row = part.rows(position)
    sees_a_key = end_row > first_row
    first_key = first_row * part.step + position % part.step
    last_key = (end_row - 1) * part.step + position % part.step

    faults = {}
    if part.reach is not None:
        faults[f"sees more keys than the `reach` of {name}"] = end_row - first_row > min(part.reach, MAX_LENGTH)
    if part.within is not None and part.memory is None:
        before, after = (min(distance, MAX_LENGTH) for distance in part.within)
        is_too_far = (position - first_key > before) | (last_key - position > after)
        faults[f"sees a key that the `within` of {name} rules out"] = sees_a_key & is_too_far
    if part.opening and part.reach is not None and part.memory is None:
        is_too_late = last_key - queries.document_start >= min(part.reach, MAX_LENGTH)
        faults[f"sees a key that the `opening` of {name} rules out"] = sees_a_key & is_too_late
    if part.same_start is not None:
        faults[f"breaks the `same_start` of {name}"] = _changes_start_too_soon(part, min(part.same_start, MAX_LENGTH))
    return faults


def _changes_start_too_soon(part: Part, run: int) -> Bool[Array, "batch queries"]:
    """Whether a span's start differs from that of the previous nonempty span, fewer than `run` queries earlier."""
    start = jnp.asarray(part.start)
    is_nonempty = jnp.asarray(part.end > part.start)
    index = jnp.arange(start.shape[1])
    latest_nonempty = lax.cummax(jnp.where(is_nonempty, index, -1), axis=1)
    previous = jnp.pad(latest_nonempty[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    is_near = (previous >= 0) & (index - previous < run)
    previous_start = jnp.take_along_axis(start, jnp.maximum(previous, 0), axis=1)
    return is_nonempty & is_near & (start != previous_start)
