"""Checks the arguments of `attend`, turns its pattern into spans, and gathers everything into one pytree."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attnlab.attention import arguments, masks, padding, promises, streaming
from attnlab.attention.documents import Queries, as_int32, checked_ids, exceeds_int32, locate
from attnlab.attention.dropout import checked_dropout
from attnlab.attention.masks import TracedMask
from attnlab.attention.parts import Memory, Part, StandardMask
from attnlab.attention.patterns import Pattern, top_k_of
from attnlab.attention.streaming import Rotate, SinkPositions
from attnlab.checking import conform
from attnlab.errors import InputError
from attnlab.kernels.scoring import PairMask, RelativeBias, ScoreFunction, Scoring, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionInputs:
    """One call of attention, in the form that every backend takes.

    Attributes:
        queries: each query's position, and the bounds of its document.
        parts: the pattern's parts, clipped to the documents and narrowed by any mask.
        scoring: what lies between a dot product and a weight. It has a mask only if the spans are known to need one.
        top_k: if set, each query attends only to this many keys, those that score highest.
        known_offset: the first query's position, if it is a Python int that the shapes give.
        packed: whether the call was given segment ids.
        standard_mask: set if the spans are exactly this standard mask within each document.
        sink_logits: each head's learned sink, in float32.
        traced_mask: a mask of which it is not yet known whether the spans express it. A backend is chosen as if they
            did, and the running program falls back on XLA if they do not.
    """

    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads value_dim"]
    queries: Queries
    parts: tuple[Part, ...]
    scoring: Scoring
    top_k: int | None = static(default=None)
    known_offset: int | None = static(default=None)
    packed: bool = static(default=False)
    standard_mask: StandardMask | None = static(default=None)
    sink_logits: Float[Array, "heads"] | None = None
    traced_mask: TracedMask | None = None

    @property
    def full_scoring(self) -> Scoring:
        """`scoring` with any traced mask in it, which is right whatever that mask holds."""
        if self.traced_mask is None:
            return self.scoring
        return dataclasses.replace(self.scoring, mask=self.traced_mask.pairs)

    @property
    def sequence(self) -> Memory:
        """The sequence's own keys and values, with their positions."""
        batch, keys, _, _ = self.k.shape
        return Memory(self.k, self.v, jnp.broadcast_to(jnp.arange(keys), (batch, keys)))

    def key_shape(self, part: Part) -> tuple[int, ...]:
        """The shape of the keys that the part's spans index."""
        return (part.memory.k if part.memory else self.k).shape

    def keys_and_values(self, part: Part) -> Memory:
        """The keys and values that the part's spans index, with their positions."""
        return part.memory or self.sequence

    def queries_and_scoring(self, part: Part) -> tuple[Array, Int[Array, "batch queries"], Scoring]:
        """The queries that the part's keys are scored with, their positions, and the scoring that takes those."""
        scoring = self.full_scoring
        if scoring.dropout is not None:
            scoring = dataclasses.replace(scoring, dropout=dataclasses.replace(scoring.dropout, salt=part.dropout_salt))
        if part.viewpoint is None:
            return self.q, self.queries.position, scoring
        if self.needs_two_positions(part):
            scoring = streaming.looking_up_cache_positions(scoring, part.viewpoint, self.queries)
        positions = self.queries.position if streaming.reads_true_positions(scoring) else part.viewpoint.positions
        return part.viewpoint.q, positions, scoring

    def needs_two_positions(self, part: Part) -> bool:
        """Whether the part's scoring reads both a query's true position and its position within the cache."""
        if part.viewpoint is None:
            return False
        return streaming.reads_true_positions(self.full_scoring) and streaming.reads_cache_positions(self.scoring)

    def visible_by_head(self) -> Int[Array, "batch #heads queries"]:
        """How many keys each query sees. A learned sink counts as one, unless the query sees no other."""
        mask = self.full_scoring.mask
        counts = []
        for part in self.parts:
            if mask is None:
                first_row, end_row = part.rows(self.queries.position)
                counts.append((end_row - first_row)[:, None])
            else:
                counts.append(masks.count_shown(mask.values, part, self.queries.position))
        count = jnp.stack(counts).sum(axis=0)
        if self.top_k is not None:
            count = jnp.minimum(count, self.top_k)
        return count if self.sink_logits is None else count + (count > 0)

    def visible(self) -> Int[Array, "batch queries"]:
        """How many keys each query sees, in the head that sees the most."""
        return self.visible_by_head().max(axis=1)


