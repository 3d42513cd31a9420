"""One attention layer's KV cache: of every token, as a ring buffer, or in host memory.

Sequences are padded on the left, so that all of them write to the same row. A cache is mutated as it is traced, so
under `jit` it must be passed in and returned.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention import arguments
from attnlab.attention.backends import BackendName
from attnlab.attention.cache import reading
from attnlab.attention.cache.buffer import KVBuffer
from attnlab.attention.cache.reading import KVView
from attnlab.attention.documents import Queries
from attnlab.attention.inputs import AttentionInputs, assemble, spans_of
from attnlab.attention.learned_sinks import with_sink
from attnlab.attention.padding import zero_padding
from attnlab.attention.parts import Part
from attnlab.attention.patterns import Full, Pattern
from attnlab.attention.stats import Stats
from attnlab.checking import conform
from attnlab.errors import InputError
from attnlab.kernels import softmax
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import static

CacheKind = Literal["plain", "fp8", "host", "host-fp8"]

HOST_BLOCK = 4096  # how many rows of a host cache are on the device at a time


class CacheSpec(NamedTuple):
    """What a cache is made for.

    Attributes:
        padding: the number of padding tokens before each sequence.
        capacity: the most tokens that it will take, padding included.
        kind: where it is kept, and whether it is quantised.
    """

    padding: Int[Array, "batch 1"]
    capacity: int
    kind: CacheKind = "plain"

    @property
    def batch_size(self) -> int:
        return len(self.padding)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class LayerCache:
    """A cache that keeps every token's key and value on the device.

    Attributes:
        rows: the keys and values.
        padding, capacity: as in `CacheSpec`.
        length: how many tokens it has taken in, padding included.
        extra: any pytree that the layer keeps beside its keys and values.
        calls: how often `attend` has been called in this pass through the model.
    """

    rows: KVBuffer
    padding: Int[Array, "batch 1"]
    length: Int[Array, ""]
    capacity: int = static()
    extra: Any = None
    calls: int = static(default=0)

    def attend(
        self,
        q: Float[Array, "batch queries heads dim"],
        k: Float[Array, "batch new kv_heads dim"],
        v: Float[Array, "batch new kv_heads value_dim"],
        pattern: Pattern,
        backend: BackendName,
        **options: Any,
    ) -> tuple[Array, Stats]:
        """Takes in the new keys and values, and attends to all that it has. The queries are the last positions.

        The options are those of `attnlab.attend`, apart from `mask` and those that place the queries.
        """
        if options.pop("mask", None) is not None:
            raise InputError(
                "A mask cannot cover the keys that a cache holds. Hide keys by the pattern or a score_mod."
            )
        new = self._as_rows(k, v)
        first_new = self.length
        self.length = first_new + k.shape[1]
        self.calls += 1

        batch, count, _, _ = q.shape
        queries = Queries(
            position=jnp.broadcast_to(self.length - count + jnp.arange(count), (batch, count)),
            document_start=jnp.broadcast_to(self.padding, (batch, count)),
            document_end=jnp.broadcast_to(self.length, (batch, count)),
        )
        # The keys come from the cache, so the inputs hold only placeholders, which give the shapes.
        blank_k, blank_v = (jnp.zeros((batch, 1, *x.shape[2:]), q.dtype) for x in (k, v))
        arguments.check_tensors(q, blank_k, blank_v)
        inputs = assemble(q, blank_k, blank_v, pattern, queries, self.capacity, first_new, **options)
        arguments.check_value_widths(inputs.parts, v)

        # A cache may be read in several pieces, so the sink joins once, after them all.
        over_keys = dataclasses.replace(inputs, standard_mask=None, sink_logits=None)
        result = with_sink(self._write_and_attend(over_keys, new, first_new, backend), inputs.sink_logits)
        # Traced code cannot raise, so a cache that has overflowed gives NaN.
        return jnp.where(self.length <= self.capacity, result.out, jnp.nan), Stats.of(result, inputs)

    def append(
        self, k: Float[Array, "batch new kv_heads dim"], v: Float[Array, "batch new kv_heads value_dim"]
    ) -> None:
        """Takes in keys and values without attending to them."""
        new = self._as_rows(k, v)
        first_new = self.length
        self.length = first_new + k.shape[1]
        self._write(new, first_new)

    def _as_rows(self, k: Array, v: Array) -> KVBuffer:
        """The next tokens' keys and values, in the form in which they are stored."""
        for name, given, stored in (("keys", k, self.rows.k), ("values", v, self.rows.v)):
            _, kv_heads, _, width = stored.shape
            if given.shape[2:] != (kv_heads, width):
                raise InputError(
                    f"This cache holds {name} with {kv_heads} heads of width {width}, and was given {given.shape}. In "
                    "the layer's init_state, pass their shapes to new_cache(spec, like, pattern, values_like)."
                )
        is_real = self.length + jnp.arange(k.shape[1]) >= self.padding
        return KVBuffer.of(zero_padding(k, is_real), zero_padding(v, is_real), fp8=self.rows.is_fp8)

    def _write(self, new: KVBuffer, first_new: Int[Array, ""]) -> None:
        """Stores the tokens from the index `first_new` on. `length` already counts them."""
        if new.size:
            self.rows = self.rows.put(new, first_new)

    def _write_and_attend(
        self, inputs: AttentionInputs, new: KVBuffer, first_new: Int[Array, ""], backend: BackendName
    ) -> Result:
        self._write(new, first_new)
        return reading.attend(inputs, [self._view(inputs, part) for part in inputs.parts], backend)

    def _view(self, inputs: AttentionInputs, part: Part) -> KVView:
        """All the rows, or only those that the part can see if there is one query and they are few."""
        if part.memory:
            return KVView.of_memory(part)
        most_keys = min(part.reach or self.capacity, math.ceil(self.capacity / part.step))
        if inputs.q.shape[1] > 1 or 2 * most_keys > self.capacity:
            return KVView(part, self.rows, jnp.arange(self.rows.size)[None])
        position = inputs.queries.position
        first_row, _ = part.rows(position)
        indices = (first_row + jnp.arange(most_keys)) * part.step + position % part.step
        return KVView(part, self.rows.take(indices), indices)


