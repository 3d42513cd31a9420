"""Gives each device its own sequences and heads, so that sharded attention needs no collective."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from attnlab.attention.call import Call
from attnlab.kernels.problem import Result
from attnlab.kernels.scoring import PairBias
from attnlab.sharding import DATA, TENSOR


def on_each_device(run: Callable[[Call], Result], call: Call) -> Result:
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(call.q).sharding.mesh if mesh.empty else mesh
    if mesh.size <= 1 or mesh.manual_axes:
        return run(call)
    batch, heads = _axes(mesh, call)

    def run_locally(local: Call) -> Result:
        count = local.q.shape[2]
        first = lax.axis_index(heads) * count if heads else 0
        scoring = dataclasses.replace(local.scoring, heads=count, first_head=first)
        return run(dataclasses.replace(local, scoring=scoring))

    tensor, per_query = PartitionSpec(batch, None, heads), PartitionSpec(batch, heads)
    specs = jax.tree.map(lambda x: tensor if jnp.ndim(x) == 4 else PartitionSpec(batch), call)
    scoring = jax.tree.map(lambda _: PartitionSpec(), call.scoring)
    if (bias := call.scoring.bias) is not None:
        axes = zip((batch, heads) if isinstance(bias, PairBias) else (heads,), bias.values.shape, strict=False)
        spec = PartitionSpec(*(axis if size > 1 else None for axis, size in axes))
        scoring = dataclasses.replace(scoring, bias=dataclasses.replace(scoring.bias, values=spec))
    specs = dataclasses.replace(specs, scoring=scoring)
    with jax.sharding.use_abstract_mesh(mesh):
        call = jax.sharding.reshard(call, specs) if mesh.explicit_axes else call
        out_specs: Any = Result(tensor, per_query, per_query)  # type: ignore[arg-type]
        return jax.shard_map(run_locally, in_specs=(specs,), out_specs=out_specs, check_vma=False)(call)


def _axes(mesh: AbstractMesh, call: Call) -> tuple[Any, Any]:
    """The mesh axes that split the batch and the heads: from q's type where it has them, else by their names."""
    if mesh.explicit_axes:
        return jax.typeof(call.q).sharding.spec[0], jax.typeof(call.k).sharding.spec[2]
    batch, heads = (
        name if name in mesh.shape and size % mesh.shape[name] == 0 else None
        for name, size in ((DATA, call.k.shape[0]), (TENSOR, call.k.shape[2]))
    )
    return batch, heads
