"""What an attention layer knows of its sequences, beside their vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.attend import Stats
from attnlab.attention.documents import positions_in_documents
from attnlab.attention.inputs import AttentionInputs
from attnlab.errors import InputError
from attnlab.kernels.scoring import static

type Probe = Callable[[AttentionInputs, Stats], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """Positions count from each document's start. `segment_ids` of None means one document."""

    segment_ids: Int[Array, "batch keys"] | None
    positions: Int[Array, "#batch keys"]
    query_positions: Int[Array, "#batch queries"]
    query_segment_ids: Int[Array, "batch queries"] | None = None
    source: Float[Array, "batch keys width"] | None = None  # gives the keys and values, if the layer's input does not
    probe: Probe | None = static(default=None)  # its result is returned as Stats.observed
    cache: Any = None  # in generation: a stack's list of caches, and for a layer its own
    per_query_entropy: bool = static(default=True)  # False: at most each head's mean is read, so cuDNN may serve

    @classmethod
    def of(
        cls,
        length: int,
        segment_ids: Int[Array, "batch length"] | None,
        probe: Probe | None = None,
        per_query_entropy: bool = True,
    ) -> "Context":
        """For self-attention."""
        positions = jnp.arange(length)[None] if segment_ids is None else positions_in_documents(segment_ids)
        return cls(segment_ids, positions, positions, probe=probe, per_query_entropy=per_query_entropy)

    def over(self, segment_ids: Int[Array, "batch length"] | None, positions: Int[Array, "#batch length"]) -> "Context":
        """For self-attention among other tokens, such as latents, in the same pass."""
        return dataclasses.replace(self, segment_ids=segment_ids, positions=positions, query_positions=positions)

    def of_layer(self, index: int) -> "Context":
        return self if self.cache is None else dataclasses.replace(self, cache=self.cache[index])

    def reading(self, other: "Context", source: Float[Array, "batch keys width"]) -> "Context":
        """For cross-attention from this sequence to another. Documents pair up by their ids."""
        if (self.segment_ids is None) != (other.segment_ids is None):
            raise InputError("Cross-attention needs segment ids for both sequences, or for neither.")
        return dataclasses.replace(
            self,
            segment_ids=other.segment_ids,
            positions=other.positions,
            query_segment_ids=self.segment_ids,
            source=source,
        )

    def document_slots(self, limit: int) -> tuple[Int[Array, "batch keys"] | None, int, Float[Array, "#batch 1 1"]]:
        """For layers with state per document: each token's slot from 1 (0 for padding), the number of slots, and a
        factor for the output. That is NaN where a row has too many documents, since traced code cannot raise."""
        if self.segment_ids is None:
            return None, 1, jnp.ones((1, 1, 1))
        real = self.segment_ids != 0
        slots = jnp.cumsum(real & (self.positions == 0), axis=1) * real
        if not isinstance(slots, jax.core.Tracer) and slots.max() > limit:
            raise InputError(f"A row holds {slots.max()} documents, and Model.max_documents is {limit}.")
        return slots, limit, jnp.where(slots.max(axis=1) > limit, jnp.nan, 1.0)[:, None, None]
