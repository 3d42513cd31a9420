"""Attention to each query's best keys within its span, in memory that grows as length times k."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.interface import KernelInputs, Lse, Result
from attnlab.kernels.softmax import MASK_VALUE
from attnlab.kernels.tiling import Bundle, Indices, Sizes, Tiling, product

_BLOCK = 2048  # selecting costs least per key when a block is much longer than k

type Chosen = Int[Array, "tiles share*tile keep"]  # best first; -1 where a query sees fewer keys


class Selection:
    """Each query's best keys. Ties go to the lowest index."""

    def __init__(self, problem: KernelInputs, keep: int) -> None:
        keys = problem.k.shape[1]
        self.tiling = Tiling(problem, Sizes.choose(problem, _BLOCK))
        frozen = Tiling(lax.stop_gradient(problem), self.tiling.sizes)
        self.chosen = lax.map(lambda bundle: _select(frozen, bundle, min(keep, keys)), frozen.bundles)
        # Each lane's keys in one piece, so that a query can gather from any block.
        self.k, self.v = (self.tiling.cut(x, keys) for x in (problem.k, problem.v))

    def gather(self, x: Array, bundle: Bundle, chosen: Chosen) -> Float[Array, "tiles share*tile keep dim"]:
        return x[bundle.lane[:, None, None], jnp.maximum(chosen, 0)]

    def scores(self, bundle: Bundle, chosen: Chosen) -> tuple[Float[Array, "tiles share*tile keep"], Indices]:
        tiling, scoring, found = self.tiling, self.tiling.problem.scoring, chosen >= 0
        scores = product("tqd,tqkd->tqk", bundle.q, self.gather(self.k, bundle, chosen)) * scoring.scale
        where = tiling.indices(bundle, 0)._replace(key=tiling.split_heads(jnp.maximum(chosen, 0)))
        scores = scoring.modify(tiling.split_heads(jnp.where(found, scores, 0.0)), *where)
        return jnp.where(found, scores.reshape(chosen.shape), MASK_VALUE), where


def attend(problem: KernelInputs, keep: int) -> Result:
    """Ordinary autodiff applies to the output and the statistics. The selected indices get no gradient."""
    selection, dtype = Selection(problem, keep), problem.v.dtype

    @jax.checkpoint
    def attend_bundle(inputs: tuple[Bundle, Chosen]) -> tuple[Array, Lse, Array]:
        scores, _ = selection.scores(*inputs)
        p, sums = softmax.only_step(softmax.in_base_two(scores))
        out = product("tqk,tqkd->tqd", p.astype(dtype), selection.gather(selection.v, *inputs))
        out, lse, bits = softmax.finish(sums, out, split=not problem.scoring.is_plain)
        return out.astype(dtype), lse, bits

    return selection.tiling.unbundle_result(*lax.map(attend_bundle, (selection.tiling.bundles, selection.chosen)))


def _select(tiling: Tiling, bundle: Bundle, keep: int) -> Chosen:
    def visit(step: Array, so_far: tuple[Array, Chosen]) -> tuple[Array, Chosen]:
        scores, keys = _shortlist(tiling.scores(bundle, step), keep)
        scores, keys = (
            jnp.concatenate(x, -1) for x in zip(so_far, (scores, keys + tiling.first_key(bundle, step)), strict=True)
        )
        top, place = best(scores, keep)
        return top, jnp.take_along_axis(keys, place, axis=-1, mode="promise_in_bounds")

    shape = (*bundle.q.shape[:2], keep)
    return lax.fori_loop(0, bundle.steps, visit, (jnp.full(shape, MASK_VALUE, jnp.float32), jnp.full(shape, -1)))[1]


def _shortlist(scores: Float[Array, "*queries keys"], keep: int) -> tuple[Array, Array]:
    """Scores among which the best lie, in order, and their indices: the `keep` groups with the highest maxima."""
    *queries, keys = scores.shape
    group = math.gcd(keys, 16)
    if keys < 4 * keep * group:
        return scores, jnp.broadcast_to(jnp.arange(keys), scores.shape)
    groups = scores.reshape(*queries, -1, group)
    chosen = jnp.sort(best(groups.max(axis=-1), keep)[1], axis=-1)[..., None]
    shortlist = jnp.take_along_axis(groups, chosen, axis=-2, mode="promise_in_bounds")
    return shortlist.reshape(*queries, -1), (chosen * group + jnp.arange(group)).reshape(*queries, -1)


def best(scores: Array, keep: int) -> tuple[Array, Array]:
    """Stable, so that earlier keys win ties. Left alone, it would rank -0.0 under 0.0."""
    return lax.top_k(jnp.where(scores == 0, 0.0, scores), keep)
