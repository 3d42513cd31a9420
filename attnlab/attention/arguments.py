"""Checks of the arguments of `attend`, and of the parts that a pattern returns."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attnlab.attention.masks import without_tracing
from attnlab.attention.parts import Part
from attnlab.attention.patterns import Pattern
from attnlab.errors import InputError, suggest
from attnlab.kernels.scoring import PairBias, RelativeBias, ScoreFunction, ScoreMod

type ScoresShape = tuple[int, int, int, int]  # batch, heads, queries, keys

_ADVICE_ON_MASKS = "Give padding and documents as segment_ids, and the keys that a query sees as the pattern."
_LOWEST_VALUES = {"step": 1, "reach": 1, "same_start": 1, "max_position": 0}  # of a Part's integer fields


def keywords_of(function: Callable) -> list[str]:
    """The names of a function's keyword-only parameters."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]


def refuse_options(function: str, unknown: Iterable[str], known: Collection[str]) -> None:
    """Raises for the first of the `unknown` options that were given to `function`, if there is any."""
    for name in unknown:
        if "mask" in name and "mask" in known:
            advice = "Did you mean mask?"
        elif "mask" in name or "causal" in name:
            advice = _ADVICE_ON_MASKS
        else:
            advice = suggest(name, known)
        raise InputError(f"{function} has no option {name!r}. {advice}")


