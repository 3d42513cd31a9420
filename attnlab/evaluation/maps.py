"""Attention maps of queries by keys, pooled to a bounded size. They are exact, and take memory linear in the length."""

import dataclasses
import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt8

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.observing import histogram, reduce_weights
from attnlab.attention.parts import Part
from attnlab.attention.stats import Stats
from attnlab.data.batches import Batch
from attnlab.evaluation.losses import read_batch
from attnlab.evaluation.map_picture import TILE, draw_maps
from attnlab.kernels.scoring import static
from attnlab.kernels.tiling import Indices
from attnlab.models.sites import Site
from attnlab.sharding.placement import replicated

_QUERY_CHUNK = 4096  # this many queries are pooled at a time, which bounds the memory


class Axis(NamedTuple):
    """The queries or the keys of a map."""

    name: str  # "tokens", "source", "target", "latents" or "summaries"
    length: int
    cell: int  # how many of them a row or a column pools; the last may hold fewer

    @classmethod
    def pooled(cls, name: str, length: int, size: int) -> "Axis":
        """The finest pooling that has at most `size` cells."""
        return cls(name, length, cell=-(-length // size))

    @property
    def cells(self) -> int:
        return -(-self.length // self.cell)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Map:
    """One layer's pooled attention weights.

    A cell is the total weight on its keys, averaged over those of its queries that are not padding. So a row sums to 1
    over all panels, less whatever a sink logit takes.
    """

    panels: tuple[Float[Array, "heads rows columns"], ...]  # one for each axis of keys
    queries: Axis = static()
    keys: tuple[Axis, ...] = static()

    def at_site(self, site: Site) -> "Map":
        """This map with its axes named as a source, a target or latents, which a probe cannot tell from tokens."""
        keys = tuple(axis._replace(name=site.keys) if axis.name == "tokens" else axis for axis in self.keys)
        return Map(self.panels, self.queries._replace(name=site.queries), keys)


@jax.jit(static_argnames="size")
def pool(inputs: AttentionInputs, stats: Stats, size: int) -> Map:
    """A probe that gives the map of the batch's first row. An axis gets at most `size` cells, and summaries half."""
    queries = Axis.pooled("tokens", inputs.q.shape[1], size)
    row_of_query = jnp.arange(queries.length) // queries.cell
    queries_per_row = jnp.zeros(queries.cells).at[row_of_query].add(stats.visible[0] > 0)

    panels = []
    key_axes = []
    for parts in key_groups(inputs):
        key_count = inputs.key_shape(parts[0])[1]
        if parts[0].memory is None:
            keys = Axis.pooled("tokens", key_count, size)
        else:
            keys = Axis.pooled("summaries", key_count, -(-size // 2))
        totals = sum(_cell_totals(inputs, part, stats, queries, keys) for part in parts)
        panels.append(totals / jnp.maximum(queries_per_row, 1)[:, None])
        key_axes.append(keys)
    return Map(tuple(panels), queries, tuple(key_axes))


class MapDrawer:
    """Runs a model with `pool` as its probe, and draws the maps of a batch's first row for TensorBoard."""

    def __init__(self, structure: nnx.GraphDef, mesh: Mesh | None = None) -> None:
        def read_maps(weights: Any, batch: Batch) -> dict[str, Map]:
            model = nnx.merge(structure, weights)
            output, _, _ = read_batch(model, batch, probe=functools.partial(pool, size=TILE))
            maps = OrderedDict()  # jit would sort a plain dict
            for layer, stats in output.stats.items():
                if stats.observed is not None:
                    maps[layer] = stats.observed.at_site(model.site(layer))
            return maps

        self._read_maps = jax.jit(read_maps, out_shardings=mesh and replicated(mesh))

    def __call__(self, weights: Any, batch: Batch) -> UInt8[np.ndarray, "height width 3"] | None:
        """One picture of layers by heads, or None if no layer has a map."""
        first_row = jax.tree.map(lambda x: x[:1], batch)
        maps = jax.device_get(self._read_maps(weights, first_row))
        if not maps:
            return None
        return draw_maps({_caption(layer, pooled): pooled.panels for layer, pooled in maps.items()})


def key_groups(inputs: AttentionInputs) -> list[tuple[Part, ...]]:
    """The parts, grouped by the keys that they index: first those that read `inputs.k`, then each with a Memory."""
    without_memory = tuple(part for part in inputs.parts if part.memory is None)
    groups = [without_memory] if without_memory else []
    return groups + [(part,) for part in inputs.parts if part.memory is not None]


def select_queries(
    inputs: AttentionInputs, stats: Stats, first: Int[Array, ""] | int, count: int
) -> tuple[AttentionInputs, Any]:
    """The inputs for only `count` queries from `first` on, and the log-sum-exp of those queries."""
    if count == inputs.q.shape[1]:
        return inputs, stats.exact_lse

    def select(tree: Any, axis: int = 1) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(jnp.asarray(x), first, count, axis), tree)

    parts = tuple(
        dataclasses.replace(part, start=select(part.start), end=select(part.end), viewpoint=select(part.viewpoint))
        for part in inputs.parts
    )
    selected = dataclasses.replace(
        inputs, q=select(inputs.q), queries=select(inputs.queries), parts=parts, known_offset=None
    )
    return selected, select(stats.exact_lse, axis=2)


def _cell_totals(
    inputs: AttentionInputs, part: Part, stats: Stats, queries: Axis, keys: Axis
) -> Float[Array, "heads rows columns"]:
    """The weights of one part in the batch's first row, summed over each cell's keys and queries."""
    inputs = dataclasses.replace(inputs, parts=(part,))
    chunk_size = min(_QUERY_CHUNK, queries.length)
    chunk_count = -(-queries.length // chunk_size)

    def add_block(totals: Array, weights: Array, indices: Indices) -> Array:
        column_of_key = indices.key // keys.cell
        if inputs.top_k is not None or part.step > 1:
            return totals + histogram(weights, column_of_key, keys.cells)
        # The block's keys are consecutive, so they fall in a few columns, and the other columns need no work.
        column_count = min(weights.shape[-1] // keys.cell + 2, keys.cells)
        first_column = jnp.minimum(column_of_key[..., :1], keys.cells - column_count)
        block_totals = histogram(weights, column_of_key - first_column, column_count)
        return jax.vmap(_add_to_columns)(totals, block_totals, first_column.ravel())

    def add_chunk(chunk: Int[Array, ""], totals: Array) -> Array:
        # Every chunk has the same size, so the last one overlaps the one before. Those queries must not count twice.
        first = jnp.minimum(chunk * chunk_size, queries.length - chunk_size)
        query_index = first + jnp.arange(chunk_size)
        counted = (query_index >= chunk * chunk_size) & (stats.visible[0, query_index] > 0)

        selected, lse = select_queries(inputs, stats, first, chunk_size)
        [by_query] = reduce_weights(selected, lse, add_block, keys.cells, by_row=True)
        return totals.at[:, query_index // queries.cell].add(jnp.where(counted[:, None], by_query[0], 0))

    heads = inputs.q.shape[2]
    return lax.fori_loop(0, chunk_count, add_chunk, jnp.zeros((heads, queries.cells, keys.cells)))


def _add_to_columns(
    totals: Float[Array, "heads block_q columns"], update: Float[Array, "heads block_q few"], first_column: Array
) -> Float[Array, "heads block_q columns"]:
    update += lax.dynamic_slice_in_dim(totals, first_column, update.shape[2], axis=2)
    return lax.dynamic_update_slice_in_dim(totals, update, first_column, axis=2)


def _caption(layer: str, pooled: Map) -> str:
    lines = [layer, f"↓ {pooled.queries.length:,} {pooled.queries.name}"]
    lines += [f"→ {axis.length:,} {axis.name}" for axis in pooled.keys]
    return "\n".join(lines)
