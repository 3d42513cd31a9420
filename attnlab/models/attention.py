"""The attention layer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention import selection
from attnlab.attention.attend import Stats, run_attention
from attnlab.attention.cache.layers import CacheSpec, LayerCache, new_cache
from attnlab.attention.inputs import check_pattern_while_tracing, prepare
from attnlab.attention.patterns import Causal, Full, Pattern
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import linear
from attnlab.models.positions import Alibi, AlibiScores, Rope


class Attention(nnx.Module):
    """Projections round `attend`. To make a new kind, subclass it and override `mix`."""

    cacheable = True  # tokens meet only in one call of `attend`. A subclass must say so again

    def __init__(self, config: Model, pattern: Pattern | None = None, *, rngs: nnx.Rngs) -> None:
        self.config = config = config.with_dtype()
        self.pattern = pattern or (Full() if config.shape == "encoder" else Causal())
        check_pattern_while_tracing(self.pattern, 1, config.max_length, config.max_length, 0)
        self.query = linear(config, "query", config.width, config.heads * config.head_width, rngs)
        self.key = linear(config, "key", config.width, config.key_heads * config.head_width, rngs)
        self.value = linear(config, "value", config.width, config.key_heads * config.head_width, rngs)
        self.output = linear(config, "output", config.heads * config.head_width, config.width, rngs)

    def __call__(self, x: Float[Array, "batch queries width"], context: Context) -> tuple[Array, Stats]:
        k, v = self._keys_and_values(x if context.source is None else context.source)
        out, stats = self.mix(self.query(x).reshape(*x.shape[:2], self.config.heads, -1), k, v, context)
        return self.output(out.reshape(*x.shape[:2], -1)), stats

    def mix(
        self,
        q: Float[Array, "batch queries heads dim"],
        k: Float[Array, "batch keys kv_heads dim"],
        v: Float[Array, "batch keys kv_heads dim"],
        context: Context,
    ) -> tuple[Float[Array, "batch queries heads dim"], Stats]:
        q, k = self.rotate(q, context.query_positions), self.rotate(k, context.positions)
        return self.attend(q, k, v, self.pattern, context)

    def rotate(self, x: Float[Array, "batch length heads dim"], positions: Int[Array, "#batch length"]) -> Array:
        """RoPE, if this layer has it."""
        return self.config.positions.rotate(x, positions) if isinstance(self.config.positions, Rope) else x

    def attend(
        self, q: Array, k: Array, v: Array, pattern: Pattern, context: Context, **options: Any
    ) -> tuple[Array, Stats]:
        """`attnlab.attend` on the model's backend, with the context's documents, and ALiBi if this layer has it.

        To score sinks at their distance within the cache, it turns `q` back by `self.rotate`. If `q` and `k` were
        rotated by another function or by none, pass that as `rotate`.
        """
        if taken := sorted(options.keys() & {"segment_ids", "query_segment_ids", "query_offset", "backend"}):
            raise InputError(f"Attention.attend takes {taken[0]} from the context or the model, and not as an option.")
        options.setdefault("sink_positions", "text" if self.config.sink_positions == "text" else "cache")
        options.setdefault("rotate", self.rotate)
        if not q.dtype == k.dtype == v.dtype:  # a subclass's own float32 weights widen whatever they touch
            q, k, v = (x.astype(self.config.dtype) for x in (q, k, v))
        if isinstance(self.config.positions, Alibi):
            alibi, own = AlibiScores(q.shape[2]), options.get("score_mod")
            options["score_mod"] = alibi if own is None else lambda s, *where: alibi(own(s, *where), *where)
        requested = self.config.backend
        if requested == "cudnn" and (context.cache is not None or context.probe is not None):
            requested = "auto"  # cuDNN reads no cache, and a probe needs each query's statistics
        if context.cache is not None:
            return context.cache.attend(q, k, v, pattern, requested, **options)
        options |= {"segment_ids": context.segment_ids, "query_segment_ids": context.query_segment_ids}
        call = prepare(q, k, v, pattern, **options)
        # A subclass may compute with its statistics, so it gets cuDNN's estimate only if cuDNN is asked for by name.
        means_suffice = requested == "cudnn" or (not context.per_query_entropy and type(self) is Attention)
        backend = selection.choose(requested, call, exact_entropy=not means_suffice)
        out, stats = run_attention(call, backend, True)
        return out, stats._replace(observed=context.probe and context.probe(call, stats), backend=backend)

    def new_cache(self, room: CacheSpec) -> LayerCache:
        """A subclass may attend with another pattern than its own, so it keeps every token."""
        return new_cache(room, self.blank_keys(room, 1), self.pattern if type(self) is Attention else None)

    def cache_of(self, source: Float[Array, "batch keys width"], room: CacheSpec) -> LayerCache:
        """For cross-attention, which projects its source once."""
        cache = self.new_cache(room)
        cache.append(*self._keys_and_values(source))
        return cache

    def blank_keys(self, room: CacheSpec, count: int) -> Float[Array, "batch count kv_heads dim"]:
        return jnp.zeros((len(room.padding), count, self.config.key_heads, self.config.head_width), self.config.dtype)

    def _keys_and_values(self, source: Float[Array, "batch keys width"]) -> tuple[Array, Array]:
        shape = *source.shape[:2], self.config.key_heads, self.config.head_width
        return self.key(source).reshape(shape), self.value(source).reshape(shape)
