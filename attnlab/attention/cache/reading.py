"""Attention over a cache's rows: by the usual kernels for many queries, and in place for one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from attnlab.attention import selection
from attnlab.attention.backends import BackendName
from attnlab.attention.cache.buffer import KVBuffer
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Memory, Part
from attnlab.attention.running import run_attention
from attnlab.kernels import one_query, softmax
from attnlab.kernels.interface import Result


class KVView(NamedTuple):
    """The rows of a cache in which one part finds its keys.

    Attributes:
        indices: the key that each row holds, as the part's spans count keys. For more than one query they must be
            consecutive, and begin at a multiple of the part's step.
    """

    part: Part
    rows: KVBuffer
    indices: Int[Array, "#batch rows"]

    @classmethod
    def of_memory(cls, part: Part) -> "KVView":
        """The view of a part that brings its own keys."""
        assert part.memory is not None
        rows = KVBuffer.of(part.memory.k, part.memory.v, fp8=False)
        return cls(part, rows, jnp.arange(rows.size)[None])

    @property
    def positions(self) -> Int[Array, "batch rows"]:
        """The key positions that the scoring receives."""
        positions = self.part.memory.positions if self.part.memory else self.indices
        return jnp.broadcast_to(positions, (len(self.rows.k), self.rows.size))


def attend(inputs: AttentionInputs, views: Sequence[KVView], backend: BackendName) -> Result:
    """Attention to the keys in `views`. Of `inputs` it reads the queries and the scoring, but no keys and no parts."""
    if inputs.q.shape[1] == 1:
        return softmax.merge([_attend_one_query(inputs, view) for view in views])
    inputs = dataclasses.replace(inputs, parts=tuple(_as_part_with_memory(view, inputs) for view in views))
    out, stats = run_attention(inputs, selection.choose(backend, inputs), True)
    return Result(out, stats.exact_lse, stats.entropy, stats.max_logit)


def _attend_one_query(inputs: AttentionInputs, view: KVView) -> Result:
    q, query_position, scoring = inputs.queries_and_scoring(view.part)
    k, v = view.rows.values(q.dtype)
    mask = view.part.dense_mask(inputs.queries.position, view.indices[:, None]).squeeze(axis=1)
    return one_query.attend(q, k, v, mask, query_position, view.positions, scoring, inputs.top_k)


def _as_part_with_memory(view: KVView, inputs: AttentionInputs) -> Part:
    k, v = (x.swapaxes(1, 2) for x in view.rows.values(inputs.q.dtype))
    return view.part.on_memory(Memory(k, v, view.positions), first_key=view.indices[:, :1])
