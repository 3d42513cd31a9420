"""The arguments of `attend`, checked and gathered into one pytree."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention import arguments, padding, promises
from attnlab.attention.documents import Queries, as_int32, checked_ids, exceeds_int32, locate
from attnlab.attention.parts import Part
from attnlab.attention.patterns import Causal, Full, Pattern, TopK, Window
from attnlab.attention.streaming import Rotate, SinkPositions, ViewpointScoring, has_bias_by_query, with_cache_positions
from attnlab.checking import conform
from attnlab.errors import InputError
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import RelativeBias, ScoreFunction, Scoring, static


class StandardMask(NamedTuple):
    """One of the masks that vendors' kernels know by name."""

    causal: bool
    window: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionInputs:
    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    queries: Queries
    parts: tuple[Part, ...]
    scoring: Scoring
    top_k: int | None = static()  # if set, each query attends to only this many keys: those that score highest
    known_offset: int | None = static()  # the first query's position, unless that is traced
    packed: bool = static(default=False)  # whether it was given segment ids
    mask: StandardMask | None = static(default=None)  # set if the spans are exactly this mask within documents

    def keys_and_values(self, part: Part) -> tuple[Array, Array, Int[Array, "batch keys"]]:
        """What a part's span indexes, with the keys' positions."""
        return part.memory or (self.k, self.v, jnp.broadcast_to(jnp.arange(self.k.shape[1]), self.k.shape[:2]))

    def queries_and_scoring(self, part: Part) -> tuple[Array, Int[Array, "batch queries"], Scoring]:
        """The queries that a part's keys are scored with, the positions to give the scoring, and that scoring."""
        if part.viewpoint is None:
            return self.q, self.queries.position, self.scoring
        if has_bias_by_query(self.scoring):
            scoring = ViewpointScoring.of(self.scoring, part.viewpoint, self.queries)
            return part.viewpoint.q, self.queries.position, scoring
        return part.viewpoint.q, part.viewpoint.positions, self.scoring

    def ignoring_padding_cotangents(self, result: Result) -> Result:
        return padding.ignore_cotangents(result, self.queries) if self.packed else result

    def key_shape(self, part: Part) -> tuple[int, ...]:
        return (part.memory.k if part.memory else self.k).shape

    def visible(self) -> Int[Array, "batch queries"]:
        """How many keys each query sees."""
        spans = (part.rows(self.queries.position) for part in self.parts)
        count = jnp.stack([stop - first for first, stop in spans]).sum(axis=0)
        return count if self.top_k is None else jnp.minimum(count, self.top_k)


def prepare(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    pattern: Pattern,
    *,
    segment_ids: Int[Array, "batch keys"] | None = None,
    query_segment_ids: Int[Array, "batch queries"] | None = None,
    query_offset: Int[Array, ""] | int | None = None,
    **options: Any,
) -> AttentionInputs:
    """The call for the arguments of `attend`. The other options are those of `assemble`."""
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    arguments.check_tensors(q, k, v)
    (batch, length), keys = q.shape[:2], k.shape[1]
    segment_ids, query_segment_ids = as_int32(
        checked_ids("segment_ids", segment_ids, (batch, keys)),
        checked_ids("query_segment_ids", query_segment_ids, (batch, length)),
    )
    if exceeds_int32(checked_ids("query_offset", query_offset, ())):
        raise InputError(f"query_offset must fit in 32 bits, and {query_offset} does not.")
    if query_segment_ids is not None and segment_ids is None:
        raise InputError("query_segment_ids needs segment_ids, to say which keys each document has.")
    if segment_ids is not None and query_segment_ids is None and length > keys:
        raise InputError(f"With more queries ({length}) than keys ({keys}), segment_ids needs query_segment_ids.")

    offset = keys - length if query_offset is None else query_offset
    queries = locate(batch, length, keys, offset, segment_ids, query_segment_ids)
    if isinstance(queries.position, jax.core.Tracer):
        check_pattern_while_tracing(pattern, batch, length, keys, offset, segment_ids, query_segment_ids)
    packed = segment_ids is not None
    if packed:
        q, k, v = padding.zero_inputs(q, k, v, queries, segment_ids)
    call = assemble(q, k, v, pattern, queries, keys, offset, **options)

    parts = call.parts
    if query_segment_ids is not None:  # neighbouring queries may then belong to any documents
        parts = tuple(dataclasses.replace(part, same_start=None) for part in parts)
    known_offset = keys - length if query_offset is None else None
    is_self_attention = known_offset == 0 and query_segment_ids is None
    mask = _standard_mask(pattern, keys) if is_self_attention or (type(pattern) is Full and not packed) else None
    return dataclasses.replace(call, parts=parts, known_offset=known_offset, packed=packed, mask=mask)


