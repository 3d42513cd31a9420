"""Dropout on the attention weights, from the options of `attend`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from attnlab.errors import InputError
from attnlab.kernels.dropout import Dropout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BroadcastDropout(Dropout):
    """Drops the same weights in every sequence and head, as Flax does by default."""

    def keep(self, batch: Array, head: Array, query: Array, key: Array) -> Array:
        # Multiplying by zero keeps the shape to which the indices broadcast.
        return super().keep(batch * 0, head * 0, query, key)


def checked_dropout(rate: Any, key: PRNGKeyArray | None, broadcast: bool) -> Dropout | None:
    """The dropout that the options ask for. At a rate of 0 there is none, and the key may be left out."""
    if not (isinstance(rate, int | float | np.floating) and 0 <= rate < 1):
        raise InputError(f"dropout_rate must be a Python number that is at least 0 and less than 1, not {rate!r}.")
    if rate == 0:
        return None
    if key is None:
        raise InputError("dropout_rate needs a dropout_key. To turn dropout off, pass dropout_rate=0.")
    try:
        seed = jax.random.bits(key, dtype=jnp.uint32)
    except (TypeError, ValueError) as error:
        raise InputError(f"dropout_key must be one random key, such as jax.random.key(0). {error}") from error
    return BroadcastDropout(seed, float(rate)) if broadcast else Dropout(seed, float(rate))