def prepare(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    pattern: Pattern,
    *,
    segment_ids: Int[Array, "batch keys"] | None = None,
    query_segment_ids: Int[Array, "batch queries"] | None = None,
    query_offset: Int[Array, ""] | int | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    **options: Any,
) -> AttentionInputs:
    """The inputs for a backend, from the arguments of `attend`. The other options are those of `assemble`."""
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    arguments.check_tensors(q, k, v)
    batch, length, heads, _ = q.shape
    keys = k.shape[1]
    segment_ids, query_segment_ids = _checked_segment_ids(segment_ids, query_segment_ids, batch, length, keys)
    if exceeds_int32(checked_ids("query_offset", query_offset, ())):
        raise InputError(f"query_offset must fit in 32 bits, and {query_offset} does not.")

    known_offset = keys - length if query_offset is None else None
    offset = keys - length if query_offset is None else query_offset
    queries = locate(batch, length, keys, offset, segment_ids, query_segment_ids)
    if isinstance(queries.position, jax.core.Tracer):
        check_pattern_while_tracing(pattern, batch, length, keys, offset, segment_ids, query_segment_ids)
    packed = segment_ids is not None
    if packed:
        q, k, v = padding.zero_inputs(q, k, v, queries, segment_ids)
    inputs = assemble(q, k, v, pattern, queries, keys, offset, **options)

    parts = inputs.parts
    if query_segment_ids is not None:  # Neighbouring queries may then belong to any documents.
        parts = tuple(dataclasses.replace(part, same_start=None) for part in parts)
    # A vendor's kernel takes query i to lie at key i. That is no restriction only where every query sees every key.
    is_self_attention = known_offset == 0 and query_segment_ids is None
    sees_every_key = inputs.standard_mask == StandardMask(causal=False) and not packed
    standard_mask = inputs.standard_mask if is_self_attention or sees_every_key else None
    inputs = dataclasses.replace(
        inputs, parts=parts, known_offset=known_offset, packed=packed, standard_mask=standard_mask
    )
    if mask is None:
        return inputs
    return _with_mask(inputs, arguments.checked_mask(mask, (batch, heads, length, keys)), offset)


