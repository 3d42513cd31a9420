"""Dropout on the attention weights, with no stored mask.

Whether a weight is kept is a hash of the seed and of the weight's place. The forward and the backward pass, every
backend and every mesh therefore drop the same weights, each computing only the tile that it needs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # 2^32 / phi, whose multiples spread consecutive counters over all 32 bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Drops each weight with probability `rate`, and scales the others by 1 / (1 - rate).

    Attributes:
        seed: such as `jax.random.bits(key, dtype=jnp.uint32)`.
        rate: at least 0 and less than 1.
        salt: 0 for the sequence's own keys, which are identified by their positions. A part that brings its own
            Memory takes any other salt, which makes its drops independent of the other parts'. Rows of a Memory may
            share a position, so its keys are identified by their row in the kernel's `k`, which is `row // part.step`.
    """

    seed: UInt32[Array, ""]
    rate: float = dataclasses.field(metadata={"static": True})
    salt: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def counts_rows(self) -> bool:
        """Whether a key is identified by its row, and not by its position."""
        return self.salt != 0

    def keep(
        self, batch: Int[Array, "..."], head: Int[Array, "..."], query: Int[Array, "..."], key: Int[Array, "..."]
    ) -> Bool[Array, "..."]:
        """Whether each weight is kept. The indices count over all devices, and broadcast together."""
        state = self.seed
        # The key comes last, so that only one round of the hash has to run for every weight.
        for counter in (np.uint32(self.salt), batch, head, query, key):
            state = _mix(state + jnp.asarray(counter).astype(jnp.uint32) * _GOLDEN_RATIO)
        return state >= np.uint32(int(self.rate * 2**32))

    def factor(self, batch: Array, head: Array, query: Array, key: Array) -> Float[Array, "..."]:
        """What each weight is multiplied by: 0 if it is dropped, and otherwise 1 / (1 - rate)."""
        return jnp.where(self.keep(batch, head, query, key), np.float32(1 / (1 - self.rate)), np.float32(0))


def _mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: a bijection in which each input bit flips each output bit about half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
