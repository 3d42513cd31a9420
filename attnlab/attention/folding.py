"""Turns one part of a pattern into a kernel's inputs, and the kernel's results back.

Kernels know only contiguous spans, so a part with a step is folded. Reshaping [length, heads] to
[length / step, step * heads] copies nothing, and puts the tokens that lie a multiple of `step` apart in consecutive
rows of one head. At a step of 1, folding changes nothing.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result, pad_to_multiples


@dataclasses.dataclass(frozen=True)
class Folding:
    """The folding of one of the parts of `inputs`."""

    inputs: AttentionInputs
    part: Part

    def kernel_inputs(self) -> KernelInputs:
        k, v, key_positions = self.inputs.keys_and_values(self.part)
        q, query_positions, scoring = self.inputs.queries_and_scoring(self.part)
        start, end = self.part.rows(self.inputs.queries.position)
        return KernelInputs(
            q=self._fold_queries(q),
            k=self._fold(k),
            v=self._fold(v),
            start=self.fold_per_query(start[:, None]),
            end=self.fold_per_query(end[:, None]),
            query_positions=self.fold_per_query(query_positions[:, None]),
            key_positions=self._fold(key_positions[..., None]).mT,
            scoring=scoring,
            reach=self.part.reach,
        )

    def fold_cotangents(self, cotangents: Cotangents) -> Cotangents:
        return cotangents.folded(self._fold_queries, self.fold_per_query)

    def fold_per_query(self, x: Shaped[Array, "batch heads queries"]) -> Shaped[Array, "batch step*heads rows"]:
        return self._fold_queries(x.mT).mT

    def unfold_result(self, result: Result) -> Result:
        return result.map(self.unfold_queries, lambda x: self.unfold_queries(x.mT).mT)

    def unfold_gradients(self, gradients: Gradients) -> Gradients:
        _, keys, _, _ = self.inputs.key_shape(self.part)
        return gradients._replace(
            q=self.unfold_queries(gradients.q),
            k=self._unfold(gradients.k)[:, :keys],
            v=self._unfold(gradients.v)[:, :keys],
        )

    def unfold_queries(self, x: Float[Array, "batch rows step*heads *dim"]) -> Float[Array, "batch queries heads *dim"]:
        return lax.dynamic_slice_in_dim(self._unfold(x), self._query_shift, self.inputs.q.shape[1], axis=1)

    @property
    def _query_shift(self) -> Int[Array, ""] | int:
        """How much padding goes before the queries, so that a query folds into the same head as its own key."""
        if self.part.step == 1:
            return 0
        if self.inputs.known_offset is not None:
            return self.inputs.known_offset % self.part.step
        return self.inputs.queries.position[0, 0] % self.part.step

    def _fold_queries(self, x: Shaped[Array, "batch queries heads *dim"]) -> Shaped[Array, "batch rows groups *dim"]:
        shift = self._query_shift
        largest_shift = shift if isinstance(shift, int) else self.part.step - 1
        if largest_shift:
            batch, queries, *rest = x.shape
            zeros = jnp.zeros((batch, queries + largest_shift, *rest), x.dtype)
            x = lax.dynamic_update_slice_in_dim(zeros, x, shift, axis=1)
        return self._fold(x)

    def _fold(self, x: Shaped[Array, "batch length heads *dim"]) -> Shaped[Array, "batch rows step*heads *dim"]:
        batch, _, heads, *dim = x.shape
        return pad_to_multiples(x, 1, self.part.step).reshape(batch, -1, self.part.step * heads, *dim)

    def _unfold(self, x: Float[Array, "batch rows step*heads *dim"]) -> Float[Array, "batch length heads *dim"]:
        batch, _, folded_heads, *dim = x.shape
        return x.reshape(batch, -1, folded_heads // self.part.step, *dim)
