"""Attention maps of queries by keys, pooled to a bounded size. They are exact, and take memory linear in the length."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt8
from matplotlib.figure import Figure
from matplotlib.transforms import IdentityTransform

from attnlab.attention.attend import Stats
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.observing import histogram, reduce_weights
from attnlab.attention.parts import Part
from attnlab.data.batches import Batch
from attnlab.evaluation.losses import read_batch
from attnlab.kernels.scoring import static
from attnlab.kernels.tiling import Indices
from attnlab.models.config import Model
from attnlab.models.mixers.perceiver import Perceiver
from attnlab.plots import to_pixels
from attnlab.sharding.placement import replicated

FAINTEST = 1e-4  # the weight at which the colour scale begins
_QUERIES_AT_ONCE = 4096
_TILE, _GAP, _LEFT, _TOP = 128, 6, 170, 24  # of the picture, in pixels


class Axis(NamedTuple):
    name: str  # "tokens", "source", "target", "latents" or "summaries"
    length: int
    cell: int  # how many of them a row or a column pools; the last may hold fewer

    @classmethod
    def pooled(cls, name: str, length: int, size: int) -> "Axis":
        return cls(name, length, -(-length // size))

    @property
    def cells(self) -> int:
        return -(-self.length // self.cell)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Map:
    """A cell is the weight on its keys, averaged over its queries but for padding: a row sums to 1 over the panels."""

    panels: tuple[Float[Array, "heads rows columns"], ...]  # one for each axis of keys
    queries: Axis = static()
    keys: tuple[Axis, ...] = static()


def key_groups(call: AttentionInputs) -> list[tuple[Part, ...]]:
    """The parts that share an axis of keys: those that read the call's own, then each that brings its own."""
    own = tuple(part for part in call.parts if part.memory is None)
    return ([own] if own else []) + [(part,) for part in call.parts if part.memory is not None]


def select_queries(call: AttentionInputs, first: Int[Array, ""] | int, count: int) -> AttentionInputs:
    if count == call.q.shape[1]:
        return call

    def cut(x: Array | int) -> Array:
        return lax.dynamic_slice_in_dim(jnp.asarray(x), first, count, axis=1)

    parts = tuple(
        dataclasses.replace(part, start=cut(part.start), end=cut(part.end), viewpoint=jax.tree.map(cut, part.viewpoint))
        for part in call.parts
    )
    queries = jax.tree.map(cut, call.queries)
    return dataclasses.replace(call, q=cut(call.q), queries=queries, parts=parts, known_offset=None)


