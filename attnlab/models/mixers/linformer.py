"""Linformer: keys and values are projected along the sequence, by learned matrices E and F (Wang et al. 2020)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention.cache.layers import CacheSpec, LayerCache, new_cache
from attnlab.attention.documents import Queries, search_rows
from attnlab.attention.parts import Memory, Part
from attnlab.attention.patterns import Window
from attnlab.attention.stats import Stats
from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least
from attnlab.models.attention import Attention
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.mixers.base import MixerSpec, Traits

type Heads = Float[Array, "batch length heads dim"]


@dataclasses.dataclass(frozen=True)
class Linformer(MixerSpec):
    """Attention to a few summary rows, each of which is a learned mixture of keys or of values.

    With `causal=False` it is the paper's form, in which each document becomes `rows` rows. The causal form makes `rows`
    rows of each finished `chunk`, and adds a `window` of exact keys.

    `sharing` says what one projection serves: "none" (the keys or the values of one head), "headwise" (the keys or the
    values of one layer), "key_value" (one layer) or "layerwise" (the whole model).
    """

    rows: int | None = None  # None: 64 for a document, or an eighth of a chunk
    causal: bool = True
    chunk: int = 64
    window: int = 64
    sharing: Literal["none", "headwise", "key_value", "layerwise"] = "headwise"

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "rows", "chunk", "window")
        if self.causal and self.window < self.chunk:
            raise InputError(
                f"Linformer.window ({self.window}) is shorter than Linformer.chunk ({self.chunk}), "
                "so some keys of an unfinished chunk would be in neither the window nor a summary."
            )
        if self.causal and self.row_count > self.chunk:
            raise InputError(f"Linformer.rows ({self.rows}) is more than the chunk ({self.chunk}) that they summarise.")

    @property
    def row_count(self) -> int:
        return self.rows or (max(self.chunk // 8, 1) if self.causal else 64)

    def traits(self, config: Model) -> Traits:
        # A document's summaries lie at no position, and each document in a row needs its own.
        return Traits(causal=self.causal, has_distances=self.causal, limits_documents=not self.causal)

    def build(self, config: Model, *, rngs: nnx.Rngs) -> "LinformerAttention":
        return LinformerAttention(config, self, rngs=rngs)


class _SummaryCache(NamedTuple):
    """What the causal form keeps for decoding, beside the KV cache of its window."""

    recent_k: Float[Array, "batch chunk kv_heads dim"]  # of the last tokens, before RoPE
    recent_v: Float[Array, "batch chunk kv_heads dim"]
    summary_k: Float[Array, "batch summaries kv_heads dim"]
    summary_v: Float[Array, "batch summaries kv_heads dim"]


class LinformerAttention(Attention):
    cacheable = True

    def __init__(self, config: Model, spec: Linformer, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.spec = spec
        self.e = self._new_projection(rngs)
        self.f = self._new_projection(rngs) if spec.sharing in ("none", "headwise") else None  # None: E serves as F

    def tie_weights(self, earlier: Sequence[nnx.Module]) -> None:
        alike = [layer for layer in earlier if isinstance(layer, LinformerAttention) and layer.spec == self.spec]
        if alike and self.spec.sharing == "layerwise":
            self.e = alike[0].e

    def mix(self, q: Heads, k: Heads, v: Heads, context: Context) -> tuple[Heads, Stats]:
        q = self.rotate(q, context.query_positions)
        if not self.spec.causal:
            return self._attend_to_documents(q, k, v, context)
        summarise = self._chunk_summaries if context.cache is None else self._cached_chunk_summaries
        pattern = _Summaries(summarise(k, v, context), Window(self.spec.window))
        return self.attend(q, self.rotate(k, context.positions), v, pattern, context)

    def init_state(self, spec: CacheSpec) -> LayerCache:
        """The window and the summaries are small, so they stay on the device whatever the kind of cache."""
        on_device = spec._replace(kind="fp8" if "fp8" in spec.kind else "plain")
        cache = new_cache(on_device, self.blank_keys(spec, 1), Window(self.spec.window))
        recent = self.blank_keys(spec, self.spec.chunk)
        summaries = self.blank_keys(spec, max(spec.capacity // self.spec.chunk, 1) * self.spec.row_count)
        cache.extra = _SummaryCache(recent, recent, summaries, summaries)
        return cache

    def memory_labels(self, count: int) -> list[str]:
        """The causal form's summaries are named by the tokens of their chunk."""
        if not self.spec.causal:
            return super().memory_labels(count)
        labels = []
        for index in range(count):
            chunk, row = divmod(index, self.spec.row_count)
            labels.append(f"{chunk * self.spec.chunk}-{(chunk + 1) * self.spec.chunk - 1} #{row}")
        return labels

    def _new_projection(self, rngs: nnx.Rngs) -> nnx.Param:
        """A matrix [length, kv_heads or 1, rows], which starts near mean pooling over each row's own tokens."""
        length = self.spec.chunk if self.spec.causal else self.config.max_length
        rows = self.spec.row_count
        heads = self.config.key_heads if self.spec.sharing == "none" else 1
        mean_pooling = jax.nn.one_hot(jnp.arange(length) * rows // length, rows)[:, None] * min(rows / length, 1)
        noise = 0.1 / length**0.5 * jax.random.normal(rngs.params(), (length, heads, rows))
        return nnx.Param(mean_pooling + noise)

    def _projections(self, dtype: jnp.dtype) -> tuple[Array, Array]:
        """E, which projects the keys, and F, which projects the values."""
        f = self.e if self.f is None else self.f
        return self.e[...].astype(dtype), f[...].astype(dtype)

    def _attend_to_documents(self, q: Heads, k: Heads, v: Heads, context: Context) -> tuple[Heads, Stats]:
        """The paper's form, in which each query sees the summaries of its whole document."""
        self.config.require_length(k.shape[1], "Linformer's projections")
        rows = self.spec.row_count
        documents = context.document_slots(self.config.max_documents)
        slots = jnp.ones(k.shape[:2], int) if documents.slots is None else documents.slots
        in_document = jax.nn.one_hot(slots - 1, documents.slot_count, dtype=bool).mT[..., None, None]

        def summarise(projection: Array, x: Heads) -> Array:
            return _project(projection[context.positions][:, None], jnp.where(in_document, x[:, None], 0))

        e, f = self._projections(k.dtype)
        summary_k = summarise(e, self.rotate(k, context.positions))
        summary_v = summarise(f, v)
        row_numbers = jnp.broadcast_to(jnp.arange(summary_k.shape[1]) % rows, summary_k.shape[:2])
        part = Part((slots - 1) * rows, slots * rows, reach=rows, memory=Memory(summary_k, summary_v, row_numbers))
        out, stats = self.attend(q, k, v, _Summaries(part), context)
        return out * documents.validity[..., None].astype(out.dtype), stats

    def _chunk_summaries(self, k: Heads, v: Heads, context: Context) -> Part:
        """The part through which each query sees the summaries of its document's finished chunks."""
        batch, length, _, _ = k.shape
        chunk = self.spec.chunk
        rows = self.spec.row_count
        positions = jnp.broadcast_to(context.positions, (batch, length))
        finished_in_row = jnp.cumsum(positions % chunk == chunk - 1, axis=1)
        finished_in_document = (positions + 1) // chunk

        # A row has room for length / chunk chunks. Those that it lacks end at its last token, and no query sees them.
        chunk_numbers = jnp.tile(jnp.arange(max(length // chunk, 1)) + 1, (batch, 1))
        last_tokens = jnp.minimum(search_rows(finished_in_row, chunk_numbers), length - 1)
        last_positions = jnp.take_along_axis(positions, last_tokens, axis=1)
        summary_k, summary_v = self._summarise(k, v, last_tokens, last_positions)
        memory = Memory(summary_k, summary_v, jnp.repeat(last_tokens, rows, axis=1))
        return Part((finished_in_row - finished_in_document) * rows, finished_in_row * rows, memory=memory)

    def _cached_chunk_summaries(self, k: Heads, v: Heads, context: Context) -> Part:
        """`_chunk_summaries` for the next tokens in generation.

        It stores a summary of every chunk that the new tokens could finish. If they leave one unfinished, no query sees
        its summary, and a later call stores it again.
        """
        cache = context.cache
        stored: _SummaryCache = cache.extra
        batch, count, _, _ = k.shape
        chunk = self.spec.chunk
        rows = self.spec.row_count
        k = jnp.concatenate([stored.recent_k, k], axis=1)
        v = jnp.concatenate([stored.recent_v, v], axis=1)

        first_position = cache.length - cache.padding  # of the new tokens. It is negative within the padding
        chunk_numbers = jnp.maximum(first_position, 0) // chunk + jnp.arange(math.ceil(count / chunk))
        last_positions = (chunk_numbers + 1) * chunk - 1
        last_tokens = chunk + jnp.minimum(last_positions - first_position, count - 1)
        new_k, new_v = self._summarise(k, v, last_tokens, last_positions)

        new_rows = (chunk_numbers[..., None] * rows + jnp.arange(rows)).reshape(batch, -1)
        summary_k = stored.summary_k.at[jnp.arange(batch)[:, None], new_rows].set(new_k, mode="drop")
        summary_v = stored.summary_v.at[jnp.arange(batch)[:, None], new_rows].set(new_v, mode="drop")
        cache.extra = _SummaryCache(k[:, count:], v[:, count:], summary_k, summary_v)

        summary_positions = cache.padding + (jnp.arange(summary_k.shape[1]) // rows + 1) * chunk - 1
        finished = (context.positions + 1) // chunk
        return Part(0, finished * rows, memory=Memory(summary_k, summary_v, summary_positions))

    def _summarise(
        self, k: Heads, v: Heads, last_tokens: Int[Array, "batch chunks"], last_positions: Int[Array, "batch chunks"]
    ) -> tuple[Heads, Heads]:
        """The summaries of the chunks that end at those indices. RoPE puts each at its last token's position."""
        sequences = jnp.arange(len(k))[:, None, None]
        tokens = jnp.maximum(last_tokens[..., None] + jnp.arange(1 - self.spec.chunk, 1), 0)
        e, f = self._projections(k.dtype)
        summary_k = _project(e[None, None], k[sequences, tokens])
        summary_v = _project(f[None, None], v[sequences, tokens])
        return self.rotate(summary_k, jnp.repeat(last_positions, self.spec.row_count, axis=1)), summary_v


@dataclasses.dataclass(frozen=True)
class _Summaries:
    """The pattern of a Linformer layer: the summaries, and in the causal form a window too."""

    part: Part
    window: Window | None = None

    def parts(self, queries: Queries) -> Sequence[Part]:
        window_parts = self.window.parts(queries) if self.window else ()
        return [*window_parts, self.part]


def _project(
    projection: Float[Array, "#batch #pieces length #heads rows"], x: Float[Array, "batch pieces length heads dim"]
) -> Float[Array, "batch pieces*rows heads dim"]:
    """Projects each piece, which is a chunk or a document, along its length."""
    batch, _, _, heads, dim = x.shape
    return jnp.einsum("bpthr,bpthd->bprhd", projection, x).reshape(batch, -1, heads, dim)
