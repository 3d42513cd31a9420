"""The arguments of `attend`, checked and gathered into one pytree."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.documents import Queries, locate
from attnlab.attention.parts import Part
from attnlab.attention.patterns import Causal, Full, Pattern, TopK, Window
from attnlab.errors import InputError
from attnlab.kernels.scoring import PairBias, RelativeBias, ScoreFunction, ScoreMod, Scoring, static


class StandardMask(NamedTuple):
    """One of the masks that vendors' kernels know by name."""

    causal: bool
    window: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    queries: Queries
    parts: tuple[Part, ...]
    scoring: Scoring
    keep: int | None = static()  # top-k's k
    known_offset: int | None = static()  # the first query's position, unless that is traced
    packed: bool = static(default=False)  # whether it was given segment ids
    mask: StandardMask | None = static(default=None)  # set if the spans are exactly this mask within documents

    def keys_and_values(self, part: Part) -> tuple[Array, Array, Int[Array, "batch keys"]]:
        """What a part's span indexes, with the keys' positions."""
        return part.memory or (self.k, self.v, jnp.broadcast_to(jnp.arange(self.k.shape[1]), self.k.shape[:2]))

    def key_shape(self, part: Part) -> tuple[int, ...]:
        return (part.memory.k if part.memory else self.k).shape

    def visible(self) -> Int[Array, "batch queries"]:
        """How many keys each query sees."""
        spans = (part.rows(self.queries.position) for part in self.parts)
        count = jnp.stack([stop - first for first, stop in spans]).sum(axis=0)
        return count if self.keep is None else jnp.minimum(count, self.keep)


def prepare(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    pattern: Pattern,
    *,
    segment_ids: Int[Array, "batch keys"] | None = None,
    query_segment_ids: Int[Array, "batch queries"] | None = None,
    query_offset: Int[Array, ""] | int | None = None,
    scale: float | None = None,
    score_mod: ScoreFunction | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | RelativeBias | None = None,
) -> Call:
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    _check_tensors(q, k, v)
    (batch, length, heads, dim), keys = q.shape, k.shape[1]
    _check_ids("segment_ids", segment_ids, (batch, keys))
    _check_ids("query_segment_ids", query_segment_ids, (batch, length))
    _check_ids("query_offset", query_offset, ())
    if query_segment_ids is not None and segment_ids is None:
        raise InputError("query_segment_ids needs segment_ids, to say which keys each document has.")
    if segment_ids is not None and query_segment_ids is None and length > keys:
        raise InputError(f"With more queries ({length}) than keys ({keys}), segment_ids needs query_segment_ids.")
    if isinstance(pattern, type) or not isinstance(pattern, Pattern):
        raise InputError(f"The pattern must be an object with a parts() method, such as Causal(), not {pattern!r}.")

    offset = keys - length if query_offset is None else query_offset
    queries = locate(batch, length, keys, offset, segment_ids, query_segment_ids)
    parts = _clip_parts(tuple(pattern.parts(queries)), queries, keys)
    if not parts:
        raise InputError(f"{type(pattern).__name__}.parts() returned no parts.")
    scoring = Scoring(
        score_mod=None if score_mod is None else _without_gradient(ScoreMod.trace(score_mod)),
        bias=None if bias is None else _checked_bias(bias, (batch, heads, length, keys), offset, parts),
        scale=dim**-0.5 if scale is None else float(scale),
        heads=heads,
    )
    keep = pattern.k if isinstance(pattern, TopK) else None
    known_offset = keys - length if query_offset is None else None
    packed = segment_ids is not None
    if query_segment_ids is not None:  # neighbouring queries may then belong to any documents
        parts = tuple(dataclasses.replace(part, same_start=None) for part in parts)
    is_self_attention = known_offset == 0 and query_segment_ids is None
    mask = _standard_mask(pattern, keys) if is_self_attention or (type(pattern) is Full and not packed) else None
    return Call(q, k, v, queries, parts, scoring, keep, known_offset, packed, mask)


def _standard_mask(pattern: Pattern, keys: int) -> StandardMask | None:
    """A subclass may have other parts, so only these very classes count."""
    if type(pattern) in (Full, Causal):
        return StandardMask(causal=type(pattern) is Causal)
    if type(pattern) is Window and pattern.causal and not pattern.sinks:
        return StandardMask(causal=True, window=int(pattern.size) if pattern.size < keys else None)
    return None


@jax.jit(static_argnums=2)
def _clip_parts(parts: tuple[Part, ...], queries: Queries, keys: int) -> tuple[Part, ...]:
    return tuple(part.clipped(queries, part.memory.k.shape[1] if part.memory else keys) for part in parts)


def _check_tensors(q: Array, k: Array, v: Array) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3] or 0 in q.shape + k.shape:
        raise InputError(
            f"Expected q [batch, queries, heads, dim] and k, v [batch, keys, kv_heads, dim]; got {shapes}."
        )
    if q.shape[2] % k.shape[2]:
        raise InputError(f"The key/value heads must divide the query heads; got {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise InputError(f"q, k and v need one floating-point type; got {q.dtype}, {k.dtype} and {v.dtype}.")


def _check_ids(name: str, ids: Array | int | None, shape: tuple[int, ...]) -> None:
    if ids is not None and (jnp.shape(ids) != shape or jnp.result_type(ids).kind not in "iub"):
        raise InputError(f"{name} must be integers of shape {shape}, not {jnp.result_type(ids)} {jnp.shape(ids)}.")


def _checked_bias(
    bias: Array | RelativeBias, scores: tuple[int, int, int, int], offset: Array | int, parts: tuple[Part, ...]
) -> RelativeBias | PairBias:
    if isinstance(bias, RelativeBias):
        shape = bias.values.shape
        if len(shape) != 2 or shape[0] not in (1, scores[1]) or shape[1] % 2 == 0:
            raise InputError(f"A RelativeBias needs the shape [{scores[1]} or 1, 2 * radius + 1], not {shape}.")
        return bias
    values = jnp.array(bias, ndmin=4, copy=False)
    if values.ndim != 4 or any(size not in (1, full) for size, full in zip(values.shape, scores, strict=True)):
        raise InputError(f"bias {values.shape} does not broadcast to [batch, heads, queries, keys] = {scores}.")
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise InputError(f"bias is added to the scores, so it must be floating-point, not {values.dtype}.")
    if any(part.memory for part in parts):
        raise InputError("A bias for each pair cannot cover a part that brings its own keys. Use a RelativeBias.")
    return PairBias(values, offset)


@jax.custom_jvp
def _without_gradient(score_mod: ScoreMod) -> ScoreMod:
    return score_mod


@_without_gradient.defjvp
def _(primals: tuple[ScoreMod], tangents: tuple[ScoreMod]) -> tuple[ScoreMod, ScoreMod]:
    raise InputError(
        "score_mod closes over a value that is being differentiated, and kernels give it no gradient. "
        "Pass learned terms as bias=, or wrap the value in jax.lax.stop_gradient."
    )
