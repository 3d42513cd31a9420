"""Cuts a kernel's inputs into tiles, for the XLA kernels.

A tile is `block_q` consecutive queries of one sequence, from all the query heads that read one key/value head. Its
rows are those heads' queries, one head after another. The pair of sequence and key/value head is its batch-head index.

A kernel takes a bundle of tiles at once, enough to keep every core busy. In each step, every tile of the bundle reads
its own next block of `block_kv` keys.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels.blocks import key_blocks
from attnlab.kernels.interface import KernelInputs, Result, pad_to_multiples
from attnlab.kernels.matmul import product
from attnlab.kernels.softmax import LOG2_E, MASK_VALUE, in_base_two

# A larger block multiplies faster, but more of it is masked at the ends of a span. So short spans take small blocks.
_BLOCK_FOR_SPANS_UP_TO = {32: 32, 128: 64, 1024: 128, 2048: 256}
_LARGEST_BLOCK = 512


class Sizes(NamedTuple):
    tiles: int  # in a bundle
    block_q: int
    block_kv: int

    @classmethod
    def choose(cls, inputs: KernelInputs, block_kv: int | None = None) -> "Sizes":
        """The sizes that suit these inputs. `block_kv` replaces the usual upper bound on a block of keys."""
        batch, queries, heads, _ = inputs.q.shape
        _, keys, kv_heads, _ = inputs.k.shape
        span = min(inputs.reach or keys, keys)
        block = next((size for longest, size in _BLOCK_FOR_SPANS_UP_TO.items() if span <= longest), _LARGEST_BLOCK)
        block_q = _even_piece(queries, block)
        block_kv = _even_piece(keys, block_kv or block)

        scores_per_step = 2**24
        if jax.default_backend() == "cpu":
            scores_per_step = 2**20 if block == _LARGEST_BLOCK else 2**19
        scores_per_tile = heads // kv_heads * block_q * block_kv
        all_tiles = batch * kv_heads * math.ceil(queries / block_q)
        tiles = _even_piece(all_tiles, max(scores_per_step // scores_per_tile, 1), multiple=1)
        return cls(tiles, block_q, block_kv)


class Bundle(NamedTuple):
    """The tiles that a kernel takes at once. In `Tiling.bundles`, each field has a leading axis over all bundles."""

    q: Float[Array, "tiles rows dim"]
    start: Int[Array, "tiles block_q"]
    end: Int[Array, "tiles block_q"]
    positions: Int[Array, "tiles block_q"]
    batch_head: Int[Array, "tiles"]  # batch * kv_heads + kv_head
    first_block: Int[Array, "tiles"]  # the first block of keys that each tile reads
    steps: Int[Array, ""]  # the most blocks that any of the tiles reads


class Indices(NamedTuple):
    """Where each score of a step lies: its batch row, its head, and the positions of its query and its key.

    Each broadcasts to [tiles, q_heads_per_kv_head, block_q, block_kv].
    """

    batch: Array
    head: Array
    query: Array
    key: Array


@dataclasses.dataclass
class Tiling:
    """The inputs as bundles of query tiles and as blocks of keys, with the scores of each step."""

    inputs: KernelInputs
    sizes: Sizes

    def __post_init__(self) -> None:
        inputs = self.inputs
        tiles, block_q, block_kv = self.sizes
        batch, _, self.kv_heads, _ = inputs.k.shape
        self.batch_heads = batch * self.kv_heads
        self.q_heads_per_kv_head = inputs.q.shape[2] // self.kv_heads

        self.k = self.cut(inputs.k, block_kv)
        self.v = self.cut(inputs.v, block_kv)
        self.key_positions = self._cut_indices(inputs.key_positions, block_kv)

        start = self._in_bundles(self._cut_indices(inputs.start, block_q))
        end = self._in_bundles(self._cut_indices(inputs.end, block_q))
        ranges = key_blocks(start, end, block_q, block_kv)
        first_block = ranges.first[..., 0]
        self.bundles = Bundle(
            q=self.bundle(inputs.q),
            start=start,
            end=end,
            positions=self._in_bundles(self._cut_indices(inputs.query_positions, block_q)),
            batch_head=jnp.arange(first_block.size).reshape(-1, tiles) % self.batch_heads,
            first_block=first_block,
            steps=(ranges.last[..., 0] - first_block).max(axis=1),
        )

    # Between the caller's layout and tiles.

    def cut(self, x: Float[Array, "batch length heads dim"], size: int) -> Float[Array, "blocks*batch_heads rows dim"]:
        """Cuts the length into blocks of `size`. Entry `block * batch_heads + batch_head` is one tile."""
        x = pad_to_multiples(x, 1, size)
        batch, length, heads, dim = x.shape
        x = x.reshape(batch, length // size, size, self.kv_heads, -1, dim).transpose(1, 0, 3, 4, 2, 5)
        return x.reshape(-1, heads // self.kv_heads * size, dim)

    def join(self, x: Float[Array, "blocks*batch_heads rows dim"], like: Array) -> Array:
        """Undoes `cut`, giving the batch, the length and the heads of `like`."""
        batch, length, heads, _ = like.shape
        _, rows, dim = x.shape
        size = rows * self.kv_heads // heads
        x = x[: math.ceil(length / size) * self.batch_heads].reshape(-1, batch, heads, size, dim)
        return x.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, dim)[:, :length]

    def bundle(self, x: Float[Array, "batch queries heads dim"]) -> Float[Array, "bundles tiles rows dim"]:
        return self._in_bundles(self.cut(x, self.sizes.block_q))

    def bundle_per_query(self, x: Float[Array, "batch heads queries"]) -> Float[Array, "bundles tiles rows"]:
        return self.bundle(x.mT[..., None])[..., 0]

    def unbundle(self, x: Float[Array, "bundles tiles rows dim"]) -> Float[Array, "batch queries heads dim"]:
        return self.join(jax.lax.collapse(x, 0, 2), self.inputs.q)

    def unbundle_result(self, result: Result) -> Result:
        """The whole result, from the stacked results of all bundles."""
        return result.map(self.unbundle, lambda x: self.unbundle(x[..., None])[..., 0].mT)

    def split_heads(self, x: Float[Array, "tiles rows keys"]) -> Float[Array, "tiles q_heads block_q keys"]:
        """Separates a tile's rows by query head, so that `Indices` broadcast against them."""
        return x.reshape(self.sizes.tiles, self.q_heads_per_kv_head, self.sizes.block_q, -1)

    def join_heads(self, x: Float[Array, "tiles q_heads block_q keys"]) -> Float[Array, "tiles rows keys"]:
        """Undoes `split_heads`."""
        return jax.lax.collapse(x, 1, 3)

    def _in_bundles(self, x: Array) -> Array:
        return pad_to_multiples(x, self.sizes.tiles).reshape(-1, self.sizes.tiles, *x.shape[1:])

    def _cut_indices(self, x: Int[Array, "batch groups length"], size: int) -> Int[Array, "blocks*batch_heads size"]:
        per_kv_head = jnp.repeat(x, self.kv_heads // x.shape[1], axis=1)
        return self.cut(per_kv_head.mT[..., None], size)[..., 0]

    # One step of a bundle.

    def blocks(self, bundle: Bundle, step: Array | int) -> Int[Array, "tiles"]:
        """Each tile's index into `k`, `v` and `key_positions`. Past the end it is the last block, all masked."""
        last_block = len(self.k) // self.batch_heads - 1
        return jnp.minimum(bundle.first_block + step, last_block) * self.batch_heads + bundle.batch_head

    def first_key(self, bundle: Bundle, step: Array | int) -> Int[Array, "tiles 1 1"]:
        """The row of `inputs.k` at which each tile's block starts."""
        return (bundle.first_block + step)[:, None, None] * self.sizes.block_kv

    def indices(self, bundle: Bundle, step: Array | int) -> Indices:
        batch, kv_head = jnp.divmod(bundle.batch_head[:, None, None, None], self.kv_heads)
        head = kv_head * self.q_heads_per_kv_head + jnp.arange(self.q_heads_per_kv_head)[:, None, None]
        return Indices(
            batch=batch,
            head=head % self.inputs.scoring.heads,  # a strided part repeats the heads for each remainder
            query=bundle.positions[:, None, :, None],
            key=self.key_positions[self.blocks(bundle, step)][:, None, None, :],
        )

    def dot_products(self, bundle: Bundle, step: Array) -> Float[Array, "tiles rows block_kv"]:
        return product("tqd,tkd->tqk", bundle.q, self.k[self.blocks(bundle, step)])

    def scores(self, bundle: Bundle, step: Array) -> Float[Array, "tiles rows block_kv"]:
        """The masked scores, good only for ranking keys: plain ones are not yet scaled."""
        return jnp.where(self._in_span(bundle, step), self._unmasked_scores(bundle, step), MASK_VALUE)

    def scores_and_gain(self, bundle: Bundle, step: Array) -> tuple[Float[Array, "tiles rows block_kv"], float]:
        """The masked scores and the gain, as `softmax.step` takes them. Their product is in base 2."""
        scoring = self.inputs.scoring
        if scoring.is_plain:
            return self.scores(bundle, step), scoring.scale * LOG2_E
        # The spans must be applied last. Otherwise XLA computes the scores again for each of their uses.
        return jnp.where(self._in_span(bundle, step), in_base_two(self._unmasked_scores(bundle, step)), MASK_VALUE), 1.0

    def dropout_factor(self, bundle: Bundle, step: Array) -> Float[Array, "tiles rows block_kv"] | None:
        """What dropout multiplies each weight by, or None without dropout."""
        key_rows = self.first_key(bundle, step)[..., None] + jnp.arange(self.sizes.block_kv)
        factor = self.inputs.scoring.dropout_factor(*self.indices(bundle, step), key_rows)
        return None if factor is None else self.join_heads(factor)

    def _in_span(self, bundle: Bundle, step: Array) -> Bool[Array, "tiles rows block_kv"]:
        def within_block(bound: Int[Array, "tiles block_q"]) -> Int[Array, "tiles rows 1"]:
            return jnp.tile(bound, (1, self.q_heads_per_kv_head))[..., None] - self.first_key(bundle, step)

        key = jnp.arange(self.sizes.block_kv)
        return (key >= within_block(bundle.start)) & (key < within_block(bundle.end))

    def _unmasked_scores(self, bundle: Bundle, step: Array) -> Float[Array, "tiles rows block_kv"]:
        scoring = self.inputs.scoring
        dot_products = self.dot_products(bundle, step)
        if scoring.is_plain:
            return dot_products
        scores = scoring.modify(self.split_heads(dot_products) * scoring.scale, *self.indices(bundle, step))
        return self.join_heads(scores)


def _even_piece(total: int, most: int, multiple: int = 16) -> int:
    """The size of the fewest equal pieces of about `most` that cover `total`, so that little of the last is padding."""
    pieces = math.ceil(total / most)
    return min(math.ceil(total / pieces / multiple) * multiple, total)
