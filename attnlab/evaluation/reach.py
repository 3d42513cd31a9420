"""How far each head reaches, measured from its exact weights in memory linear in the length."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from attnlab.attention.attend import Stats
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.observing import histogram, reduce_weights
from attnlab.errors import InputError
from attnlab.kernels.tiling import Indices
from attnlab.models.config import Model
from attnlab.models.mixers.linformer import Linformer
from attnlab.models.mixers.perceiver import Perceiver

FIRST_KEYS = (1, 16)
BY_DISTANCE = ("mean_distance", "distance_profile")
_SMOOTHING = 1e-6  # a window has no mass far away, which would make a divergence infinite


def measure_reach(call: AttentionInputs, stats: Stats) -> dict[str, Float[Array, "batch heads queries *bins"]]:
    """A probe. The profile's bins hold the distances 0, 1, 2-3, 4-7, and so on."""
    bins, offset = (call.k.shape[1] - 1).bit_length() + 1, call.queries.position[0, 0]

    def visit(sums: Array, weights: Array, where: Indices) -> Array:
        distance = jnp.abs(where.query - where.key)
        start = call.queries.document_start.at[where.batch, where.query - offset].get(mode="clip")
        factors = (distance, *(where.key < start + count for count in FIRST_KEYS))
        means = jnp.stack([(weights * factor).sum(axis=-1) for factor in factors], axis=-1)
        return sums + jnp.concatenate([means, histogram(weights, 32 - lax.clz(distance), bins)], axis=-1)

    by_part = reduce_weights(call, stats.exact_lse, visit, 1 + len(FIRST_KEYS) + bins)
    everywhere = jnp.stack(by_part).sum(axis=0)
    # A summary row stands at a position, but it is not the key there.
    exact = jnp.stack([sums * (part.memory is None) for part, sums in zip(call.parts, by_part, strict=True)]).sum(
        axis=0
    )
    return {
        "mean_distance": everywhere[..., 0],
        **{f"mass_on_first_{count}": exact[..., 1 + index] for index, count in enumerate(FIRST_KEYS)},
        "kl_from_uniform_bits": jnp.log2(jnp.maximum(stats.visible, 1))[:, None] - stats.entropy,
        "distance_profile": everywhere[..., -bins:],
    }


def has_distances(config: Model, layer: str) -> bool:
    """Not where queries and keys share no axis: cross-attention, and an encoder's latents or summaries."""
    kind, _, index = layer.rpartition("_")
    config = config.encoder() if kind == "encoder" else config
    attention = (config.attention, config.layer(int(index)).attention)
    unplaced = config.shape == "encoder" and any(isinstance(each, Perceiver | Linformer) for each in attention)
    return kind != "cross" and not unplaced


def profile_divergence(ours: Float[np.ndarray, "layers heads bins"], theirs: np.ndarray) -> dict[str, object]:
    """KL(ours || theirs) in bits: of the mean profiles, and by layer and by head where the two models have as many."""
    if np.isnan(ours).all() or np.isnan(theirs).all():
        raise InputError("One of the two models has no attention by distance to compare.")

    def divergence(axes: tuple[int, ...]) -> np.ndarray:
        p, q = (np.ma.masked_invalid(profile).mean(axis=axes) + _SMOOTHING for profile in (ours, theirs))
        p, q = (x / x.sum(axis=-1, keepdims=True) for x in (p, q))
        return np.ma.filled((p * np.ma.log2(p / q)).sum(axis=-1), np.nan)

    return {
        "kl_bits": divergence((0, 1)),
        "kl_bits_by_layer": divergence((1,)) if len(ours) == len(theirs) else None,
        "kl_bits_by_head": divergence(()) if ours.shape == theirs.shape else None,
    }
