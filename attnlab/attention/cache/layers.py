"""One attention layer's cache: whole, as a ring, or in host memory.

Sequences are padded on the left, so that all write to the same row. A cache changes itself as it is traced; under
`jit`, pass it in and return it.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.arguments import check_tensors
from attnlab.attention.attend import Stats
from attnlab.attention.backends import BackendName
from attnlab.attention.cache import reading
from attnlab.attention.cache.reading import KVView
from attnlab.attention.cache.rows import KVBuffer
from attnlab.attention.documents import Queries
from attnlab.attention.inputs import AttentionInputs, assemble
from attnlab.attention.padding import zero_padding
from attnlab.attention.parts import Part
from attnlab.attention.patterns import Full, Pattern, Window
from attnlab.checking import conform
from attnlab.errors import InputError
from attnlab.kernels import softmax
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import static

CacheKind = Literal["plain", "fp8", "host", "host-fp8"]

HOST_BLOCK = 4096  # the rows that are on the device at a time


class CacheSpec(NamedTuple):
    """What a cache is made for."""

    padding: Int[Array, "batch 1"]  # tokens before each sequence
    capacity: int  # tokens, with the padding
    kind: CacheKind = "plain"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class LayerCache:
    """Keeps every token."""

    rows: KVBuffer
    padding: Int[Array, "batch 1"]
    length: Int[Array, ""]  # tokens so far
    capacity: int = static()
    extra: Any = None  # whatever else the layer keeps
    calls: int = static(default=0)  # of `attend` in this pass through the model

    def attend(
        self,
        q: Float[Array, "batch queries heads dim"],
        k: Float[Array, "batch new kv_heads dim"],
        v: Float[Array, "batch new kv_heads dim"],
        pattern: Pattern,
        backend: BackendName,
        **options: Any,
    ) -> tuple[Array, Stats]:
        """Takes in the new keys and values. The queries are the last positions."""
        first, (batch, count) = self.length, q.shape[:2]
        new = self._as_rows(k, v)
        self.length = first + k.shape[1]
        self.calls += 1
        bounds = self.length - count + jnp.arange(count), self.padding, self.length
        queries = Queries(*(jnp.broadcast_to(each, (batch, count)) for each in bounds))
        nothing = jnp.zeros((batch, 1, *k.shape[2:]), q.dtype)
        check_tensors(q, nothing, nothing)
        call = assemble(q, nothing, nothing, pattern, queries, self.capacity, first, **options)
        out, lse, bits = self._extend(call, new, first, backend)
        # Traced code cannot raise, and a full cache must not pass for a right one.
        return jnp.where(self.length <= self.capacity, out, jnp.nan), Stats.of(bits, lse, call.visible())

    def append(self, k: Float[Array, "batch new kv_heads dim"], v: Float[Array, "batch new kv_heads dim"]) -> None:
        """Takes in keys and values that no query is to attend to yet."""
        self.write(self._as_rows(k, v), self.length)
        self.length += k.shape[1]

    def write(self, new: KVBuffer, first: Int[Array, ""]) -> None:
        self.rows = self.rows.put(new, first)

    def _as_rows(self, k: Array, v: Array) -> KVBuffer:
        """The next tokens' keys and values, as they are stored."""
        is_real = self.length + jnp.arange(k.shape[1]) >= self.padding
        return KVBuffer.of(zero_padding(k, is_real), zero_padding(v, is_real), fp8=self.rows.k_scale is not None)

    def _extend(self, call: AttentionInputs, new: KVBuffer, first: Int[Array, ""], backend: BackendName) -> Result:
        if new.size:
            self.write(new, first)
        return reading.attend(call, [self._stretch(call, part) for part in call.parts], backend)

    def _stretch(self, call: AttentionInputs, part: Part) -> KVView:
        if part.memory:
            return KVView.of_memory(part)
        most = min(part.reach or self.capacity, math.ceil(self.capacity / part.step))
        if call.q.shape[1] > 1 or 2 * most > self.capacity:
            return KVView(part, self.rows, jnp.arange(self.rows.size)[None])
        position = call.queries.position  # one query sees few of the rows, so fetch only those
        indices = (part.rows(position)[0] + jnp.arange(most)) * part.step + position % part.step
        return KVView(part, self.rows.take(indices), indices)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class RingCache(LayerCache):
    """Keeps a window, with token i in row i % size, and its sinks."""

    sinks: KVBuffer | None = None

    def _extend(self, call: AttentionInputs, new: KVBuffer, first: Int[Array, ""], backend: BackendName) -> Result:
        window, *others = call.parts
        stretches = [KVView(window, *self._turn(new, first, in_order=call.q.shape[1] > 1))]
        for part in others:
            stretches.append(KVView.of_memory(part) if part.memory else KVView(part, *self._fill_sinks(new, first)))
        return reading.attend(call, stretches, backend)

    def _turn(self, new: KVBuffer, first: Int[Array, ""], in_order: bool) -> tuple[KVBuffer, Int[Array, "1 rows"]]:
        """Writes the new rows, and gives all that their queries may see, with their indices."""
        size, last = self.rows.size, self.length - 1
        held = last - (last - jnp.arange(size)[None]) % size
        if new.size == 1 and not in_order:
            self.rows = self.rows.put(new, first % size)
            return self.rows, held
        indices = first + jnp.arange(-size, new.size)[None]  # the new rows would overwrite keys that they need
        rows = jax.tree.map(lambda *x: jnp.concatenate(x, axis=2), self.rows.take(indices[:, :size] % size), new)
        self.rows = rows.take(held - indices[:, :1])
        return rows, indices

    def _fill_sinks(self, new: KVBuffer, first: Int[Array, ""]) -> tuple[KVBuffer, Int[Array, "batch sinks"]]:
        assert self.sinks is not None
        indices = self.padding + jnp.arange(self.sinks.size)
        fresh = (indices >= first)[:, None, :, None]
        sinks = jax.tree.map(lambda *x: jnp.where(fresh, *x), new.take(jnp.maximum(indices - first, 0)), self.sinks)
        self.sinks = sinks
        return sinks, indices


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class HostCache(LayerCache):
    """Keeps every token in host memory. Blocks visit the device in turn, and their results are merged."""

    block: int = static(default=HOST_BLOCK)

    def write(self, new: KVBuffer, first: Int[Array, ""]) -> None:
        super().write(jax.device_put(new, jax.memory.Space.Host), first)

    def _extend(self, call: AttentionInputs, new: KVBuffer, first: Int[Array, ""], backend: BackendName) -> Result:
        if call.top_k is not None or any(self.block % part.step or part.memory for part in call.parts):
            raise InputError("A host cache is read a block at a time, which this pattern does not allow.")
        if new.size:
            self.write(new, first)

        def visit(index: Int[Array, ""], so_far: Result) -> Result:
            rows = jax.device_put(self.rows.slice(index * self.block, self.block), jax.memory.Space.Device)
            indices = index * self.block + jnp.arange(self.block)[None]
            return softmax.merge(
                [so_far, reading.attend(call, [KVView(p, rows, indices) for p in call.parts], backend)]
            )

        nothing = softmax.nothing_seen(call.q.shape, split=not call.scoring.is_plain)
        result = lax.fori_loop(self.padding.min() // self.block, -(-self.length // self.block), visit, nothing)
        return result._replace(out=result.out.astype(call.q.dtype))


def new_cache(room: CacheSpec, like: Float[Array, "batch 1 kv_heads dim"], pattern: Pattern | None) -> LayerCache:
    """For keys and values such as `like`. With no pattern, any may be used on it."""
    conform(room.kind, CacheKind, "cache")
    row, state = KVBuffer.of(like, like, "fp8" in room.kind), (room.padding, jnp.int32(0), room.capacity)
    if type(pattern) is Window and pattern.size + pattern.sinks < room.capacity:  # a subclass may see other keys
        return RingCache(row.blank(pattern.size), *state, sinks=row.blank(pattern.sinks) if pattern.sinks else None)
    if "host" not in room.kind:
        return LayerCache(row.blank(room.capacity), *state)
    step = math.lcm(*(part.step for part in _parts(pattern, room)))
    block = math.ceil(min(HOST_BLOCK, room.capacity) / step) * step
    rows = row.blank(math.ceil(room.capacity / block) * block)
    return HostCache(jax.device_put(rows, jax.memory.Space.Host), *state, block=block)


def _parts(pattern: Pattern | None, room: CacheSpec) -> Sequence[Part]:
    queries = Queries(room.padding, room.padding, room.padding)
    return [part.clipped(queries, room.capacity) for part in (pattern or Full()).parts(queries)]