@jax.jit(static_argnames="size")
def pool(call: AttentionInputs, stats: Stats, size: int) -> Map:
    """A probe for the batch's first row. Axes get at most `size` cells, and summaries half as many."""
    queries, panels, keys = Axis.pooled("tokens", call.q.shape[1], size), [], []
    counted = stats.visible[0] > 0
    counts = jnp.zeros(queries.cells).at[jnp.arange(queries.length) // queries.cell].add(counted)
    for parts in key_groups(call):
        name, cells = ("tokens", size) if parts[0].memory is None else ("summaries", -(-size // 2))
        keys.append(Axis.pooled(name, call.key_shape(parts[0])[1], cells))
        sums = [_sum_cells(dataclasses.replace(call, parts=(part,)), stats, queries, keys[-1]) for part in parts]
        panels.append(sum(sums) / jnp.maximum(counts, 1)[:, None])
    return Map(tuple(panels), queries, tuple(keys))


def name_axes(config: Model, maps: Mapping[str, Map]) -> dict[str, Map]:
    """Says which axes are a source, a target or latents: a probe cannot tell those from tokens."""
    named = OrderedDict()  # jit sorts a plain dict
    for index, (layer, each) in enumerate(maps.items()):
        sides = {"encoder": ("source", "source"), "decoder": ("target", "target"), "cross": ("target", "source")}
        rows, columns = sides.get(layer.partition("_")[0], ("tokens", "tokens"))
        if isinstance(config.attention, Perceiver):
            writes = config.shape == "encoder" and index == config.layers - 1
            rows, columns = "tokens" if writes else "latents", "latents" if index else "tokens"
        keys = tuple(axis._replace(name=columns) if axis.name == "tokens" else axis for axis in each.keys)
        named[layer] = Map(each.panels, each.queries._replace(name=rows), keys)
    return named


def shades(weights: Float[Array | np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """0 for no weight, then 1 to 255 on a logarithmic scale from FAINTEST to 1."""
    weights = np.nan_to_num(weights)
    level = 1 - np.log(np.clip(weights, FAINTEST, 1)) / np.log(FAINTEST)
    return np.where(weights > 0, 1 + np.rint(254 * level), 0).astype(np.uint8)


def palette() -> UInt8[np.ndarray, "256 3"]:
    """The colour of each shade."""
    colours = matplotlib.colormaps["YlGnBu"](np.linspace(0, 1, 255), bytes=True)[:, :3]
    return np.concatenate([np.full((1, 3), 243, np.uint8), colours])


class MapDrawer:
    """Draws the maps of a batch's first row, as one picture of layers by heads."""

    def __init__(self, structure: nnx.GraphDef, mesh: Mesh | None = None) -> None:
        def read(weights: Any, batch: Batch) -> dict[str, Map]:
            model = nnx.merge(structure, weights)
            stats = read_batch(model, batch, probe=functools.partial(pool, size=_TILE))[0].stats
            return name_axes(model.config, {layer: each.observed for layer, each in stats.items()})

        self._read = jax.jit(read, out_shardings=mesh and replicated(mesh))

    def __call__(self, weights: Any, batch: Batch) -> UInt8[np.ndarray, "height width 3"]:
        maps = jax.device_get(self._read(weights, jax.tree.map(lambda x: x[:1], batch)))
        strips = {layer: _strip(each.panels) for layer, each in maps.items()}
        heads, step = len(next(iter(strips.values()))), max(strip.shape[2] for strip in strips.values()) + 2 * _GAP
        height, width = _TOP + len(maps) * (_TILE + _GAP), _LEFT + heads * step
        figure = Figure(figsize=(width / 64, height / 64), dpi=64)  # a power of two, so that the size is exact
        write = functools.partial(figure.text, transform=IdentityTransform(), fontsize=13, va="center")
        for head in range(heads):
            write(_LEFT + head * step, height - _TOP / 2, f"head {head}")
        for row, (layer, each) in enumerate(maps.items()):
            bottom = height - _TOP - row * (_TILE + _GAP) - _TILE
            keys = "\n".join(f"→ {axis.length:,} {axis.name}" for axis in each.keys)
            write(_GAP, bottom + _TILE / 2, f"{layer}\n↓ {each.queries.length:,} {each.queries.name}\n{keys}")
            for head, tile in enumerate(strips[layer]):
                figure.figimage(tile, _LEFT + head * step, bottom, origin="upper")
        return to_pixels(figure)


def _sum_cells(call: AttentionInputs, stats: Stats, queries: Axis, keys: Axis) -> Float[Array, "heads rows columns"]:
    """Of a call with one part."""
    count = min(_QUERIES_AT_ONCE, queries.length)

    def add_block(sums: Array, weights: Array, where: Indices) -> Array:
        bins = where.key // keys.cell
        if call.top_k is not None or call.parts[0].step > 1:
            return sums + histogram(weights, bins, keys.cells)
        # Consecutive keys fall in a few columns, so the others need no work.
        reached = min(weights.shape[-1] // keys.cell + 2, keys.cells)
        first = jnp.minimum(bins[..., :1], keys.cells - reached)
        return jax.vmap(_add_from)(sums, histogram(weights, bins - first, reached), first.ravel())

    def add_queries(turn: Int[Array, ""], totals: Array) -> Array:
        first = jnp.minimum(turn * count, queries.length - count)  # the last turn overlaps the one before
        index = first + jnp.arange(count)
        lse = jax.tree.map(lambda x: x[..., index], stats.exact_lse)
        [sums] = reduce_weights(select_queries(call, first, count), lse, add_block, keys.cells, by_row=True)
        fresh = (index >= turn * count) & (stats.visible[0, index] > 0)
        return totals.at[:, index // queries.cell].add(jnp.where(fresh[:, None], sums[0], 0))

    zeros = jnp.zeros((call.q.shape[2], queries.cells, keys.cells))
    return lax.fori_loop(0, -(-queries.length // count), add_queries, zeros)


def _add_from(sums: Float[Array, "share tile columns"], near: Float[Array, "share tile few"], first: Array) -> Array:
    near += lax.dynamic_slice_in_dim(sums, first, near.shape[2], axis=2)
    return lax.dynamic_update_slice_in_dim(sums, near, first, axis=2)


def _strip(panels: Sequence[Float[Array, "heads rows columns"]]) -> UInt8[np.ndarray, "heads height width 3"]:
    """Each head's panels side by side, stretched to a tile."""
    pieces = []
    for index, panel in enumerate(panels):
        width = _TILE // 2 if index else _TILE
        rows, columns = (np.arange(n) * have // n for n, have in zip((_TILE, width), panel.shape[1:], strict=True))
        colours = palette()[shades(panel)[:, rows[:, None], columns]]
        pieces.append(np.pad(colours, ((0, 0), (0, 0), (_GAP // 2 if index else 0, 0), (0, 0)), constant_values=255))
    return np.concatenate(pieces, axis=2)
