"""Keeps whatever padding holds, NaN included, out of every result.

A kernel gives padding a weight of zero, but 0 * NaN is NaN. So the inputs are zeroed there, and so are the cotangents.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.documents import Queries
from attnlab.attention.parts import Memory, Part
from attnlab.kernels.interface import Result


@jax.custom_jvp
def zero_padding(x: Float[Array, "batch length heads dim"], is_real: Bool[Array, "#batch length"]) -> Array:
    """Zeroes the padding of q, k or v.

    Attention's gradient is already zero there. So the gradient passes through unmasked, which saves a pass over it.
    """
    return jnp.where(is_real[..., None, None], x, 0)


@zero_padding.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x_tangent, _ = tangents
    return zero_padding(*primals), x_tangent


@jax.jit
def zero_inputs(
    q: Array, k: Array, v: Array, queries: Queries, segment_ids: Int[Array, "batch keys"]
) -> tuple[Array, Array, Array]:
    is_real_key = segment_ids != 0
    return zero_padding(q, queries.is_real), zero_padding(k, is_real_key), zero_padding(v, is_real_key)


def zero_unseen_memory(part: Part) -> Part:
    """Zeroes the rows of a part's memory that lie in no query's span. A memory has no segment ids to mark padding."""
    if part.memory is None:
        return part
    k, v, positions = part.memory
    is_used = _in_any_span(part.start, part.end, k.shape[1])
    return dataclasses.replace(part, memory=Memory(zero_padding(k, is_used), zero_padding(v, is_used), positions))


@jax.jit(static_argnums=2)
def _in_any_span(start: Array, end: Array, rows: int) -> Bool[Array, "batch rows"]:
    batch = len(start)
    # With explicit mesh axes, a scatter must be told how its result is sharded.
    sharding = jax.typeof(end).sharding
    by_batch = sharding.update(spec=sharding.spec[:1]) if sharding.mesh.explicit_axes else None
    at_starts = jnp.zeros((batch, rows), end.dtype).at[jnp.arange(batch)[:, None], start]
    # For each row, the furthest end among the spans that start there.
    furthest_end = at_starts.max(end, mode="drop", out_sharding=by_batch)  # type: ignore[call-arg]
    return jax.lax.cummax(furthest_end, axis=1) > jnp.arange(rows)


def ignore_cotangents(result: Result, queries: Queries) -> Result:
    """The same result, through which no gradient flows back from a padding query."""
    is_real = queries.is_real
    out = _mask_tangent(result.out, is_real[..., None, None])
    lse, entropy = jax.tree.map(lambda x: _mask_tangent(x, is_real[:, None]), (result.lse, result.entropy))
    return result._replace(out=out, lse=lse, entropy=entropy)


@jax.custom_jvp
def _mask_tangent(x: Array, mask: Array) -> Array:
    """The identity, with no gradient where `mask` is False. Masking `x` itself would store a second copy of it."""
    return x


@_mask_tangent.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, mask = primals
    x_tangent, _ = tangents
    return _mask_tangent(x, mask), jnp.where(mask, x_tangent, 0)
