"""Runs a position-wise function, such as an MLP, on each device's own tokens, with the weights gathered beforehand.

Left to itself, XLA puts a sharded weight's all-gather, and its gradient's reduce-scatter, next to the matmul that uses
it. In a loop over chunks of tokens, they would then run once for each chunk. Here they are written out explicitly,
outside the function, and so outside its loops.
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
    """Returns `function(weights, *arrays)`, computed by each device on its shard of the batch and the sequence.

    The weights are cast to `dtype`. Their keys must be their names in the model, from which `weight_shardings` tells
    how they are sharded. The `tensor` axis stays automatic, so the weights stay sharded over it.

    The outputs must have the leading axes `[batch, length]`. A sum over one device's tokens can be returned with the
    shape `[1, 1]`, which gives an array of all the devices' sums.
    """
    mesh = jax.sharding.get_abstract_mesh()
    batch, length = arrays[0].shape[:2]
    batch_axes, length_axes = _token_axes(batch, length)
    if not batch_axes + length_axes:
        return function(jax.tree.map(lambda weight: weight.astype(dtype), weights), *arrays)
    batch_axes += _unit_axes()
    manual_axes = batch_axes + length_axes
    token_spec = P(batch_axes, length_axes)

    def gather(weight: Array, sharding: NamedSharding) -> Array:
        return _copy_to_each(weight, sharding.spec, manual_axes, dtype)

    def run_locally(copies: dict[str, Any], *shards: Array) -> Outputs:
        own_weights = jax.tree.map(lambda copy: copy[0], copies)
        return function(own_weights, *shards)

    run_on_each_device = jax.shard_map(
        run_locally,
        in_specs=(P(manual_axes), *[token_spec] * len(arrays)),
        out_specs=token_spec,
        axis_names=set(manual_axes),
        check_vma=False,
    )
    copies = jax.tree.map(gather, weights, weight_shardings(mesh, weights))
    # Outside `jit`, `shard_map` cannot leave an axis automatic.
    return jax.jit(run_on_each_device)(copies, *arrays)


def _token_axes(batch: int, length: int) -> tuple[Axes, Axes]:
    """The automatic axes that split the batch, and those that split each sequence."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.are_all_axes_auto:
        return (), ()
    batch_axes = dividing(mesh, batch, BATCH) or ()
    length_axes = dividing(mesh, length, (CONTEXT,)) or ()
    return batch_axes, length_axes


def _unit_axes() -> Axes:
    """The mesh's axes of size 1.

    The specs in this file name them, because `shard_map` all-reduces a gradient over every manual axis that its spec
    leaves out, even one of size 1.
    """
    return tuple(axis for axis, size in jax.sharding.get_abstract_mesh().shape.items() if size == 1)


def _copy_to_each(
    weight: Shaped[Array, "*shape"], weight_spec: P, axes: Axes, dtype: DTypeLike
) -> Shaped[Array, "devices *shape"]:
    """All-gathers a weight that is sharded as `weight_spec`, into one copy for each device along `axes`.

    The weight is cast to `dtype` before it is sent. Its gradient is reduce-scattered in the weight's own type.

    This is a `shard_map` of its own, with every axis manual. If the `tensor` axis were automatic here, XLA would gather
    the operand of each collective over that axis too.
    """
    gathered_dimensions = {
        dimension: mesh_axes for dimension, mesh_axes in enumerate(weight_spec) if mesh_axes not in (None, TENSOR)
    }

    def all_gather(shard: Array) -> Array:
        shard = shard.astype(dtype)
        for dimension, mesh_axes in gathered_dimensions.items():
            shard = lax.all_gather(shard, mesh_axes, axis=dimension, tiled=True)
        return shard[None]

    def reduce_scatter(_: None, d_copy: Array) -> tuple[Array]:
        gradient = d_copy[0].astype(weight.dtype)
        for dimension, mesh_axes in gathered_dimensions.items():
            gradient = lax.psum_scatter(gradient, mesh_axes, scatter_dimension=dimension, tiled=True)
        return (gradient,)

    gather = jax.custom_vjp(all_gather)
    gather.defvjp(lambda shard: (all_gather(shard), None), reduce_scatter)

    # The input's spec is the weight's own, with the axes of size 1 added to its first dimension.
    first_dimension, *other_dimensions = list(weight_spec) or [None]
    in_spec = P((*jax.tree.leaves(first_dimension), *_unit_axes()), *other_dimensions)
    out_spec = P(axes, *(TENSOR if mesh_axes == TENSOR else None for mesh_axes in weight_spec))
    return jax.shard_map(gather, in_specs=in_spec, out_specs=out_spec, check_vma=False)(weight)
