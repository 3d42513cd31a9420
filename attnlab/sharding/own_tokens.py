"""Runs a function of single tokens on each device's own tokens, with the weights gathered beforehand.

Left to itself, XLA puts a weight's all-gather and its gradient's reduce-scatter beside the matrix product. In a loop
over chunks, that is once for each chunk. Here they lie outside the function, and so outside its loops.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from attnlab.sharding.mesh import BATCH, CONTEXT, TENSOR
from attnlab.sharding.placement import Axes, dividing, ways, weight_shardings


def own_shape(batch: int, length: int) -> tuple[int, int]:
    """The number of sequences, and of tokens in each, that `on_own_tokens` gives to one device."""
    mesh = jax.sharding.get_abstract_mesh()
    batch_axes, length_axes = _token_axes(batch, length)
    return batch // ways(mesh, batch_axes), length // ways(mesh, length_axes)


def on_own_tokens[Outputs](
    function: Callable[..., Outputs],
    weights: dict[str, Any],
    dtype: DTypeLike,
    *arrays: Shaped[Array, "batch length ..."],
) -> Outputs:
    """Gives `function(weights, *arrays)`, with the weights cast to `dtype`. Their names say how they are stored.

    The outputs have the leading axes `[batch, length]`. A sum over one device's tokens can be returned as `[1, 1]`,
    which gives an array of all the devices' sums. The `tensor` axis stays automatic, and keeps splitting the weights.
    """
    mesh = jax.sharding.get_abstract_mesh()
    batch_axes, length_axes = _token_axes(*arrays[0].shape[:2])
    if not batch_axes + length_axes:
        return function(jax.tree.map(lambda weight: weight.astype(dtype), weights), *arrays)
    batch_axes += _unit_axes()
    manual = batch_axes + length_axes
    by_token = P(batch_axes, length_axes)

    def run_locally(copies: dict[str, Any], *own: Array) -> Outputs:
        return function(jax.tree.map(lambda copy: copy[0], copies), *own)

    def gather(weight: Array, stored: NamedSharding) -> Array:
        return _copy_to_each(weight, stored.spec, manual, dtype)

    in_specs = (P(manual), *[by_token] * len(arrays))
    on_each = jax.shard_map(run_locally, in_specs=in_specs, out_specs=by_token, axis_names=set(manual), check_vma=False)
    copies = jax.tree.map(gather, weights, weight_shardings(mesh, weights))
    return jax.jit(on_each)(copies, *arrays)  # outside `jit`, `shard_map` cannot leave an axis automatic


def _token_axes(batch: int, length: int) -> tuple[Axes, Axes]:
    """The automatic axes that split the batch, and those that split each sequence."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.are_all_axes_auto:
        return (), ()
    return dividing(mesh, batch, BATCH) or (), dividing(mesh, length, (CONTEXT,)) or ()


def _unit_axes() -> Axes:
    """`shard_map` sums a gradient over any manual axis that its spec leaves out, even of size 1. So specs name them."""
    return tuple(axis for axis, size in jax.sharding.get_abstract_mesh().shape.items() if size == 1)


def _copy_to_each(
    weight: Shaped[Array, "*shape"], stored: P, axes: Axes, dtype: DTypeLike
) -> Shaped[Array, "devices *shape"]:
    """A copy for each device along `axes`, gathered as `dtype`. Its gradient is summed in the weight's own type.

    This is a `shard_map` of its own, with every axis manual. Beside an automatic `tensor` axis, XLA would gather the
    operand of each collective over that axis too.
    """
    splits = [(dimension, over) for dimension, over in enumerate(stored) if over not in (None, TENSOR)]

    def all_gather(piece: Array) -> Array:
        piece = piece.astype(dtype)
        for dimension, over in splits:
            piece = lax.all_gather(piece, over, axis=dimension, tiled=True)
        return piece[None]

    def reduce_scatter(_: None, d_copy: Array) -> tuple[Array]:
        gradient = d_copy[0].astype(weight.dtype)
        for dimension, over in splits:
            gradient = lax.psum_scatter(gradient, over, scatter_dimension=dimension, tiled=True)
        return (gradient,)

    gather = jax.custom_vjp(all_gather)
    gather.defvjp(lambda piece: (all_gather(piece), None), reduce_scatter)
    copies = P(axes, *(over if over == TENSOR else None for over in stored))
    first, *others = [*stored] or [None]
    pieces = P((*jax.tree.leaves(first), *_unit_axes()), *others)
    return jax.shard_map(gather, in_specs=pieces, out_specs=copies, check_vma=False)(weight)