def assemble(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    pattern: Pattern,
    queries: Queries,
    keys: int,
    offset: Int[Array, ""] | int,
    /,
    *,
    scale: Float[Array, ""] | float | None = None,
    score_mod: ScoreFunction | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | RelativeBias | None = None,
    sink_positions: SinkPositions = "text",
    rotate: Rotate | None = None,
    **unknown: Any,
) -> AttentionInputs:
    """The call for queries that have been located among so many keys. A cache holds those keys by itself."""
    arguments.refuse_options("attend", unknown, _OPTIONS)
    batch, length, heads, dim = q.shape
    parts, top_k, is_broken = _spans(pattern, queries, keys)
    for part in parts:
        arguments.check_memory(part, k)
    if is_broken is not None:  # traced code cannot raise, and a wrong pattern must not pass for a right one
        q = jnp.where(is_broken[..., None, None], jnp.nan, q)

    if scale is not None:
        arguments.check_scale(scale)
    if isinstance(scale, jax.core.Tracer):  # kernels compile their scale in, so the queries take this one
        q, scale = (q.astype(jnp.float32) * (scale * dim**0.5)).astype(q.dtype), None
    scoring = Scoring(
        score_mod=None if score_mod is None else arguments.checked_score_mod(score_mod),
        bias=None if bias is None else arguments.checked_bias(bias, (batch, heads, length, k.shape[1]), offset, parts),
        scale=dim**-0.5 if scale is None else float(scale),
        heads=heads,
    )

    parts = tuple(map(padding.zero_unseen_memory, parts))
    if conform(sink_positions, SinkPositions, "sink_positions") == "cache":
        parts = tuple(with_cache_positions(part, q, queries, rotate) for part in parts)
    return AttentionInputs(q, k, v, queries, parts, scoring, top_k=top_k, known_offset=None)


_OPTIONS = [*arguments.keywords_of(prepare), *arguments.keywords_of(assemble)]


def check_pattern_while_tracing(pattern: Pattern, batch: int, length: int, keys: int, *placement: Any) -> None:
    """Refuses a user's pattern whose spans are wrong, if no traced value decides them. The arguments are `locate`'s."""
    if not promises.is_trusted(pattern) and jax.sharding.get_abstract_mesh().empty:  # a mesh may have no real devices
        with jax.ensure_compile_time_eval():
            _spans(pattern, locate(batch, length, keys, *placement), keys)


def _spans(
    pattern: Pattern, queries: Queries, keys: int
) -> tuple[tuple[Part, ...], int | None, Bool[Array, "batch queries"] | None]:
    """The parts clipped to their documents, top-k's k, and the traced queries for which a part breaks a promise."""
    arguments.check_pattern_type(pattern)
    parts = arguments.checked_parts(pattern, pattern.parts(queries), queries.position.shape)
    top_k = pattern.k if isinstance(pattern, TopK) else next((part.top_k for part in parts if part.top_k), None)
    if top_k is not None:
        arguments.check_top_k(pattern, parts)
    parts = _clip_parts(parts, queries, keys)
    return parts, top_k, None if promises.is_trusted(pattern) else promises.require_promises(pattern, parts, queries)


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
