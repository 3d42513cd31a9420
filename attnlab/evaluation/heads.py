"""Attention statistics, reduced over queries for each layer and head.

`sum_heads` reduces one batch, `combine` joins batches, and `head_means` gives the final values.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attnlab.attention.backends import Backend
from attnlab.attention.stats import Stats
from attnlab.evaluation.by_layer import ByLayer
from attnlab.models.config import Model

type PerLayer = list[Float[np.ndarray, "heads *bins"] | None]
"""One measure: an array for each layer, or None for a layer that lacks it. Layers may differ in their heads."""


class HeadSums(NamedTuple):
    """One layer's statistics, reduced over the queries that count."""

    totals: dict[str, Float[Array, "heads *bins"]]  # each measure's sum over queries
    counts: dict[str, Float[Array, "heads"]]  # the number of queries in each of those sums
    backend: Backend | None
    max_logit: Float[Array, "heads"] | None = None  # a maximum, not a sum. None where the backend does not give it


def sum_heads(config: Model, stats: Mapping[str, Stats], scored: Bool[Array, "batch outputs"]) -> ByLayer[HeadSums]:
    """Reduces one batch's statistics, in the order of the layers.

    In a decoder only the scored queries count, so that overlapping windows count each token once. In other models, and
    in a layer whose queries are not the model's outputs, every query that sees a key counts.
    """

    def sum_layer(layer_stats: Stats) -> HeadSums:
        is_decoders_output = config.shape == "decoder" and layer_stats.visible.shape == scored.shape
        return _sum_layer(layer_stats, scored[:, None] if is_decoders_output else True)

    return ByLayer.map(sum_layer, stats, together=config.scans_layers)


def combine(first: ByLayer[HeadSums], second: ByLayer[HeadSums]) -> ByLayer[HeadSums]:
    """Joins the sums of two batches, as JAX or as NumPy arrays. Everything adds but the largest logit."""

    def combine_sums(ours: HeadSums, theirs: HeadSums) -> HeadSums:
        return HeadSums(
            totals={name: total + theirs.totals[name] for name, total in ours.totals.items()},
            counts={name: count + theirs.counts[name] for name, count in ours.counts.items()},
            backend=ours.backend,
            max_logit=jax.tree.map(_maximum, ours.max_logit, theirs.max_logit),
        )

    return first.map_groups(combine_sums, second)


def empty_like(sums: ByLayer[HeadSums]) -> ByLayer[HeadSums]:
    """The sums of no queries, from which to start combining. Zeros would not do, as a logit may be negative."""

    def empty(like: HeadSums) -> HeadSums:
        zeros = jax.tree.map(jnp.zeros_like, like)
        return zeros._replace(max_logit=jax.tree.map(lambda x: x - jnp.inf, zeros.max_logit))

    return sums.map_groups(empty)


def head_means(sums: Mapping[str, HeadSums]) -> dict[str, PerLayer]:
    """Every measure that any layer has, averaged over queries. "max_logit" is the maximum over them."""
    by_layer = [_layer_means(layer_sums) for layer_sums in sums.values()]
    measures = dict.fromkeys(name for means in by_layer for name in means)
    return {name: [means.get(name) for means in by_layer] for name in measures}


def mean_over_heads(per_layer: Iterable[Float[np.ndarray, "heads"] | None]) -> float | None:
    """The mean over all heads of the layers that have the measure, or None if no layer has it."""
    present = [values for values in per_layer if values is not None]
    return float(np.concatenate(present).mean()) if present else None


def _sum_layer(stats: Stats, may_count: Bool[Array, "batch 1 queries"] | bool) -> HeadSums:
    counted = may_count & (stats.key_counts > 0)
    measures = {"entropy_bits": stats.entropy, "entropy_share": stats.entropy_share, **(stats.observed or {})}
    masks = dict.fromkeys(measures, counted)
    masks["entropy_share"] = counted & (stats.key_counts > 1)  # with one key, the largest possible entropy is 0

    totals = {name: _masked(values, masks[name], 0).sum(axis=(0, 2)) for name, values in measures.items()}
    heads = stats.entropy.shape[1]
    counts = {name: jnp.broadcast_to(mask.sum(axis=(0, 2)), heads) for name, mask in masks.items()}
    if stats.max_logit is None:
        return HeadSums(totals, counts, stats.backend)
    max_logit = _masked(stats.max_logit, counted, -jnp.inf).max(axis=(0, 2))
    return HeadSums(totals, counts, stats.backend, max_logit)


def _masked(
    values: Float[Array, "batch heads queries *bins"], counted: Bool[Array, "batch #heads queries"], fill: float
) -> Float[Array, "batch heads queries *bins"]:
    """Replaces the values of queries that do not count. Multiplying by 0 would keep a padding query's NaN."""
    bin_axes = range(3, values.ndim)
    return jnp.where(jnp.expand_dims(counted, bin_axes), values.astype(jnp.float32), fill)


def _maximum(first: Array, second: Array) -> Array | np.ndarray:
    return jnp.maximum(first, second) if isinstance(first, jax.Array) else np.maximum(first, second)


def _layer_means(sums: HeadSums) -> dict[str, np.ndarray | None]:
    means = {name: (np.asarray(total).T / np.maximum(sums.counts[name], 1)).T for name, total in sums.totals.items()}
    if sums.max_logit is not None:
        means["max_logit"] = np.asarray(sums.max_logit)
    counted_any_query = np.any(sums.counts["entropy_bits"])
    return {name: values if counted_any_query else None for name, values in means.items()}