def check_tensors(q: Array, k: Array, v: Array) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if not _shapes_agree(q.shape, k.shape, v.shape):
        raise InputError(
            "Expected q [batch, queries, heads, dim], k [batch, keys, kv_heads, dim] and "
            f"v [batch, keys, kv_heads, value_dim]; got {shapes}."
        )
    if q.shape[2] % k.shape[2]:
        raise InputError(f"The key/value heads must divide the query heads; got {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise InputError(f"q, k and v need one floating-point type; got {q.dtype}, {k.dtype} and {v.dtype}.")


def _shapes_agree(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> bool:
    if not len(q) == len(k) == len(v) == 4 or 0 in (*q, *k, *v):
        return False
    batch, _, _, dim = q
    _, keys, kv_heads, value_dim = v
    return k == (batch, keys, kv_heads, dim) and v == (batch, keys, kv_heads, value_dim)


def check_pattern_type(pattern: Any) -> None:
    if not isinstance(pattern, type) and isinstance(pattern, Pattern):
        return
    expected = "The pattern must be an object with a parts() method, such as Causal()"
    if hasattr(pattern, "shape"):
        raise InputError(f"{expected}, not an array of shape {pattern.shape}. Pass an array as mask=, with Full().")
    raise InputError(f"{expected}, not {pattern!r}.")


def checked_parts(pattern: Pattern, parts: Any, shape: tuple[int, ...]) -> tuple[Part, ...]:
    """The `parts` that `pattern.parts()` returned for queries of the shape [batch, queries], as a tuple."""
    source = f"{type(pattern).__name__}.parts()"
    parts = tuple(parts) if isinstance(parts, Iterable) else ()
    if not parts or not all(isinstance(part, Part) for part in parts):
        raise InputError(f"{source} must return a list of one or more Parts.")
    for part in parts:
        for bound in (part.start, part.end):
            if not broadcasts(jnp.shape(bound), shape):
                raise InputError(
                    f"A span of {source} has the shape {jnp.shape(bound)}, not [batch, queries] = {shape}."
                )
        for name, lowest in _LOWEST_VALUES.items():
            value = getattr(part, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= lowest):
                raise InputError(f"In {source}, Part.{name} must be a Python int from {lowest} up, not {value!r}.")
    return parts


def check_memory(part: Part, k: Array) -> None:
    """Checks a part's memory against the sequence's keys. `check_value_widths` checks the width of its values."""
    if part.memory is None:
        return
    keys, values, positions = part.memory
    batch, _, kv_heads, dim = k.shape
    rows = keys.shape[1] if keys.ndim == 4 else 0
    keys_fit = keys.shape == (batch, rows, kv_heads, dim)
    values_fit = values.shape[:-1] == (batch, rows, kv_heads)
    if not (rows and keys_fit and values_fit and jnp.shape(positions) == (batch, rows)):
        raise InputError(
            f"A Memory needs k [{batch}, rows, {kv_heads}, {dim}], v [{batch}, rows, {kv_heads}, value_dim] and "
            f"positions [{batch}, rows]; got {keys.shape}, {values.shape} and {jnp.shape(positions)}."
        )


def check_value_widths(parts: Sequence[Part], v: Array) -> None:
    """This check is apart from `check_memory` because `attention_weights` is given no values to compare with."""
    for part in parts:
        if part.memory is not None and part.memory.v.shape[-1] != v.shape[-1]:
            raise InputError(f"A Memory needs values as wide as v, {v.shape[-1]}, not {part.memory.v.shape[-1]}.")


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


def checked_sink_logits(sink_logits: Any, heads: int) -> Float[Array, "heads"]:
    """The logits in float32."""
    sink_logits = jnp.asarray(sink_logits)
    if sink_logits.shape != (heads,) or not jnp.issubdtype(sink_logits.dtype, jnp.floating):
        raise InputError(
            f"sink_logits must be floating-point, of the shape [heads] = ({heads},), "
            f"not {sink_logits.dtype} {sink_logits.shape}."
        )
    return sink_logits.astype(jnp.float32)


def checked_mask(mask: Any, scores: ScoresShape) -> Bool[Array, "#batch #heads #queries #keys"]:
    """The mask with four axes. One that is not traced stays so, even under `jit`."""
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if mask.dtype != bool:
        raise InputError(
            f"mask must be boolean, True where a query sees a key, not {mask.dtype}. "
            "For a mask of ones and zeros, pass mask != 0. Pass one that is added to the scores as bias=."
        )
    if not broadcasts(mask.shape, scores):
        raise InputError(f"mask {mask.shape} does not broadcast to [batch, heads, queries, keys] = {scores}.")
    return without_tracing(lambda x: x.reshape((1,) * (4 - x.ndim) + x.shape), mask)


def checked_bias(
    bias: Array | RelativeBias, scores: ScoresShape, offset: Array | int, parts: Sequence[Part]
) -> RelativeBias | PairBias:
    """The bias as the kernels take it. `offset` is the first query's position."""
    _, heads, _, _ = scores
    if isinstance(bias, RelativeBias):
        shape = bias.values.shape
        if len(shape) != 2 or shape[0] not in (1, heads) or shape[1] % 2 == 0:
            raise InputError(f"A RelativeBias needs the shape [{heads} or 1, 2 * radius + 1], not {shape}.")
        return bias
    values = jnp.array(bias, ndmin=4, copy=False)
    if not broadcasts(values.shape, scores):
        raise InputError(f"bias {values.shape} does not broadcast to [batch, heads, queries, keys] = {scores}.")
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise InputError(
            f"bias is added to the scores, so it must be floating-point, not {values.dtype}. Pass booleans as mask=."
        )
    if any(part.memory for part in parts):
        raise InputError("A bias for each pair cannot cover a part that brings its own keys. Use a RelativeBias.")
    return PairBias(values, offset)


def checked_score_mod(function: ScoreFunction) -> ScoreMod:
    if not callable(function):
        raise InputError("score_mod must be a function of (score, head, query, key). Pass an array as bias=.")
    score_mod = ScoreMod.trace(function)
    [score] = score_mod.jaxpr.outvars
    if score.aval.dtype == bool:  # type: ignore[attr-defined]
        raise InputError("score_mod must return a score, not True or False. To hide a key, return -inf.")
    return _refusing_gradients(score_mod)


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    """Whether an array of that shape broadcasts to the shape `to`."""
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in sizes)


@jax.custom_jvp
def _refusing_gradients(score_mod: ScoreMod) -> ScoreMod:
    """The identity, which raises if any array that the score_mod closes over is differentiated."""
    return score_mod


@_refusing_gradients.defjvp
def _(primals: tuple[ScoreMod], tangents: tuple[ScoreMod]) -> tuple[ScoreMod, ScoreMod]:
    raise InputError(
        "score_mod closes over a value that is being differentiated, and kernels give it no gradient. "
        "Pass learned terms as bias=, or wrap the value in jax.lax.stop_gradient."
    )
