"""Keeps whatever padding holds, NaN included, out of every result.

A kernel gives padding a weight of zero, but 0 * NaN is NaN. So the inputs are zeroed there, and so are the cotangents.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Part
from attnlab.kernels.interface import Result


@jax.custom_jvp
def zero_padding(x: Float[Array, "batch length heads dim"], is_real: Bool[Array, "#batch length"]) -> Array:
    """For an input of attention. Its gradient is already zero in the padding, which saves a pass over that."""
    return jnp.where(is_real[..., None, None], x, 0)


@zero_padding.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return zero_padding(*primals), tangents[0]


@jax.jit
def zero_inputs(
    q: Array, k: Array, v: Array, queries: Queries, segment_ids: Int[Array, "batch keys"]
) -> tuple[Array, Array, Array]:
    return zero_padding(q, queries.is_real), zero_padding(k, segment_ids != 0), zero_padding(v, segment_ids != 0)


def zero_unseen_memory(part: Part) -> Part:
    """A part's own keys have no segment ids, so their padding is the rows that lie in no query's span."""
    if part.memory is None:
        return part
    k, v, _ = part.memory
    is_seen = _in_any_span(part.start, part.end, k.shape[1])
    return dataclasses.replace(
        part, memory=part.memory._replace(k=zero_padding(k, is_seen), v=zero_padding(v, is_seen))
    )


@jax.jit(static_argnums=2)
def _in_any_span(start: Array, end: Array, rows: int) -> Bool[Array, "batch rows"]:
    sharding = jax.typeof(end).sharding  # with explicit mesh axes, a scatter must be told how its result is split
    by_batch = sharding.update(spec=sharding.spec[:1]) if sharding.mesh.explicit_axes else None
    at_starts = jnp.zeros((len(start), rows), end.dtype).at[jnp.arange(len(start))[:, None], start]
    # For each row, the furthest end among the spans that start there.
    furthest_end = at_starts.max(end, mode="drop", out_sharding=by_batch)  # type: ignore[call-arg]
    return jax.lax.cummax(furthest_end, axis=1) > jnp.arange(rows)


def ignore_cotangents(result: Result, queries: Queries) -> Result:
    """The same result, through which no gradient flows back from a padding query."""
    is_real = queries.is_real
    lse, entropy = jax.tree.map(lambda x: _mask_tangent(x, is_real[:, None]), (result.lse, result.entropy))
    return Result(_mask_tangent(result.out, is_real[..., None, None]), lse, entropy)


@jax.custom_jvp
def _mask_tangent(x: Array, mask: Array) -> Array:
    """Masking `x` itself would make the backward pass hold a second copy of it."""
    return x


@_mask_tangent.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _mask_tangent(*primals), jnp.where(primals[1], tangents[0], 0)
