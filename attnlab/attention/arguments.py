"""Checks of the arguments of `attend`, and of the parts that a pattern returns."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnlab.attention.parts import Part
from attnlab.attention.patterns import Pattern
from attnlab.errors import InputError, suggest
from attnlab.kernels.scoring import PairBias, RelativeBias, ScoreFunction, ScoreMod

_FOR_MASKS = "Give padding and documents as segment_ids, and the keys that a query sees as the pattern."


def keywords_of(function: Callable) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]


def refuse_options(function: str, unknown: Iterable[str], known: Iterable[str]) -> None:
    for name in unknown:
        advice = _FOR_MASKS if "mask" in name or "causal" in name else suggest(name, known)
        raise InputError(f"{function} has no option {name!r}. {advice}")


def check_tensors(q: Array, k: Array, v: Array) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3] or 0 in q.shape + k.shape:
        raise InputError(
            f"Expected q [batch, queries, heads, dim] and k, v [batch, keys, kv_heads, dim]; got {shapes}."
        )
    if q.shape[2] % k.shape[2]:
        raise InputError(f"The key/value heads must divide the query heads; got {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise InputError(f"q, k and v need one floating-point type; got {q.dtype}, {k.dtype} and {v.dtype}.")


def check_pattern_type(pattern: Any) -> None:
    if isinstance(pattern, type) or not isinstance(pattern, Pattern):
        given = f"an array of shape {pattern.shape}" if hasattr(pattern, "shape") else repr(pattern)
        raise InputError(f"The pattern must be an object with a parts() method, such as Causal(), not {given}.")


def checked_parts(pattern: Pattern, parts: Any, shape: tuple[int, ...]) -> tuple[Part, ...]:
    """What `pattern.parts()` returned, for queries of the shape [batch, queries]."""
    source = f"{type(pattern).__name__}.parts()"
    parts = tuple(parts) if isinstance(parts, Iterable) else ()
    if not parts or not all(isinstance(part, Part) for part in parts):
        raise InputError(f"{source} must return a list of one or more Parts.")
    for part in parts:
        for bound in (part.start, part.end):
            if not _broadcasts(jnp.shape(bound), shape):
                raise InputError(
                    f"A span of {source} has the shape {jnp.shape(bound)}, not [batch, queries] = {shape}."
                )
        for name in ("step", "reach", "same_start", "max_position"):
            value, least = getattr(part, name), 0 if name == "max_position" else 1
            if value is not None and not (isinstance(value, int | np.integer) and value >= least):
                raise InputError(f"In {source}, Part.{name} must be a Python int from {least} up, not {value!r}.")
    return parts


def check_memory(part: Part, k: Array) -> None:
    if part.memory is None:
        return
    keys, values, positions = part.memory
    batch, _, kv_heads, dim = k.shape
    rows = keys.shape[1] if keys.ndim == 4 else 0
    fits = keys.shape == values.shape == (batch, rows, kv_heads, dim) and jnp.shape(positions) == (batch, rows)
    if not (rows and fits):
        raise InputError(
            f"A Memory needs k and v [{batch}, rows, {kv_heads}, {dim}], and positions [{batch}, rows]; "
            f"got {keys.shape}, {values.shape} and {jnp.shape(positions)}."
        )


def check_top_k(pattern: Pattern, parts: Sequence[Part]) -> None:
    if len(parts) > 1 or parts[0].step > 1 or parts[0].memory is not None:
        raise InputError(
            f"Top-k chooses among one span of keys, so {type(pattern).__name__}.parts() must return one Part, "
            "with no step and no memory."
        )


def check_scale(scale: Any) -> None:
    is_traced = isinstance(scale, jax.core.Tracer)
    if isinstance(scale, str) or np.shape(scale) != () or not (is_traced or math.isfinite(scale)):
        raise InputError(f"scale must be one finite number, not {scale!r}. To scale each head, multiply q.")


def checked_bias(
    bias: Array | RelativeBias, scores: tuple[int, int, int, int], offset: Array | int, parts: Sequence[Part]
) -> RelativeBias | PairBias:
    if isinstance(bias, RelativeBias):
        shape = bias.values.shape
        if len(shape) != 2 or shape[0] not in (1, scores[1]) or shape[1] % 2 == 0:
            raise InputError(f"A RelativeBias needs the shape [{scores[1]} or 1, 2 * radius + 1], not {shape}.")
        return bias
    values = jnp.array(bias, ndmin=4, copy=False)
    if not _broadcasts(values.shape, scores):
        raise InputError(f"bias {values.shape} does not broadcast to [batch, heads, queries, keys] = {scores}.")
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise InputError(f"bias is added to the scores, so it must be floating-point, not {values.dtype}.")
    if any(part.memory for part in parts):
        raise InputError("A bias for each pair cannot cover a part that brings its own keys. Use a RelativeBias.")
    return PairBias(values, offset)


def checked_score_mod(function: ScoreFunction) -> ScoreMod:
    if not callable(function):
        raise InputError("score_mod must be a function of (score, head, query, key). Pass an array as bias=.")
    score_mod = ScoreMod.trace(function)
    if score_mod.jaxpr.outvars[0].aval.dtype == bool:  # type: ignore[attr-defined]
        raise InputError("score_mod must return a score, not True or False. To hide a key, return -inf.")
    return _without_gradient(score_mod)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in sizes)


@jax.custom_jvp
def _without_gradient(score_mod: ScoreMod) -> ScoreMod:
    return score_mod


@_without_gradient.defjvp
def _(primals: tuple[ScoreMod], tangents: tuple[ScoreMod]) -> tuple[ScoreMod, ScoreMod]:
    raise InputError(
        "score_mod closes over a value that is being differentiated, and kernels give it no gradient. "
        "Pass learned terms as bias=, or wrap the value in jax.lax.stop_gradient."
    )
