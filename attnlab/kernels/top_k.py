"""Top-k attention: each query attends to its highest-scoring keys, in memory that grows as length times k."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.interface import KernelInputs, Result
from attnlab.kernels.matmul import product
from attnlab.kernels.softmax import MASK_VALUE
from attnlab.kernels.tiling import Bundle, Indices, Sizes, Tiling

_BLOCK_KV = 2048  # selecting costs least per key when a block is much longer than k
_GROUP = 16  # the most keys in one of the groups from which a shortlist is made

type Chosen = Int[Array, "tiles rows top_k"]  # rows of `k`, best first, and -1 where a query sees fewer keys


class Selection:
    """Each query's `top_k` highest-scoring keys within its span. Ties go to the lowest index."""

    def __init__(self, inputs: KernelInputs, top_k: int) -> None:
        keys = inputs.k.shape[1]
        self.tiling = Tiling(inputs, Sizes.choose(inputs, _BLOCK_KV))
        frozen = Tiling(lax.stop_gradient(inputs), self.tiling.sizes)
        chosen = lax.map(lambda bundle: _select(frozen, bundle, min(top_k, keys)), frozen.bundles)
        self.chosen = checkpoint_name(chosen, "selection")  # a scan over layers keeps what is named
        # These hold the whole length in one block, so that a query can gather from anywhere in it.
        self.k = self.tiling.cut(inputs.k, keys)
        self.v = self.tiling.cut(inputs.v, keys)

    def gather(self, x: Array, bundle: Bundle, chosen: Chosen) -> Float[Array, "tiles rows top_k dim"]:
        """The chosen rows of `self.k` or `self.v`."""
        return x[bundle.batch_head[:, None, None], jnp.maximum(chosen, 0)]

    def scores(self, bundle: Bundle, chosen: Chosen) -> tuple[Float[Array, "tiles rows top_k"], Indices]:
        """The natural scores of the chosen keys, and where they lie. A key's position is taken to be its row."""
        tiling = self.tiling
        scoring = tiling.inputs.scoring
        found = chosen >= 0
        scaled = product("tqd,tqkd->tqk", bundle.q, self.gather(self.k, bundle, chosen)) * scoring.scale
        indices = tiling.indices(bundle, 0)._replace(key=tiling.split_heads(jnp.maximum(chosen, 0)))
        scores = scoring.modify(tiling.split_heads(jnp.where(found, scaled, 0.0)), *indices)
        return jnp.where(found, scores.reshape(chosen.shape), MASK_VALUE), indices


def attend(inputs: KernelInputs, top_k: int) -> Result:
    """Top-k attention, with all statistics. Ordinary autodiff applies; the selected indices get no gradient."""
    selection = Selection(inputs, top_k)
    dtype = inputs.v.dtype

    @jax.checkpoint
    def attend_bundle(bundled: tuple[Bundle, Chosen]) -> Result:
        bundle, chosen = bundled
        scores, indices = selection.scores(bundle, chosen)
        p, state = softmax.only_step(softmax.in_base_two(scores))
        factor = inputs.scoring.dropout_factor(*indices, key_row=indices.key)
        p = softmax.dropped(p, None if factor is None else factor.reshape(p.shape))
        out = product("tqk,tqkd->tqd", p.astype(dtype), selection.gather(selection.v, bundle, chosen))
        result = softmax.finish(state, out, split=not inputs.scoring.is_plain, with_stats=True)
        return result._replace(out=result.out.astype(dtype))

    return selection.tiling.unbundle_result(lax.map(attend_bundle, (selection.tiling.bundles, selection.chosen)))


def best(scores: Array, top_k: int) -> tuple[Array, Array]:
    """The highest scores and their indices. Earlier keys win ties, also between -0.0 and 0.0."""
    return lax.top_k(jnp.where(scores == 0, 0.0, scores), top_k)


def _select(tiling: Tiling, bundle: Bundle, top_k: int) -> Chosen:
    """Walks a bundle's blocks, and keeps each query's best keys so far."""

    def visit_block(step: Array, so_far: tuple[Array, Chosen]) -> tuple[Array, Chosen]:
        best_scores, best_keys = so_far
        new_scores, new_keys = _shortlist(tiling.scores(bundle, step), top_k)
        scores = jnp.concatenate([best_scores, new_scores], axis=-1)
        keys = jnp.concatenate([best_keys, new_keys + tiling.first_key(bundle, step)], axis=-1)
        best_scores, places = best(scores, top_k)
        return best_scores, jnp.take_along_axis(keys, places, axis=-1, mode="promise_in_bounds")

    tiles, rows, _ = bundle.q.shape
    shape = (tiles, rows, top_k)
    nothing = jnp.full(shape, MASK_VALUE, jnp.float32), jnp.full(shape, -1)
    _, chosen = lax.fori_loop(0, bundle.steps, visit_block, nothing)
    return chosen


def _shortlist(scores: Float[Array, "*queries keys"], top_k: int) -> tuple[Array, Array]:
    """A subset of the scores that contains the `top_k` best, in their order, and its indices.

    The keys are cut into groups. The best scores all lie in the `top_k` groups with the highest maxima, and finding
    those is much cheaper than ranking every key.
    """
    *queries, keys = scores.shape
    group_size = math.gcd(keys, _GROUP)
    if keys < 4 * top_k * group_size:  # too few keys would be left out to repay the work
        return scores, jnp.broadcast_to(jnp.arange(keys), scores.shape)
    groups = scores.reshape(*queries, -1, group_size)
    _, best_groups = best(groups.max(axis=-1), top_k)
    best_groups = jnp.sort(best_groups, axis=-1)[..., None]
    shortlist = jnp.take_along_axis(groups, best_groups, axis=-2, mode="promise_in_bounds")
    indices = best_groups * group_size + jnp.arange(group_size)
    return shortlist.reshape(*queries, -1), indices.reshape(*queries, -1)
