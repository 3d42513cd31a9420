"""Attention over stored rows: by the fused kernels for many queries, and in place for one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from attnlab.attention import selection
from attnlab.attention.attend import run_attention
from attnlab.attention.backends import BackendName
from attnlab.attention.cache.rows import KVBuffer
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Memory, Part
from attnlab.kernels import one_query, softmax
from attnlab.kernels.interface import Result


class KVView(NamedTuple):
    """The rows in which a part finds its keys.

    For more than one query the indices must be consecutive, and begin at a multiple of the part's step.
    """

    part: Part
    rows: KVBuffer
    indices: Int[Array, "#batch rows"]  # as the part's span counts

    @classmethod
    def of_memory(cls, part: Part) -> "KVView":
        assert part.memory is not None
        return cls(part, KVBuffer.of(part.memory.k, part.memory.v, fp8=False), jnp.arange(part.memory.k.shape[1])[None])

    @property
    def positions(self) -> Int[Array, "batch rows"]:
        positions = self.part.memory.positions if self.part.memory else self.indices
        return jnp.broadcast_to(positions, (len(self.rows.k), self.rows.size))


def attend(call: AttentionInputs, stretches: Sequence[KVView], backend: BackendName) -> Result:
    """`call` gives the queries and the scoring. Its own keys and parts are not read."""
    if call.q.shape[1] == 1:
        return softmax.merge([_attend_one(call, stretch) for stretch in stretches])
    call = dataclasses.replace(call, parts=tuple(_as_memory(stretch, call) for stretch in stretches))
    out, stats = run_attention(call, selection.choose(backend, call), True)
    return Result(out, stats.exact_lse, stats.entropy)


def _attend_one(call: AttentionInputs, stretch: KVView) -> Result:
    (part, rows, indices), position = stretch, call.queries.position
    seen = (indices >= part.start) & (indices < part.end) & ((position - indices) % part.step == 0)
    q, scored_at, scoring = call.queries_and_scoring(part)
    return one_query.attend(q, *rows.values(q.dtype), seen, scored_at, stretch.positions, scoring, call.top_k)


def _as_memory(stretch: KVView, call: AttentionInputs) -> Part:
    part, rows, indices = stretch
    k, v = (x.swapaxes(1, 2) for x in rows.values(call.q.dtype))
    start, end = (jnp.clip(bound - indices[:, :1], 0, rows.size) for bound in (part.start, part.end))
    return dataclasses.replace(part, start=start, end=end, memory=Memory(k, v, stretch.positions))
