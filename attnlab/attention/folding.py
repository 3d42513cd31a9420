"""A part as a plain span problem.

Reshaping [length, heads] to [length / step, step * heads] copies nothing, and puts the tokens that lie a multiple of
`step` apart in consecutive rows of one head.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, pad_to_multiples


@dataclasses.dataclass(frozen=True)
class Folding:
    call: AttentionInputs
    part: Part

    def problem(self) -> KernelInputs:
        position = self.call.queries.position
        k, v, key_positions = self.call.keys_and_values(self.part)
        q, scored_at, scoring = self.call.queries_and_scoring(self.part)
        start, end, query_positions = (self.per_query(x[:, None]) for x in (*self.part.rows(position), scored_at))
        key_positions = self._keys(key_positions[..., None]).mT
        q, k, v = self._queries(q), self._keys(k), self._keys(v)
        return KernelInputs(q, k, v, start, end, query_positions, key_positions, scoring, self.part.reach)

    def upstream(self, upstream: Cotangents) -> Cotangents:
        return upstream.folded(self._queries, self.per_query)

    def unfold_gradients(self, gradients: Gradients) -> Gradients:
        keys = self.call.key_shape(self.part)[1]
        dk, dv = (self._unfold(x)[:, :keys] for x in (gradients.k, gradients.v))
        return Gradients(self.unfold_queries(gradients.q), dk, dv, gradients.bias)

    def per_query(self, x: Shaped[Array, "batch heads queries"]) -> Shaped[Array, "batch step*heads rows"]:
        return self._queries(x.mT).mT

    @property
    def _shift(self) -> Int[Array, ""] | int:
        """The padding before the queries that lines their remainders up with the keys'."""
        known = 0 if self.part.step == 1 else self.call.known_offset
        return (self.call.queries.position[0, 0] if known is None else known) % self.part.step

    def _queries(self, x: Shaped[Array, "batch queries heads *dim"]) -> Shaped[Array, "batch rows step*heads *dim"]:
        room = self._shift if isinstance(self._shift, int) else self.part.step - 1
        if room:
            zeros = jnp.zeros((len(x), x.shape[1] + room, *x.shape[2:]), x.dtype)
            x = lax.dynamic_update_slice_in_dim(zeros, x, self._shift, axis=1)
        return self._keys(x)

    def _keys(self, x: Shaped[Array, "batch length heads *dim"]) -> Shaped[Array, "batch rows step*heads *dim"]:
        return pad_to_multiples(x, 1, self.part.step).reshape(len(x), -1, self.part.step * x.shape[2], *x.shape[3:])

    def _unfold(self, x: Float[Array, "batch rows step*heads *dim"]) -> Float[Array, "batch length heads *dim"]:
        return x.reshape(len(x), -1, x.shape[2] // self.part.step, *x.shape[3:])

    def unfold_queries(self, x: Float[Array, "batch rows step*heads *dim"]) -> Array:
        return lax.dynamic_slice_in_dim(self._unfold(x), self._shift, self.call.q.shape[1], axis=1)
