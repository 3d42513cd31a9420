"""Reductions over the attention weights, a block at a time, in memory linear in the length."""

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

type Vectors = Float[Array, "tiles q_heads block_q size"]
type Weights = Float[Array, "tiles q_heads block_q keys"]
type Visit = Callable[[Vectors, Weights, Indices], Vectors]
"""(each query's vector so far, a block of its weights, where those lie) -> its new vector."""


def reduce_weights(
    inputs: AttentionInputs, lse: Lse, visit: Visit, size: int, by_row: bool = False
) -> list[Float[Array, "batch heads queries size"]]:
    """Folds each query's weights into a vector, and returns these vectors for each part.

    The weights are those before dropout. With a learned sink they sum to less than 1, since the sink has the rest.

    Args:
        lse: `Stats.exact_lse` of attention on these inputs.
        visit: takes in one block of weights. A block may include keys that the query does not see, at weight 0.
        size: the length of each vector, which starts as zeros.
        by_row: identify the keys of a `Memory` by their rows and not by their positions, which several may share.
    """
    return [_reduce_part(inputs, part, lse, visit, size, by_row) for part in inputs.parts]


def histogram(weights: Weights, bins: Int[Array, "#tiles #q_heads #block_q keys"], size: int) -> Vectors:
    """Each query's weights, summed by bin. Bins outside [0, size) are dropped."""
    if bins.shape[1] == 1:  # The heads share their bins, so a matrix product is cheaper than a scatter.
        one_hot = bins[:, 0, ..., None] == jnp.arange(size)
        return jnp.einsum("thqk,tqkn->thqn", weights, one_hot, precision="highest")
    tile, head, query, _ = jnp.indices(weights.shape, sparse=True)
    totals = jnp.zeros((*weights.shape[:-1], size))
    return totals.at[tile, head, query, bins].add(weights, mode="drop", wrap_negative_indices=False)


def _with_shown_positions(part: Part, by_row: bool) -> Part:
    """The part with the positions that `visit` receives. Sinks are scored within the cache, but shown in the text."""
    memory = part.memory
    if by_row and memory:
        _, rows = jnp.indices(memory.positions.shape)
        memory = memory._replace(positions=rows)
    return dataclasses.replace(part, memory=memory, viewpoint=None)


def _reduce_part(inputs: AttentionInputs, part: Part, lse: Lse, visit: Visit, size: int, by_row: bool) -> Array:
    folding = Folding(inputs, part)
    kernel_inputs = folding.kernel_inputs()
    selection = None if inputs.top_k is None else top_k.Selection(kernel_inputs, inputs.top_k)
    tiling = Tiling(kernel_inputs, Sizes.choose(kernel_inputs)) if selection is None else selection.tiling
    shown = Tiling(Folding(inputs, _with_shown_positions(part, by_row)).kernel_inputs(), tiling.sizes)
    zeros = jnp.zeros((tiling.sizes.tiles, tiling.q_heads_per_kv_head, tiling.sizes.block_q, size))

    def reduce_bundle(bundled: tuple[Bundle, Array, Lse, Array]) -> Vectors:
        bundle, shown_positions, lse, chosen = bundled
        if selection is not None:  # A query's chosen keys are all one block.
            scores, indices = selection.scores(bundle, chosen)
            weights = jnp.exp2(log_weights(in_base_two(scores), lse))
            return visit(zeros, tiling.split_heads(weights), indices)

        def visit_block(step: Array, vectors: Vectors) -> Vectors:
            weights = xla.weights(tiling, bundle, step, lse)
            indices = shown.indices(bundle._replace(positions=shown_positions), step)
            return visit(vectors, tiling.split_heads(weights), indices)

        return lax.fori_loop(0, bundle.steps, visit_block, zeros)

    bundled_lse = jax.tree.map(lambda x: tiling.bundle_per_query(folding.fold_per_query(x)), lse)
    chosen = None if selection is None else selection.chosen
    vectors = lax.map(reduce_bundle, (tiling.bundles, shown.bundles.positions, bundled_lse, chosen))
    by_tile_row = lax.collapse(vectors, 2, 4)
    return folding.unfold_queries(tiling.unbundle(by_tile_row)).swapaxes(1, 2)
