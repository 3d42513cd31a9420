"""A problem cut into tiles for the XLA kernels.

A tile is a run of queries from the `share` heads that read one key/value head of one sequence, its lane. Kernels take
a bundle of tiles at once, enough to keep every core busy, and in each step every tile reads its own next key block.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels.blocks import key_blocks
from attnlab.kernels.interface import KernelInputs, Lse, Result, pad_to_multiples
from attnlab.kernels.softmax import LOG2_E, MASK_VALUE, in_base_two


class Sizes(NamedTuple):
    tiles: int  # in a bundle
    tile: int  # queries
    block: int  # keys

    @classmethod
    def choose(cls, problem: KernelInputs, block: int | None = None) -> "Sizes":
        (batch, queries, heads, _), (_, keys, kv_heads, _) = problem.q.shape, problem.k.shape
        # A larger block multiplies faster, but more of it is masked at the ends of a span.
        span = min(problem.reach or keys, keys)
        side = 32 if span <= 32 else 64 if span <= 128 else 128 if span <= 1024 else 256 if span <= 2048 else 512
        tile, block = _even_piece(queries, side), _even_piece(keys, block or side)
        scores_a_step = (2**20 if side == 512 else 2**19) if jax.default_backend() == "cpu" else 2**24
        wanted = max(scores_a_step // (heads // kv_heads * tile * block), 1)
        return cls(_even_piece(batch * kv_heads * math.ceil(queries / tile), wanted, multiple=1), tile, block)


class Bundle(NamedTuple):
    """As `Tiling.bundles`, each field has a leading axis over all bundles."""

    q: Float[Array, "tiles share*tile dim"]
    start: Int[Array, "tiles tile"]
    end: Int[Array, "tiles tile"]
    positions: Int[Array, "tiles tile"]
    lane: Int[Array, "tiles"]
    first_block: Int[Array, "tiles"]
    steps: Int[Array, ""]  # the most that any of its tiles needs


class Indices(NamedTuple):
    """Where each score of a step lies, as the caller counts. Each broadcasts to [tiles, share, tile, block]."""

    batch: Array
    head: Array
    query: Array
    key: Array


@dataclasses.dataclass
class Tiling:
    problem: KernelInputs
    sizes: Sizes

    def __post_init__(self) -> None:
        problem, (tiles, tile, block) = self.problem, self.sizes
        self.batch, _, self.kv_heads, _ = problem.k.shape
        self.lanes, self.share = self.batch * self.kv_heads, problem.q.shape[2] // self.kv_heads
        self.k, self.v = (self.cut(x, block) for x in (problem.k, problem.v))
        self.key_positions = self._cut_indices(problem.key_positions, block)
        spans = (problem.start, problem.end, problem.query_positions)
        start, end, positions = (self._in_bundles(self._cut_indices(x, tile)) for x in spans)
        first, last = (x[..., 0] for x in key_blocks(start, end, tile, block)[:2])
        lane = jnp.arange(first.size).reshape(-1, tiles) % self.lanes
        self.bundles = Bundle(self.bundle(problem.q), start, end, positions, lane, first, (last - first).max(axis=1))

    def cut(self, x: Float[Array, "batch length heads dim"], size: int) -> Float[Array, "pieces*lanes share*size dim"]:
        x = pad_to_multiples(x, 1, size)
        batch, length, heads, dim = x.shape
        x = x.reshape(batch, length // size, size, self.kv_heads, -1, dim).transpose(1, 0, 3, 4, 2, 5)
        return x.reshape(-1, heads // self.kv_heads * size, dim)

    def join(self, x: Float[Array, "pieces*lanes share*size dim"], like: Array) -> Array:
        """Undoes `cut`, to the batch, length and heads of `like`."""
        (batch, length, heads), dim = like.shape[:3], x.shape[-1]
        size = x.shape[1] * self.kv_heads // heads
        x = x[: math.ceil(length / size) * self.lanes].reshape(-1, batch, heads, size, dim)
        return x.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, dim)[:, :length]

    def bundle(self, x: Float[Array, "batch queries heads dim"]) -> Float[Array, "bundles tiles share*tile dim"]:
        return self._in_bundles(self.cut(x, self.sizes.tile))

    def bundle_per_query(self, x: Float[Array, "batch heads queries"]) -> Float[Array, "bundles tiles share*tile"]:
        return self.bundle(x.mT[..., None])[..., 0]

    def unbundle(self, x: Float[Array, "bundles tiles share*tile dim"]) -> Float[Array, "batch queries heads dim"]:
        return self.join(x.reshape(-1, *x.shape[2:]), self.problem.q)

    def unbundle_result(self, out: Float[Array, "bundles tiles share*tile dim"], lse: Lse, bits: Array) -> Result:
        return Result(self.unbundle(out), *jax.tree.map(lambda x: self.unbundle(x[..., None])[..., 0].mT, (lse, bits)))

    def _in_bundles(self, x: Array) -> Array:
        return pad_to_multiples(x, self.sizes.tiles).reshape(-1, self.sizes.tiles, *x.shape[1:])

    def _cut_indices(self, x: Int[Array, "batch groups length"], size: int) -> Int[Array, "pieces*lanes size"]:
        return self.cut(jnp.repeat(x, self.kv_heads // x.shape[1], axis=1).mT[..., None], size)[..., 0]

    def blocks(self, bundle: Bundle, step: Array | int) -> Int[Array, "tiles"]:
        """Indexes `k`, `v` and `key_positions`. A tile that has run out of blocks reads its last, all masked."""
        return jnp.minimum(bundle.first_block + step, len(self.k) // self.lanes - 1) * self.lanes + bundle.lane

    def first_key(self, bundle: Bundle, step: Array | int) -> Int[Array, "tiles 1 1"]:
        return (bundle.first_block + step)[:, None, None] * self.sizes.block

    def indices(self, bundle: Bundle, step: Array | int) -> Indices:
        batch, kv_head = jnp.divmod(bundle.lane[:, None, None, None], self.kv_heads)
        head = (kv_head * self.share + jnp.arange(self.share)[:, None, None]) % self.problem.scoring.heads
        key = self.key_positions[self.blocks(bundle, step)]
        return Indices(batch, head, bundle.positions[:, None, :, None], key[:, None, None, :])

    def split_heads(self, x: Float[Array, "tiles share*tile block"]) -> Float[Array, "tiles share tile block"]:
        return x.reshape(self.sizes.tiles, self.share, self.sizes.tile, -1)

    def mask(self, bundle: Bundle, step: Array) -> Bool[Array, "tiles share*tile block"]:
        key, first = jnp.arange(self.sizes.block), self.first_key(bundle, step)
        start, end = (jnp.tile(x, (1, self.share))[..., None] - first for x in (bundle.start, bundle.end))
        return (key >= start) & (key < end)

    def dot_products(self, bundle: Bundle, step: Array) -> Float[Array, "tiles share*tile block"]:
        return product("tqd,tkd->tqk", bundle.q, self.k[self.blocks(bundle, step)])

    def scores(self, bundle: Bundle, step: Array) -> Float[Array, "tiles share*tile block"]:
        """A step's masked scores, for ranking. Plain ones are not yet scaled."""
        return jnp.where(self.mask(bundle, step), self._unmasked_scores(bundle, step), MASK_VALUE)

    def scores_and_gain(self, bundle: Bundle, step: Array) -> tuple[Float[Array, "tiles share*tile block"], float]:
        """As `softmax.step` takes them: their product is in base 2."""
        scoring = self.problem.scoring
        if scoring.is_plain:
            return self.scores(bundle, step), scoring.scale * LOG2_E
        # With the mask anywhere but last, XLA works out the scores again for each of their uses.
        return jnp.where(self.mask(bundle, step), in_base_two(self._unmasked_scores(bundle, step)), MASK_VALUE), 1.0

    def _unmasked_scores(self, bundle: Bundle, step: Array) -> Float[Array, "tiles share*tile block"]:
        scoring, scores = self.problem.scoring, self.dot_products(bundle, step)
        if scoring.is_plain:
            return scores
        modified = scoring.modify(self.split_heads(scores) * scoring.scale, *self.indices(bundle, step))
        return modified.reshape(scores.shape)


def product(subscripts: str, a: Array, b: Array) -> Array:
    """A matrix product summed in float32. Float32 inputs keep their precision on accelerators too."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def _even_piece(total: int, most: int, multiple: int = 16) -> int:
    """The size of the fewest equal pieces that cover `total`, so that little of the last is padding."""
    return min(math.ceil(total / math.ceil(total / most) / multiple) * multiple, total)
