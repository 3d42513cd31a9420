"""Gives each device its own sequences, heads and stretch of tokens. Only the last needs any collective."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from attnlab.attention.context.fetching import fetch_keys
from attnlab.attention.documents import Queries
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Memory, Viewpoint
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import PairBias
from attnlab.sharding.mesh import BATCH, CONTEXT, TENSOR
from attnlab.sharding.placement import dividing, ways


class Split(NamedTuple):
    """The mesh axes that split each dimension of a call."""

    mesh: AbstractMesh
    batch: Any = None
    queries: Any = None
    keys: Any = None
    heads: Any = None

    @classmethod
    def of(cls, call: AttentionInputs) -> "Split | None":
        """From the inputs' types where they have them, else by the axes' names. None on one device."""
        mesh = jax.sharding.get_abstract_mesh()
        mesh = jax.typeof(call.q).sharding.mesh if mesh.empty else mesh
        if mesh.size <= 1 or mesh.manual_axes:
            return None
        if mesh.explicit_axes:
            (batch, queries, *_), heads = jax.typeof(call.q).sharding.spec, jax.typeof(call.k).sharding.spec[2]
        else:
            sizes = len(call.q), call.q.shape[1], call.k.shape[2]
            batch, queries, heads = map(dividing, [mesh] * 3, sizes, (BATCH, (CONTEXT,), (TENSOR,)))
        return cls(mesh, batch, queries, None if call.k.shape[1] % ways(mesh, queries) else queries, heads)


def on_each_device(run: Callable[[AttentionInputs], Result], call: AttentionInputs) -> Result:
    def run_on_share(share: AttentionInputs) -> Result:
        return share.ignoring_padding_cotangents(run(share))

    if (split := Split.of(call)) is None:
        return run_on_share(call)

    def run_locally(local: AttentionInputs) -> Result:
        count = local.q.shape[2]
        first = lax.axis_index(split.heads) * count if split.heads else 0
        local = dataclasses.replace(local, scoring=dataclasses.replace(local.scoring, heads=count, first_head=first))
        return run_on_share(fetch_keys(local, split.queries, split.keys is not None) if split.queries else local)

    specs = _specs(call, split)
    per_query = P(specs.q[0], split.heads, split.queries)
    with jax.sharding.use_abstract_mesh(split.mesh):
        call = jax.sharding.reshard(call, specs) if split.mesh.explicit_axes else call
        out_specs: Any = Result(specs.q, per_query, per_query)  # type: ignore[arg-type]
        return jax.shard_map(run_locally, in_specs=(specs,), out_specs=out_specs, check_vma=False)(call)


def _specs(call: AttentionInputs, split: Split) -> Any:
    """A part's own keys, such as summaries, and a bias are whole along the sequence."""
    mesh, batch, queries, keys, heads = split
    if not mesh.explicit_axes:  # gradients are summed over any axis that goes unnamed, even one of size 1
        batch = (*(batch or ()), *(axis for axis, size in mesh.shape.items() if size == 1)) or None
    per_query: Any = P(batch, queries)
    q, k, own = (cast(Any, P(batch, tokens, heads)) for tokens in (queries, keys, None))
    memory = Memory(own, own, cast(Any, P(batch)))
    viewpoint = Viewpoint(q, per_query)
    parts = tuple(
        dataclasses.replace(
            part, start=per_query, end=per_query, memory=part.memory and memory, viewpoint=part.viewpoint and viewpoint
        )
        for part in call.parts
    )
    scoring = jax.tree.map(lambda _: P(), call.scoring)
    if (bias := call.scoring.bias) is not None:
        axes = zip((batch, heads) if isinstance(bias, PairBias) else (heads,), bias.values.shape, strict=False)
        spec = P(*(axis if size > 1 else None for axis, size in axes))
        scoring = dataclasses.replace(scoring, bias=dataclasses.replace(scoring.bias, values=spec))
    return dataclasses.replace(call, q=q, k=k, v=k, queries=Queries(*[per_query] * 3), parts=parts, scoring=scoring)
