"""How far each head reaches, measured from its exact weights in memory linear in the length."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.observing import histogram, reduce_weights
from attnlab.attention.stats import Stats
from attnlab.kernels.tiling import Indices

# By the name of each measure, how many of a document's first keys it counts.
_FIRST_KEYS = {"mass_on_first_1": 1, "mass_on_first_16": 16}
MEASURES = ("mean_distance", *_FIRST_KEYS, "kl_from_uniform_bits", "distance_profile")
BY_DISTANCE = ("mean_distance", "distance_profile")  # these need queries and keys that lie on one axis
_SMOOTHING = 1e-6  # a window has no weight far away, which would make a divergence infinite

type Profile = Float[np.ndarray, "heads bins"]
"""A layer's mean weight at the distances 0, 1, 2-3, 4-7, and so on. It is NaN for a layer that has no distances."""


def measure_reach(inputs: AttentionInputs, stats: Stats) -> dict[str, Float[Array, "batch heads queries *bins"]]:
    """A probe that gives each query's `MEASURES`."""
    bins = (inputs.k.shape[1] - 1).bit_length() + 1
    first_position = inputs.queries.position[0, 0]
    # Each query carries one vector: its weighted distance, its weights on the first keys, and its profile.
    profile_start = 1 + len(_FIRST_KEYS)

    def add_block(totals: Array, weights: Array, indices: Indices) -> Array:
        distance = jnp.abs(indices.query - indices.key)
        query_index = indices.query - first_position
        document_start = inputs.queries.document_start.at[indices.batch, query_index].get(mode="clip")
        factors = [distance, *(indices.key < document_start + count for count in _FIRST_KEYS.values())]
        weighted_sums = jnp.stack([(weights * factor).sum(axis=-1) for factor in factors], axis=-1)
        bit_length = 32 - lax.clz(distance)
        return totals + jnp.concatenate([weighted_sums, histogram(weights, bit_length, bins)], axis=-1)

    by_part = jnp.stack(reduce_weights(inputs, stats.exact_lse, add_block, profile_start + bins))
    on_all_keys = by_part.sum(axis=0)
    # A row of a Memory, such as a Linformer's summary, stands at a position but is not the token there.
    reads_tokens = np.array([part.memory is None for part in inputs.parts])
    on_tokens = by_part[reads_tokens].sum(axis=0)

    weighted_distance = on_all_keys[..., 0]
    profile = on_all_keys[..., profile_start:]
    total_weight = profile.sum(axis=-1)  # less than 1 if a sink logit takes the rest
    return {
        "mean_distance": weighted_distance / jnp.where(total_weight > 0, total_weight, 1),
        **{name: on_tokens[..., index] for index, name in enumerate(_FIRST_KEYS, start=1)},
        "kl_from_uniform_bits": jnp.log2(jnp.maximum(stats.key_counts, 1)) - stats.entropy,
        "distance_profile": profile,
    }


def with_equal_bins(profiles: Sequence[Profile | Float[np.ndarray, "heads"]]) -> list[Profile]:
    """Gives every layer as many bins as the one with the most keys. A layer that is all NaN stays so."""
    bins = max((profile.shape[1] for profile in profiles if not np.isnan(profile).all()), default=1)
    extended = []
    for profile in profiles:
        if np.isnan(profile).all():
            extended.append(np.full((len(profile), bins), np.nan))
        else:
            extended.append(np.pad(profile, ((0, 0), (0, bins - profile.shape[1]))))
    return extended


def mean_profile(profiles: Iterable[Profile]) -> Float[np.ndarray, "bins"] | None:
    """The mean over every head that has distances, or None if no head has."""
    heads = [head for profile in profiles for head in np.asarray(profile, float) if not np.isnan(head).any()]
    return np.mean(heads, axis=0) if heads else None


def profile_divergence(ours: Mapping[str, Profile], theirs: Mapping[str, Profile]) -> dict[str, Any]:
    """KL(ours || theirs) in bits, between two models' profiles by layer. It is NaN where either has no distances.

    It is given for the mean profiles, by layer if the models have the same attention layers, and by head if those also
    have the same numbers of heads.
    """
    divergence: dict[str, Any] = {
        "kl_bits": _kl_bits(mean_profile(ours.values()), mean_profile(theirs.values())),
        "kl_bits_by_layer": None,
        "kl_bits_by_head": None,
    }
    if list(ours) != list(theirs):
        return divergence
    divergence["kl_bits_by_layer"] = [
        _kl_bits(mean_profile([ours[layer]]), mean_profile([theirs[layer]])) for layer in ours
    ]
    if all(len(ours[layer]) == len(theirs[layer]) for layer in ours):
        divergence["kl_bits_by_head"] = [list(map(_kl_bits, ours[layer], theirs[layer])) for layer in ours]
    return divergence


def _kl_bits(ours: Float[np.ndarray, "bins"] | None, theirs: Float[np.ndarray, "bins"] | None) -> float:
    if ours is None or theirs is None:
        return np.nan
    bins = max(len(ours), len(theirs))

    def as_distribution(profile: np.ndarray) -> np.ndarray:
        smoothed = np.pad(profile, (0, bins - len(profile))) + _SMOOTHING
        return smoothed / smoothed.sum()

    p = as_distribution(ours)
    q = as_distribution(theirs)
    return float((p * np.log2(p / q)).sum())
