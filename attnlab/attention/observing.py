"""Reductions over attention weights, a block at a time, in memory linear in the length."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.attention.folding import Folding
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels import top_k, xla
from attnlab.kernels.interface import Lse
from attnlab.kernels.softmax import in_base_two, log_weights
from attnlab.kernels.tiling import Bundle, Indices, Sizes, Tiling

type Visit = Callable[[Float[Array, "tiles share tile size"], Float[Array, "tiles share tile keys"], Indices], Array]
"""(each query's vector so far, a block of its weights, where they lie) -> its new vector."""


def reduce_weights(
    call: AttentionInputs, lse: Lse, visit: Visit, size: int, by_row: bool = False
) -> list[Float[Array, "batch heads queries size"]]:
    """For each of the call's parts, a vector for each query, which starts as zeros. Unseen keys may come, at weight 0.

    `lse` is `Stats.exact_lse`. With `by_row`, a part's own keys are told by their rows in its memory, since several may
    share a position.
    """
    return [_reduce_part(Folding(call, part), lse, visit, size, by_row) for part in call.parts]


def histogram(
    weights: Float[Array, "tiles share tile keys"], bins: Int[Array, "#tiles #share #tile keys"], size: int
) -> Array:
    """Each query's weights, summed by bin. Bins outside [0, size) are dropped."""
    if bins.shape[1] == 1:  # the heads share their bins, so that a product is cheaper than a scatter
        return jnp.einsum("rsqk,rqkn->rsqn", weights, bins[:, 0, ..., None] == jnp.arange(size), precision="highest")
    index = jnp.ogrid[tuple(map(slice, weights.shape))][:3]
    totals = jnp.zeros((*weights.shape[:3], size))
    return totals.at[*index, bins].add(weights, mode="drop", wrap_negative_indices=False)


def _at_true_places(part: Part, by_row: bool) -> Part:
    """The part whose positions a visitor is told. Sinks are scored from within the cache, but they lie in the text."""
    memory = part.memory
    if by_row and memory:
        memory = memory._replace(positions=jnp.indices(memory.positions.shape)[1])
    return dataclasses.replace(part, memory=memory, viewpoint=None)


def _reduce_part(folding: Folding, lse: Lse, visit: Visit, size: int, by_row: bool) -> Array:
    problem, keep = folding.problem(), folding.call.top_k
    selection = None if keep is None else top_k.Selection(problem, keep)
    tiling = Tiling(problem, Sizes.choose(problem)) if selection is None else selection.tiling
    zeros = jnp.zeros((tiling.sizes.tiles, tiling.share, tiling.sizes.tile, size))
    numbering = Tiling(Folding(folding.call, _at_true_places(folding.part, by_row)).problem(), tiling.sizes)

    def reduce_bundle(inputs: tuple[Bundle, Array, Lse, Array]) -> Array:
        bundle, true_positions, lse, chosen = inputs

        def visit_block(step: Array, vectors: Array) -> Array:
            weights = tiling.split_heads(xla.weights(tiling, bundle, step, lse))
            return visit(vectors, weights, numbering.indices(bundle._replace(positions=true_positions), step))

        if selection is None:
            return lax.fori_loop(0, bundle.steps, visit_block, zeros)
        scores, where = selection.scores(bundle, chosen)
        return visit(zeros, tiling.split_heads(jnp.exp2(log_weights(in_base_two(scores), lse))), where)

    lse = jax.tree.map(lambda x: tiling.bundle_per_query(folding.per_query(x)), lse)
    inputs = tiling.bundles, numbering.bundles.positions, lse, selection and selection.chosen
    vectors = lax.map(reduce_bundle, inputs)
    return folding.unfold_queries(tiling.unbundle(vectors.reshape(*vectors.shape[:2], -1, size))).swapaxes(1, 2)
