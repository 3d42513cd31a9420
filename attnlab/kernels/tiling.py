"""A problem cut into tiles for the XLA kernels.

A row is one key/value head of one sequence, with the `share` query heads that read it. A step of a kernel takes one
tile of queries and one block of keys from each of a bundle of rows: enough work to keep every core busy.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels.blocks import key_blocks
from attnlab.kernels.problem import Problem, Result, pad_to_multiples
from attnlab.kernels.softmax import HIDDEN


class Sizes(NamedTuple):
    rows: int
    tile: int
    block: int

    @classmethod
    def choose(cls, problem: Problem) -> "Sizes":
        (batch, queries, heads, _), (_, keys, kv_heads, _) = problem.q.shape, problem.k.shape
        scores_a_step, longest_side = (2**19, 256) if jax.default_backend() == "cpu" else (2**24, 1024)
        # Half the longest span: larger blocks would be mostly masked.
        side = min(max(2 ** math.ceil(math.log2(min(problem.reach or keys, keys))) // 2, 64), longest_side)
        tile, block = min(side, queries), min(side, keys)
        wanted = scores_a_step / (heads // kv_heads * tile * block)
        divisors = [n for n in range(1, batch * kv_heads + 1) if batch * kv_heads % n == 0]
        return cls(min(divisors, key=lambda n: abs(math.log(n / wanted))), tile, block)


class Tile(NamedTuple):
    """One tile of queries. As `Tiling.tiles`, each field has a leading axis over all tiles."""

    q: Float[Array, "rows share*tile dim"]
    start: Int[Array, "rows tile"]
    end: Int[Array, "rows tile"]
    positions: Int[Array, "rows tile"]
    bundle: Int[Array, ""]
    first: Int[Array, ""]  # it visits the blocks [first, last), numbered through all bundles
    last: Int[Array, ""]


class Indices(NamedTuple):
    """Where each score of a step lies, as the caller counts. Each broadcasts to [rows, share, tile, block]."""

    batch: Array
    head: Array
    query: Array
    key: Array


@dataclasses.dataclass
class Tiling:
    problem: Problem
    sizes: Sizes

    def __post_init__(self) -> None:
        problem, (rows, tile, block) = self.problem, self.sizes
        self.batch, queries, self.heads, _ = problem.q.shape
        _, keys, self.kv_heads, _ = problem.k.shape
        self.share = self.heads // self.kv_heads
        self.bundles, self.tile_count, self.block_count = (
            self.batch * self.kv_heads // rows,
            -(-queries // tile),
            -(-keys // block),
        )
        self.k, self.v = (self.cut(x, block) for x in (problem.k, problem.v))
        self.key_positions = self._cut_indices(problem.key_positions, block)
        start, end, positions = (
            self._cut_indices(x, tile) for x in (problem.start, problem.end, problem.query_positions)
        )
        visits = key_blocks(start.reshape(-1), end.reshape(-1), rows * tile, block)
        bundle = jnp.arange(len(start)) // self.tile_count
        first, last = (bundle * self.block_count + x for x in (visits.first, visits.last))
        self.tiles = Tile(self.cut(problem.q, tile), start, end, positions, bundle, first, last)

    def cut(self, x: Float[Array, "batch length heads dim"], size: int) -> Float[Array, "pieces rows share*size dim"]:
        x = pad_to_multiples(x, 1, size)
        batch, length, heads, dim = x.shape
        x = x.reshape(batch, length // size, size, self.kv_heads, -1, dim).transpose(0, 3, 1, 4, 2, 5)
        x = x.reshape(self.bundles, self.sizes.rows, length // size, -1, dim).swapaxes(1, 2)
        return x.reshape(-1, self.sizes.rows, heads // self.kv_heads * size, dim)

    def join(
        self, x: Float[Array, "pieces rows share*size dim"], like: Array
    ) -> Float[Array, "batch length heads dim"]:
        """Undoes `cut`."""
        heads, dim, pieces = like.shape[2], x.shape[-1], len(x) // self.bundles
        x = x.reshape(self.bundles, pieces, self.sizes.rows, -1, dim).swapaxes(1, 2)
        x = x.reshape(self.batch, self.kv_heads, pieces, heads // self.kv_heads, -1, dim).transpose(0, 2, 4, 1, 3, 5)
        return x.reshape(self.batch, -1, heads, dim)[:, : like.shape[1]]

    def cut_per_query(self, x: Float[Array, "batch heads queries"]) -> Float[Array, "tiles rows share*tile"]:
        return self.cut(x.mT[..., None], self.sizes.tile)[..., 0]

    def join_result(self, out: Float[Array, "tiles rows share*tile dim"], *per_query: Array) -> Result:
        return Result(
            self.join(out, self.problem.q), *(self.join(x[..., None], self.problem.q)[..., 0].mT for x in per_query)
        )

    def _cut_indices(self, x: Int[Array, "batch groups length"], size: int) -> Int[Array, "pieces rows size"]:
        return self.cut(jnp.repeat(x, self.kv_heads // x.shape[1], axis=1).mT[..., None], size)[..., 0]

    def indices(self, tile: Tile, block: Int[Array, ""]) -> Indices:
        row = (tile.bundle * self.sizes.rows + jnp.arange(self.sizes.rows))[:, None, None, None]
        head = (row % self.kv_heads * self.share + jnp.arange(self.share)[:, None, None]) % self.problem.scoring.heads
        key = self.key_positions[block][:, None, None, :]
        return Indices(row // self.kv_heads, head, tile.positions[:, None, :, None], key)

    def split_heads(self, x: Float[Array, "rows share*tile block"]) -> Float[Array, "rows share tile block"]:
        return x.reshape(self.sizes.rows, self.share, self.sizes.tile, -1)

    def mask(self, tile: Tile, block: Int[Array, ""]) -> Bool[Array, "rows share*tile block"]:
        key = block % self.block_count * self.sizes.block + jnp.arange(self.sizes.block)
        start, end = (jnp.tile(x, (1, self.share))[..., None] for x in (tile.start, tile.end))
        return (key >= start) & (key < end)

    def scores(self, tile: Tile, block: Int[Array, ""]) -> tuple[Float[Array, "rows share*tile block"], float]:
        """A step's masked scores, and the positive factor that is still to be applied to them."""
        scoring, scores = self.problem.scoring, product("rqd,rkd->rqk", tile.q, self.k[block])
        if not scoring.is_plain:
            modified = scoring.modify(self.split_heads(scores) * scoring.scale, *self.indices(tile, block))
            scores = jnp.maximum(modified, HIDDEN).reshape(scores.shape)
        return jnp.where(self.mask(tile, block), scores, HIDDEN), scoring.scale if scoring.is_plain else 1.0


def product(subscripts: str, a: Array, b: Array) -> Array:
    """A matrix product summed in float32. Float32 inputs keep their precision on accelerators too."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)
