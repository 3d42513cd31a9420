"""Shards attention over a mesh, by sequence, head and token. Only splitting the tokens needs any collective."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from attnlab.attention import merged
from attnlab.attention.context.fetching import fetch_keys
from attnlab.attention.documents import Queries
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.merged import Kernels
from attnlab.attention.parts import Memory, Viewpoint
from attnlab.kernels.interface import Result
from attnlab.kernels.scoring import RelativeBias, Scoring
from attnlab.sharding.mesh import BATCH, CONTEXT, TENSOR
from attnlab.sharding.placement import dividing, ways


class Split(NamedTuple):
    """The mesh axes that split each dimension of attention's inputs. None leaves a dimension whole."""

    mesh: AbstractMesh
    batch: Any = None
    queries: Any = None
    keys: Any = None
    heads: Any = None

    @classmethod
    def of(cls, inputs: AttentionInputs) -> "Split | None":
        """Explicit axes follow the shardings of the inputs, and other axes go by their names.

        Returns None on one device, and inside a `shard_map`.
        """
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            mesh = jax.typeof(inputs.q).sharding.mesh
        if mesh.size <= 1 or mesh.manual_axes:
            return None
        _, key_count, kv_heads, _ = inputs.k.shape
        if mesh.explicit_axes:
            batch, queries, _, _ = jax.typeof(inputs.q).sharding.spec
            _, _, heads, _ = jax.typeof(inputs.k).sharding.spec
        else:
            batch_size, query_count, _, _ = inputs.q.shape
            batch = dividing(mesh, batch_size, BATCH)
            queries = dividing(mesh, query_count, (CONTEXT,))
            heads = dividing(mesh, kv_heads, (TENSOR,))
        keys = queries if key_count % ways(mesh, queries) == 0 else None
        return cls(mesh, batch, queries, keys, heads)


def attend_on_each_device(inputs: AttentionInputs, kernels: Kernels, with_stats: bool) -> Result:
    """Attention under the current mesh, if there is one."""
    split = Split.of(inputs)
    if split is None:
        return merged.attend_on_device(inputs, kernels, with_stats)

    def attend_shard(shard: AttentionInputs) -> Result:
        shard = dataclasses.replace(shard, scoring=_scoring_of_shard(shard, split))
        if split.queries:
            shard = fetch_keys(shard, split.queries, keys_are_split=split.keys is not None)
        return merged.attend_on_device(shard, kernels, with_stats)

    batch_axes = _batch_axes(split)
    in_specs = _input_specs(inputs, split._replace(batch=batch_axes))
    per_query: Any = P(batch_axes, split.heads, split.queries)
    out_specs = Result(out=in_specs.q, lse=per_query, entropy=per_query, max_logit=per_query)
    with jax.sharding.use_abstract_mesh(split.mesh):
        if split.mesh.explicit_axes:
            inputs = jax.sharding.reshard(inputs, in_specs)
        return jax.shard_map(attend_shard, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(inputs)


def _scoring_of_shard(shard: AttentionInputs, split: Split) -> Scoring:
    """Tells the scoring where this device's heads and sequences begin. A score_mod and dropout count them all."""
    batch, _, heads, _ = shard.q.shape
    first_head = lax.axis_index(split.heads) * heads if split.heads else 0
    first_batch = lax.axis_index(split.batch) * batch if split.batch and shard.scoring.dropout is not None else 0
    return dataclasses.replace(shard.scoring, heads=heads, first_head=first_head, first_batch=first_batch)


def _batch_axes(split: Split) -> Any:
    """Adds the mesh's axes of size 1, since `shard_map` would sum the gradients over any axis that no spec names."""
    if split.mesh.explicit_axes:
        return split.batch
    unit_axes = tuple(axis for axis, size in split.mesh.shape.items() if size == 1)
    return (split.batch or ()) + unit_axes or None


def _input_specs(inputs: AttentionInputs, split: Split) -> Any:
    """A copy of `inputs` that has a PartitionSpec in place of each array.

    A bias, a mask and the keys that a part brings itself are never split along the sequence.
    """
    per_query: Any = P(split.batch, split.queries)
    like_q: Any = P(split.batch, split.queries, split.heads)
    like_k: Any = P(split.batch, split.keys, split.heads)
    like_memory: Any = P(split.batch, None, split.heads)
    memory_positions: Any = P(split.batch)
    by_head: Any = P(split.heads)

    def table_specs(table: Any) -> Any:
        """The specs of a bias or a mask. An axis of size 1 broadcasts, so every device needs it."""
        if table is None:
            return None
        leading_axes = (split.heads,) if isinstance(table, RelativeBias) else (split.batch, split.heads)
        axes = [axis if size > 1 else None for axis, size in zip(leading_axes, table.values.shape, strict=False)]
        return dataclasses.replace(_replicated(table), values=P(*axes))

    parts = tuple(
        dataclasses.replace(
            part,
            start=per_query,
            end=per_query,
            memory=part.memory and Memory(like_memory, like_memory, memory_positions),
            viewpoint=part.viewpoint and Viewpoint(like_q, per_query),
        )
        for part in inputs.parts
    )
    scoring = dataclasses.replace(
        _replicated(inputs.scoring), bias=table_specs(inputs.scoring.bias), mask=table_specs(inputs.scoring.mask)
    )
    traced_mask = inputs.traced_mask
    if traced_mask is not None:
        traced_mask = _replicated(traced_mask)._replace(pairs=table_specs(traced_mask.pairs))
    return dataclasses.replace(
        inputs,
        q=like_q,
        k=like_k,
        v=like_k,
        queries=Queries(per_query, per_query, per_query),
        parts=parts,
        scoring=scoring,
        sink_logits=None if inputs.sink_logits is None else by_head,
        traced_mask=traced_mask,
    )


def _replicated(tree: Any) -> Any:
    return jax.tree.map(lambda _: P(), tree)