class RingSizes(NamedTuple):
    """How many of the latest tokens, and how many of the first, a ring cache keeps."""

    window: int
    sinks: int

    @classmethod
    def for_parts(cls, parts: Sequence[Part]) -> "RingSizes | None":
        """The smallest ring that serves these parts, by their promises. None if some part may see any token."""
        window = 1
        sinks = 0
        for part in parts:
            if part.memory is not None:
                continue
            if part.step > 1 or part.top_k is not None:  # Folding and ties need the keys to lie at their own indices.
                return None
            if part.within is not None:
                before, _ = part.within
                window = max(window, before + 1)
            elif part.opening and part.reach is not None:
                sinks = max(sinks, part.reach)
            else:
                return None
        return cls(window, sinks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class RingCache(LayerCache):
    """A cache that keeps a window of the latest tokens, with token i in row i % size, and each sequence's sinks."""

    sinks: KVBuffer | None = None

    def _write(self, new: KVBuffer, first_new: Int[Array, ""]) -> None:
        if new.size:
            self._write_window(new, first_new, in_order=False)
            self._write_sinks(new, first_new)

    def _write_and_attend(
        self, inputs: AttentionInputs, new: KVBuffer, first_new: Int[Array, ""], backend: BackendName
    ) -> Result:
        sink_count = 0 if self.sinks is None else self.sinks.size
        needed = RingSizes.for_parts(inputs.parts)
        if needed is None or needed.window > self.rows.size or needed.sinks > sink_count:
            raise InputError(
                f"This cache keeps the last {self.rows.size} and the first {sink_count} tokens, and the pattern may "
                "see others. Make the cache for the pattern that attends to it, or for no pattern."
            )
        if inputs.q.shape[1] > new.size + 1:
            raise InputError("A ring cache has dropped keys that queries before the new tokens would see.")
        window, window_indices = self._write_window(new, first_new, in_order=inputs.q.shape[1] > 1)
        self._write_sinks(new, first_new)

        def view(part: Part) -> KVView:
            if part.memory:
                return KVView.of_memory(part)
            if part.within is not None:
                return KVView(part, window, window_indices)
            assert self.sinks is not None
            return KVView(part, self.sinks, self.padding + jnp.arange(sink_count))

        return reading.attend(inputs, [view(part) for part in inputs.parts], backend)

    def _write_window(
        self, new: KVBuffer, first_new: Int[Array, ""], in_order: bool
    ) -> tuple[KVBuffer, Int[Array, "1 rows"]]:
        """Writes the new tokens. Returns every token that their queries may see, and those tokens' indices.

        With `in_order` the tokens are returned in their order, as the kernels for many queries need them.
        """
        size = self.rows.size
        last = self.length - 1
        token_in_row = last - (last - jnp.arange(size)[None]) % size
        if new.size == 1 and not in_order:
            self.rows = self.rows.put(new, first_new % size)
            return self.rows, token_in_row
        # Later tokens overwrite keys that earlier queries still need, so the queries get a copy with old and new.
        oldest = first_new - size
        indices = oldest + jnp.arange(size + new.size)[None]
        old_and_new = self.rows.take(indices[:, :size] % size).followed_by(new)
        self.rows = old_and_new.take(token_in_row - oldest)
        return old_and_new, indices

    def _write_sinks(self, new: KVBuffer, first_new: Int[Array, ""]) -> None:
        """Copies the new tokens that are sinks. A sink that is yet to come gets a wrong token, which no query sees."""
        if self.sinks is None or not new.size:
            return
        indices = self.padding + jnp.arange(self.sinks.size)
        is_new = (indices >= first_new)[:, None, :, None]
        candidates = new.take(jnp.maximum(indices - first_new, 0))
        self.sinks = jax.tree.map(lambda candidate, old: jnp.where(is_new, candidate, old), candidates, self.sinks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class HostCache(LayerCache):
    """A cache that keeps every token in host memory. Its blocks go to the device in turn, and the results merge."""

    block: int = static(default=HOST_BLOCK)

    def _write(self, new: KVBuffer, first_new: Int[Array, ""]) -> None:
        if new.size:
            super()._write(jax.device_put(new, jax.memory.Space.Host), first_new)

    def _write_and_attend(
        self, inputs: AttentionInputs, new: KVBuffer, first_new: Int[Array, ""], backend: BackendName
    ) -> Result:
        if inputs.top_k is not None or any(self.block % part.step or part.memory for part in inputs.parts):
            raise InputError("A host cache is read a block at a time, which this pattern does not allow.")
        self._write(new, first_new)

        def add_block(index: Int[Array, ""], so_far: Result) -> Result:
            rows = jax.device_put(self.rows.slice(index * self.block, self.block), jax.memory.Space.Device)
            indices = index * self.block + jnp.arange(self.block)[None]
            result = reading.attend(inputs, [KVView(part, rows, indices) for part in inputs.parts], backend)
            return softmax.merge([so_far, result])

        out_shape = (*inputs.q.shape[:-1], inputs.v.shape[-1])
        empty = softmax.nothing_seen(out_shape, split=not inputs.scoring.is_plain)
        first_block = self.padding.min() // self.block
        end_block = (self.length + self.block - 1) // self.block
        result = lax.fori_loop(first_block, end_block, add_block, empty)
        return result._replace(out=result.out.astype(inputs.q.dtype))


def new_cache(
    spec: CacheSpec,
    like: Float[Array, "batch 1 kv_heads dim"],
    pattern: Pattern | None,
    values_like: Float[Array, "batch 1 kv_heads value_dim"] | None = None,
) -> LayerCache:
    """An empty cache. It is a ring if the pattern's parts promise to see only a window and sinks.

    Args:
        like: an array with the shape and the type of one token's keys.
        pattern: the pattern that will attend to the cache. With None, any pattern may.
        values_like: the same as `like` for the values, if they have another width than the keys.
    """
    conform(spec.kind, CacheKind, "cache")
    row = KVBuffer.of(like, like if values_like is None else values_like, fp8="fp8" in spec.kind)
    state: dict[str, Any] = {"padding": spec.padding, "length": jnp.int32(0), "capacity": spec.capacity}
    parts = _abstract_parts(Full() if pattern is None else pattern, spec)

    ring = RingSizes.for_parts(parts)
    if ring is not None and ring.window + ring.sinks < spec.capacity:
        return RingCache(row.blank(ring.window), sinks=row.blank(ring.sinks) if ring.sinks else None, **state)
    if "host" not in spec.kind:
        return LayerCache(row.blank(spec.capacity), **state)
    step = math.lcm(*(part.step for part in parts))  # Folding needs every block to begin at a multiple of each step.
    block = math.ceil(min(HOST_BLOCK, spec.capacity) / step) * step
    rows = row.blank(math.ceil(spec.capacity / block) * block)
    return HostCache(jax.device_put(rows, jax.memory.Space.Host), block=block, **state)


def _abstract_parts(pattern: Pattern, spec: CacheSpec) -> list[Part]:
    """The pattern's parts for one query, with shapes in place of arrays. Their steps and promises are real."""

    def parts_for(position: Int[Array, "batch 1"]) -> list[Part]:
        spans = spans_of(pattern, Queries(position, position, position), spec.capacity)
        return [dataclasses.replace(part, top_k=spans.top_k) for part in spans.parts]

    return jax.eval_shape(parts_for, spec.padding)
