"""Linformer: keys and values projected along the sequence, by learned E and F."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention.attend import Stats
from attnlab.attention.cache.layers import CacheSpec, LayerCache, new_cache
from attnlab.attention.documents import Queries, search_rows
from attnlab.attention.parts import Memory, Part
from attnlab.attention.patterns import Window
from attnlab.models.attention import Attention
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import require_length
from attnlab.models.variants import Linformer


class _Kept(NamedTuple):
    """What the causal form caches beside its window."""

    k: Float[Array, "batch chunk kv_heads dim"]  # the last tokens, before RoPE
    v: Float[Array, "batch chunk kv_heads dim"]
    summary_k: Float[Array, "batch summaries kv_heads dim"]
    summary_v: Float[Array, "batch summaries kv_heads dim"]


class LinformerAttention(Attention):
    cacheable = True

    def __init__(self, config: Model, spec: Linformer, *, rngs: nnx.Rngs, earlier: Sequence[nnx.Module] = ()) -> None:
        super().__init__(config, rngs=rngs)
        self.spec = spec
        twins = [layer for layer in earlier if isinstance(layer, LinformerAttention) and layer.spec == spec]
        self.e: nnx.Param = twins[0].e if twins and spec.sharing == "layerwise" else self._projection(rngs)
        self.f = self._projection(rngs) if spec.sharing in ("none", "headwise") else None

    def _projection(self, rngs: nnx.Rngs) -> nnx.Param:
        """[length, kv_heads or 1, rows]. It starts near the mean of each row's own stretch of tokens."""
        length, rows = self.spec.chunk if self.spec.causal else self.config.max_length, self.spec.row_count
        pooling = jax.nn.one_hot(jnp.arange(length) * rows // length, rows)[:, None] * min(rows / length, 1)
        shape = (length, self.config.key_heads if self.spec.sharing == "none" else 1, rows)
        return nnx.Param(pooling + 0.1 / length**0.5 * jax.random.normal(rngs.params(), shape))

    def mix(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Stats]:
        e, f = (weights[...].astype(k.dtype) for weights in (self.e, self.e if self.f is None else self.f))
        q = self.rotate(q, context.query_positions)
        return (self._mix_chunks if self.spec.causal else self._mix_documents)(q, k, v, e, f, context)

    def _mix_documents(self, q: Array, k: Array, v: Array, e: Array, f: Array, context: Context) -> tuple[Array, Stats]:
        require_length(self.config, k.shape[1], "Linformer's projections")
        slots, count, validity = context.document_slots(self.config.max_documents)
        slots = jnp.ones(k.shape[:2], int) if slots is None else slots
        member = jax.nn.one_hot(slots - 1, count, dtype=bool).mT[..., None, None]
        keys, values = (
            _project(weights[context.positions][:, None], jnp.where(member, x[:, None], 0))
            for weights, x in ((e, self.rotate(k, context.positions)), (f, v))
        )
        memory = Memory(keys, values, jnp.broadcast_to(jnp.arange(keys.shape[1]) % self.spec.row_count, keys.shape[:2]))
        part = Part(
            (slots - 1) * self.spec.row_count, slots * self.spec.row_count, reach=self.spec.row_count, memory=memory
        )
        out, stats = self.attend(q, k, v, _Summaries(part), context)
        return out * validity[..., None].astype(out.dtype), stats

    def _mix_chunks(self, q: Array, k: Array, v: Array, e: Array, f: Array, context: Context) -> tuple[Array, Stats]:
        part = (self._summaries if context.cache is None else self._cached_summaries)(k, v, e, f, context)
        return self.attend(q, self.rotate(k, context.positions), v, _Summaries(part, Window(self.spec.window)), context)

    def _summaries(self, k: Array, v: Array, e: Array, f: Array, context: Context) -> Part:
        (batch, length), chunk, rows = k.shape[:2], self.spec.chunk, self.spec.row_count
        positions = jnp.broadcast_to(context.positions, (batch, length))
        finished = jnp.cumsum(positions % chunk == chunk - 1, axis=1)  # chunks so far in the row
        # Each chunk's last token. Slots that no chunk fills point at the row's end, and no query sees them.
        wanted = jnp.tile(jnp.arange(max(length // chunk, 1)) + 1, (batch, 1))
        last = jnp.minimum(search_rows(finished, wanted), length - 1)
        keys, values = self._summarise(k, v, e, f, last, jnp.take_along_axis(positions, last, axis=1))
        memory = Memory(keys, values, jnp.repeat(last, rows, axis=1))
        return Part((finished - (positions + 1) // chunk) * rows, finished * rows, memory=memory)

    def _cached_summaries(self, k: Array, v: Array, e: Array, f: Array, context: Context) -> Part:
        """Writes every chunk that the new tokens could finish. One that they do not is unseen, and written again."""
        cache, chunk, rows, count = context.cache, self.spec.chunk, self.spec.row_count, k.shape[1]
        kept, first = cache.extra, cache.length - cache.padding  # the first new token's position, or less in padding
        k, v = (jnp.concatenate(pair, axis=1) for pair in ((kept.k, k), (kept.v, v)))
        chunks = jnp.maximum(first, 0) // chunk + jnp.arange(-(-count // chunk))
        ends = (chunks + 1) * chunk - 1
        new = self._summarise(k, v, e, f, jnp.minimum(ends - first, count - 1) + chunk, ends)
        slots = jnp.arange(len(k))[:, None], (chunks[..., None] * rows + jnp.arange(rows)).reshape(len(k), -1)
        keys, values = (old.at[slots].set(each, mode="drop") for old, each in zip(kept[2:], new, strict=True))
        cache.extra = _Kept(k[:, count:], v[:, count:], keys, values)
        places = cache.padding + (jnp.arange(keys.shape[1]) // rows + 1) * chunk - 1
        return Part(0, (context.positions + 1) // chunk * rows, memory=Memory(keys, values, places))

    def _summarise(
        self, k: Array, v: Array, e: Array, f: Array, last: Int[Array, "batch chunks"], positions: Array
    ) -> tuple[Array, Array]:
        """Of the chunks that end at the indices `last`, which have those positions."""
        members = (
            jnp.arange(len(k))[:, None, None],
            jnp.maximum(last[..., None] + jnp.arange(1 - self.spec.chunk, 1), 0),
        )
        keys, values = (_project(weights[None, None], x[members]) for weights, x in ((e, k), (f, v)))
        return self.rotate(keys, jnp.repeat(positions, self.spec.row_count, axis=1)), values

    def new_cache(self, room: CacheSpec) -> LayerCache:
        """It is small, and stays on the device."""
        on_device = room._replace(kind="fp8" if "fp8" in room.kind else "plain")
        cache = new_cache(on_device, self.blank_keys(room, 1), Window(self.spec.window))
        counts = self.spec.chunk, max(room.capacity // self.spec.chunk, 1) * self.spec.row_count
        cache.extra = _Kept(*(self.blank_keys(room, count) for count in counts for _ in "kv"))
        return cache


@dataclasses.dataclass(frozen=True)
class _Summaries:
    part: Part
    window: Window | None = None

    def parts(self, queries: Queries) -> Sequence[Part]:
        return [*(self.window.parts(queries) if self.window else ()), self.part]


def _project(
    weights: Float[Array, "#batch #pieces length #heads rows"], x: Float[Array, "batch pieces length heads dim"]
) -> Float[Array, "batch pieces*rows heads dim"]:
    return jnp.einsum("bpthr,bpthd->bprhd", weights, x).reshape(len(x), -1, *x.shape[3:])