def assemble(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    pattern: Pattern,
    queries: Queries,
    keys: int,
    offset: Int[Array, ""] | int,
    /,
    *,
    scale: Float[Array, ""] | float | None = None,
    score_mod: ScoreFunction | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | RelativeBias | None = None,
    sink_logits: Float[Array, "heads"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    broadcast_dropout: bool = False,
    sink_positions: SinkPositions = "text",
    rotate: Rotate | None = None,
    **unknown: Any,
) -> AttentionInputs:
    """The half of `prepare` that a cache uses too. The keywords are those of `attend`.

    The result's `standard_mask` is the pattern's. The caller must drop it unless query i lies at key i.

    Args:
        queries: where the queries lie among the keys.
        keys: how many keys there are. A cache holds them itself, and passes placeholders as `k` and `v`.
        offset: the first query's position.
    """
    arguments.refuse_options("attend", unknown, OPTIONS)
    batch, length, heads, dim = q.shape
    spans = spans_of(pattern, queries, keys)
    for part in spans.parts:
        arguments.check_memory(part, k)
    if spans.breaks_a_promise is not None:  # Traced code cannot raise, so a wrong pattern gives NaN.
        q = jnp.where(spans.breaks_a_promise[..., None, None], jnp.nan, q)

    if scale is not None:
        arguments.check_scale(scale)
    if isinstance(scale, jax.core.Tracer):  # A kernel's scale is a constant, so a traced one multiplies the queries.
        q = (q.astype(jnp.float32) * (scale * dim**0.5)).astype(q.dtype)
        scale = None
    scores_shape = (batch, heads, length, k.shape[1])
    scoring = Scoring(
        score_mod=None if score_mod is None else arguments.checked_score_mod(score_mod),
        bias=None if bias is None else arguments.checked_bias(bias, scores_shape, offset, spans.parts),
        scale=dim**-0.5 if scale is None else float(scale),
        heads=heads,
        dropout=checked_dropout(dropout_rate, dropout_key, broadcast_dropout),
    )

    parts = [padding.zero_unseen_memory(part) for part in spans.parts]
    if conform(sink_positions, SinkPositions, "sink_positions") == "cache":
        parts = [streaming.with_cache_positions(part, q, queries, rotate) for part in parts]
    if scoring.dropout is not None:
        parts = [dataclasses.replace(part, dropout_salt=i + 1 if part.memory else 0) for i, part in enumerate(parts)]
    if sink_logits is not None:
        sink_logits = arguments.checked_sink_logits(sink_logits, heads)
    return AttentionInputs(
        q,
        k,
        v,
        queries,
        tuple(parts),
        scoring,
        top_k=spans.top_k,
        standard_mask=spans.standard_mask,
        sink_logits=sink_logits,
    )


OPTIONS = [*arguments.keywords_of(prepare), *arguments.keywords_of(assemble)]


def _checked_segment_ids(segment_ids: Any, query_segment_ids: Any, batch: int, length: int, keys: int) -> tuple:
    """Both arrays of ids, in 32 bits, for `length` queries."""
    segment_ids = checked_ids("segment_ids", segment_ids, (batch, keys))
    query_segment_ids = checked_ids("query_segment_ids", query_segment_ids, (batch, length))
    if query_segment_ids is not None and segment_ids is None:
        raise InputError("query_segment_ids needs segment_ids, to say which keys each document has.")
    if segment_ids is not None and query_segment_ids is None and length > keys:
        raise InputError(f"With more queries ({length}) than keys ({keys}), segment_ids needs query_segment_ids.")
    return as_int32(segment_ids, query_segment_ids)


def _with_mask(inputs: AttentionInputs, mask: masks.Mask, offset: Int[Array, ""] | int) -> AttentionInputs:
    """Narrows the spans to the mask, and keeps the mask itself unless they are known to express it."""
    start, end, is_spans = masks.enclosing_spans(mask, inputs.k.shape[1])
    inputs = narrowed_to(inputs, start, end)
    if isinstance(is_spans, jax.core.Tracer):
        return dataclasses.replace(inputs, traced_mask=TracedMask(PairMask(mask, offset), is_spans), standard_mask=None)
    if is_spans:
        return inputs
    scoring = dataclasses.replace(inputs.scoring, mask=PairMask(jnp.asarray(mask), offset))
    return dataclasses.replace(inputs, scoring=scoring, standard_mask=None)


def narrowed_to(inputs: AttentionInputs, start: masks.Bound, end: masks.Bound) -> AttentionInputs:
    """The inputs in which no query sees a key outside its [start, end)."""
    if any(part.memory for part in inputs.parts):
        raise InputError("A mask cannot cover a part that brings its own keys. Hide keys by that part's spans.")
    parts = tuple(masks.narrowed(part, start, end) for part in inputs.parts)
    standard_mask = None
    if inputs.known_offset == 0:
        standard_mask = masks.narrowed_standard_mask(inputs.standard_mask, start, end, inputs.k.shape[1])
    return dataclasses.replace(inputs, parts=parts, standard_mask=standard_mask)


class Spans(NamedTuple):
    """What a pattern gives some queries.

    Attributes:
        parts: its parts, clipped to the documents.
        top_k: how many keys a query chooses from its span, if it chooses.
        standard_mask: the standard mask that the parts promise to be, if any.
        breaks_a_promise: the queries for which a part does so. It is None if no query can.
    """

    parts: tuple[Part, ...]
    top_k: int | None
    standard_mask: StandardMask | None
    breaks_a_promise: Bool[Array, "batch queries"] | None


def spans_of(pattern: Pattern, queries: Queries, keys: int) -> Spans:
    """Calls the pattern, and checks the parts that it returns."""
    arguments.check_pattern_type(pattern)
    parts = arguments.checked_parts(pattern, pattern.parts(queries), queries.position.shape)
    top_k = top_k_of(pattern, parts)
    if top_k is not None:
        arguments.check_top_k(pattern, parts)
    standard_mask = parts[0].standard_mask(queries) if len(parts) == 1 and top_k is None else None
    if standard_mask is not None and (standard_mask.window or 0) >= keys:
        standard_mask = StandardMask(causal=True)
    parts = _clip_parts(parts, queries, keys)
    breaks_a_promise = None if promises.is_trusted(pattern) else promises.require_promises(pattern, parts, queries)
    return Spans(parts, top_k, standard_mask, breaks_a_promise)


def check_pattern_while_tracing(pattern: Pattern, batch: int, length: int, keys: int, *placement: Any) -> None:
    """Computes a user's spans at trace time, so that a broken promise raises an error and does not just give NaN.

    That is possible only if no traced value decides the spans. The arguments after `pattern` are those of `locate`.
    """
    has_mesh = not jax.sharding.get_abstract_mesh().empty  # A mesh may have no real devices to compute on.
    if not promises.is_trusted(pattern) and not has_mesh:
        with jax.ensure_compile_time_eval():
            spans_of(pattern, locate(batch, length, keys, *placement), keys)


@jax.jit(static_argnums=2)
def _clip_parts(parts: tuple[Part, ...], queries: Queries, keys: int) -> tuple[Part, ...]:
    return tuple(part.clipped(queries, part.memory.k.shape[1] if part.memory else keys) for part in parts)
