"""Softmax attention as a token mixer."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention import selection
from attnlab.attention.cache.layers import CacheSpec, LayerCache, new_cache
from attnlab.attention.inputs import check_pattern_while_tracing, prepare
from attnlab.attention.patterns import Causal, Full, Pattern
from attnlab.attention.running import run_attention
from attnlab.attention.stats import Stats
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import linear
from attnlab.models.mixers.base import Aux, Mixer
from attnlab.models.positions.base import PositionEncoding, build_encoding

_SET_BY_THE_MODEL = {"segment_ids", "query_segment_ids", "query_offset", "backend"}


class Attention(Mixer):
    """Multi-head attention: four projections around `attend`. To make a new kind, subclass it and override `mix`."""

    cacheable = True  # one call of `attend` is the only place where tokens interact. A subclass must say so again

    def __init__(self, config: Model, pattern: Pattern | None = None, *, rngs: nnx.Rngs) -> None:
        config = config.with_dtype()
        self.config = config
        self.pattern = pattern or (Full() if config.shape == "encoder" else Causal())
        check_pattern_while_tracing(self.pattern, 1, config.max_length, config.max_length, 0)
        self.query = linear(config, "query", config.width, config.heads * config.head_width, rngs)
        self.key = linear(config, "key", config.width, config.key_heads * config.head_width, rngs)
        self.value = linear(config, "value", config.width, config.key_heads * config.head_width, rngs)
        self.output = linear(config, "output", config.heads * config.head_width, config.width, rngs)
        if config.encodings[0].acts_in_attention():
            self.position_encoding = build_encoding(config.layer(0), rngs)
        else:
            self.position_encoding = PositionEncoding(config, rngs=rngs)

    def __call__(
        self, x: Float[Array, "batch queries width"], context: Context
    ) -> tuple[Float[Array, "batch queries width"], Stats | Aux | None]:
        batch, length, _ = x.shape
        k, v = self._keys_and_values(x if context.source is None else context.source)
        q = self.query(x).reshape(batch, length, self.config.heads, -1)
        out, aux = self.mix(q, k, v, dataclasses.replace(context, input=x))
        return self.output(out.reshape(batch, length, -1)), aux

    def mix(
        self,
        q: Float[Array, "batch queries heads dim"],
        k: Float[Array, "batch keys kv_heads dim"],
        v: Float[Array, "batch keys kv_heads dim"],
        context: Context,
    ) -> tuple[Float[Array, "batch queries heads dim"], Stats | Aux | None]:
        """Everything between the projections. `context.input` is the layer's input, from which a gate can be made."""
        q = self.rotate(q, context.query_positions)
        k = self.rotate(k, context.positions)
        return self.attend(q, k, v, self.pattern, context)

    def rotate(self, x: Float[Array, "batch length heads dim"], positions: Int[Array, "#batch length"]) -> Array:
        """Applies RoPE, or whatever else this layer's position encoding does to queries and keys."""
        return self.position_encoding.rotate(x, positions)

    def attend(
        self, q: Array, k: Array, v: Array, pattern: Pattern, context: Context, **options: Any
    ) -> tuple[Array, Stats]:
        """`attnlab.attend` with the model's backend, the context's documents and the position encoding's options.

        To score sinks at their distance within the cache, it turns `q` back with `self.rotate`. If `q` and `k` were
        rotated by another function, pass that as `rotate`, and if they were not rotated, pass `rotate=None`.
        """
        if taken := sorted(options.keys() & _SET_BY_THE_MODEL):
            raise InputError(f"Attention.attend takes {taken[0]} from the context or the model, and not as an option.")
        options = self._with_position_options(options, dataclasses.replace(context, heads=q.shape[2]))
        if not q.dtype == k.dtype == v.dtype:  # a subclass's own float32 weights widen whatever they touch
            q, k, v = (x.astype(self.config.dtype) for x in (q, k, v))

        requested = self.config.backend
        if requested == "cudnn" and (context.cache is not None or context.probe is not None):
            requested = "auto"  # cuDNN reads no cache, and a probe needs each query's statistics
        if context.cache is not None:
            return context.cache.attend(q, k, v, pattern, requested, **options)

        options |= {"segment_ids": context.segment_ids, "query_segment_ids": context.query_segment_ids}
        inputs = prepare(q, k, v, pattern, **options)
        # A subclass may compute with its statistics, so it gets cuDNN's estimate only if cuDNN is asked for by name.
        head_means_suffice = requested == "cudnn" or not (context.per_query_entropy or self._is_subclassed)
        backend = selection.choose(requested, inputs, exact_entropy=not head_means_suffice)
        out, stats = run_attention(inputs, backend, True)
        observed = None if context.probe is None else context.probe(inputs, stats)
        return out, stats._replace(observed=observed, backend=backend)

    def init_state(self, spec: CacheSpec) -> LayerCache:
        """An empty KV cache. A subclass may attend with any pattern, so its cache keeps every token."""
        return new_cache(spec, self.blank_keys(spec, 1), None if self._is_subclassed else self.pattern)

    def init_cross_state(self, source: Float[Array, "batch keys width"], spec: CacheSpec) -> LayerCache:
        """The KV cache of cross-attention, which projects its source once."""
        cache = self.init_state(spec)
        cache.append(*self._keys_and_values(source))
        return cache

    def extend(
        self, x: Float[Array, "batch new width"], context: Context, state: LayerCache
    ) -> tuple[Float[Array, "batch new width"], LayerCache]:
        cache = dataclasses.replace(state)  # `attend` writes to this copy
        y, _ = self(x, dataclasses.replace(context, cache=cache))
        if cache.calls != 1:
            raise InputError(
                f"{type(self).__name__} sets cacheable = True, so it must call self.attend once, "
                f"and it does so {cache.calls} times."
            )
        return y, dataclasses.replace(cache, calls=0)

    def blank_keys(self, spec: CacheSpec, count: int) -> Float[Array, "batch count kv_heads dim"]:
        shape = (spec.batch_size, count, self.config.key_heads, self.config.head_width)
        return jnp.zeros(shape, self.config.dtype)

    @property
    def _is_subclassed(self) -> bool:
        return type(self) is not Attention

    def _keys_and_values(self, source: Float[Array, "batch keys width"]) -> tuple[Array, Array]:
        batch, length, _ = source.shape
        shape = (batch, length, self.config.key_heads, self.config.head_width)
        return self.key(source).reshape(shape), self.value(source).reshape(shape)

    def _with_position_options(self, own: dict[str, Any], context: Context) -> dict[str, Any]:
        """The layer's own options, joined with those of its position encoding, whose `score_mod` is applied last."""
        added = dict(self.position_encoding.attend_options(context.input, context))  # type: ignore[arg-type]
        own = {name: value for name, value in own.items() if value is not None or name not in added}
        if "score_mod" in own and "score_mod" in added:
            first = own.pop("score_mod")
            second = added["score_mod"]
            added["score_mod"] = lambda score, *indices: second(first(score, *indices), *indices)
        if clashing := sorted(added.keys() & (own.keys() | _SET_BY_THE_MODEL)):
            raise InputError(
                f"{type(self.position_encoding).__name__} gives attend the option {clashing[0]}, "
                f"which {type(self).__name__} gives too. Only score_mod can come from both."
            )
        sink_positions = "text" if self.config.sink_positions == "text" else "cache"
        return {"sink_positions": sink_positions, "rotate": self.rotate} | added | own
