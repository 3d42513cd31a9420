"""Attention statistics, averaged over queries for each layer and head."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attnlab.attention.attend import Stats
from attnlab.attention.backends import Backend
from attnlab.models.config import Model


class HeadSums(NamedTuple):
    """Sums over queries. Those of two batches add."""

    totals: dict[str, Float[Array, "heads *bins"]]
    counts: dict[str, Float[Array, ""]]
    backend: Backend | None


def sum_heads(config: Model, stats: Mapping[str, Stats], scored: Bool[Array, "batch outputs"]) -> dict[str, HeadSums]:
    """Over a decoder's scored queries, so that overlapping windows count each once; else over all but padding."""
    sums = type(stats)()
    for layer, each in stats.items():
        counted = (each.visible > 0) & (scored if config.shape == "decoder" else True)
        measures = {
            "entropy_bits": (each.entropy, counted),
            "entropy_share": (each.entropy_share, counted & (each.visible > 1)),
            **{name: (values, counted) for name, values in (each.observed or {}).items()},
        }
        totals = {
            name: jnp.einsum("bhq...,bq->h...", x, where.astype(x.dtype), precision="highest")
            for name, (x, where) in measures.items()
        }
        sums[layer] = HeadSums(totals, {name: where.sum() for name, (_, where) in measures.items()}, each.backend)  # type: ignore[index]
    return sums  # type: ignore[return-value]


def head_means(sums: Mapping[str, HeadSums]) -> dict[str, list[Float[np.ndarray, "heads *bins"]]]:
    """For each measure, an array a layer."""
    measures = next(iter(sums.values())).totals
    return {
        name: [np.asarray(s.totals[name]) / max(float(s.counts[name]), 1) for s in sums.values()] for name in measures
    }
