"""What a token mixer knows about its sequences, beside their vectors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attnlab.attention.documents import positions_in_documents
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.stats import Stats
from attnlab.errors import InputError
from attnlab.kernels.scoring import static

type Probe = Callable[[AttentionInputs, Stats], Any]
"""A pure function that is shown each attention call. What it returns becomes that call's `Stats.observed`."""


@dataclasses.dataclass
class StateSlot:
    """Holds one mixer's decoding state during a pass through the model. The pass replaces it with the next state."""

    state: Any


class DocumentSlots(NamedTuple):
    """The documents of each row, numbered for a layer that keeps something for each document."""

    slots: Int[Array, "batch keys"] | None  # each token's document from 1, and 0 for padding. None: one document
    slot_count: int  # the most documents that a row may hold
    # A factor for the layer's output. Traced code cannot raise, so it is NaN in a row with too many documents.
    validity: Float[Array, "#batch 1 1"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The second argument of a mixer. In self-attention, the queries and the keys are the same tokens."""

    # A run of equal ids is a document, and 0 is padding. None: each row is one document.
    segment_ids: Int[Array, "batch keys"] | None
    positions: Int[Array, "#batch keys"]  # counted from the start of each document
    query_positions: Int[Array, "#batch queries"]
    query_segment_ids: Int[Array, "batch queries"] | None = None  # given only in cross-attention
    source: Float[Array, "batch keys width"] | None = None  # gives the keys and values, if the mixer's input does not
    input: Float[Array, "batch queries width"] | None = None  # the mixer's own input, for methods such as `mix`
    key: PRNGKeyArray | None = None  # this layer's random key, which is given only in training
    probe: Probe | None = static(default=None)
    per_query_entropy: bool = static(default=True)  # False: only each head's mean is read, so cuDNN may serve
    heads: int | None = static(default=None)  # the query heads of the call that asks an encoding for its options
    cache: Any = None  # in generation, the `LayerCache` that `Attention.attend` reads and extends
    state_slot: StateSlot | Sequence[StateSlot] | None = None  # in generation: a layer's slot, or a stack's slots

    @classmethod
    def of(
        cls,
        length: int,
        segment_ids: Int[Array, "batch length"] | None,
        probe: Probe | None = None,
        per_query_entropy: bool = True,
    ) -> "Context":
        """The context for self-attention within a sequence of that length."""
        positions = jnp.arange(length)[None] if segment_ids is None else positions_in_documents(segment_ids)
        return cls(segment_ids, positions, positions, probe=probe, per_query_entropy=per_query_entropy)

    @property
    def is_real(self) -> Bool[Array, "#batch queries"]:
        """False where the mixer's input is padding."""
        segment_ids = self.segment_ids if self.query_segment_ids is None else self.query_segment_ids
        if segment_ids is None:
            return jnp.ones_like(self.query_positions, bool)
        return segment_ids[:, -self.query_positions.shape[1] :] != 0

    def among(
        self, segment_ids: Int[Array, "batch length"] | None, positions: Int[Array, "#batch length"]
    ) -> "Context":
        """The context for self-attention among other tokens, such as latents, in the same pass."""
        return dataclasses.replace(self, segment_ids=segment_ids, positions=positions, query_positions=positions)

    def attending_to(self, other: "Context", source: Float[Array, "batch keys width"]) -> "Context":
        """The context for cross-attention from this sequence to another. Documents pair up by their ids."""
        if (self.segment_ids is None) != (other.segment_ids is None):
            raise InputError("Cross-attention needs segment ids for both sequences, or for neither.")
        return dataclasses.replace(
            self,
            segment_ids=other.segment_ids,
            positions=other.positions,
            query_segment_ids=self.segment_ids,
            source=source,
        )

    def of_layer(self, index: int) -> "Context":
        """A stack's context as one of its layers gets it, with only that layer's decoding state."""
        if not isinstance(self.state_slot, Sequence):
            return self
        return dataclasses.replace(self, state_slot=self.state_slot[index])

    def document_slots(self, limit: int) -> DocumentSlots:
        """Numbers each row's documents, of which there may be `limit`."""
        if self.segment_ids is None:
            return DocumentSlots(None, 1, jnp.ones((1, 1, 1)))
        is_real = self.segment_ids != 0
        slots = jnp.cumsum(is_real & (self.positions == 0), axis=1) * is_real
        if not isinstance(slots, jax.core.Tracer) and slots.max() > limit:
            raise InputError(f"A row holds {slots.max()} documents, and Model.max_documents is {limit}.")
        validity = jnp.where(slots.max(axis=1) > limit, jnp.nan, 1.0)
        return DocumentSlots(slots, limit, validity[:, None, None])
