"""Where each token mixer sits in a model: what its queries and its keys are."""

import dataclasses
from typing import Literal

from flax import nnx

from attnlab.models.mixers.base import Mixer, numbered_summaries

type Axis = Literal["tokens", "source", "target", "latents"]


@dataclasses.dataclass(frozen=True)
class Site:
    """What attention maps and distance measures need to know about one mixer."""

    mixer: nnx.Module
    queries: Axis
    keys: Axis
    has_distances: bool  # False where the queries and the keys share no axis, as in cross-attention

    def memory_labels(self, count: int) -> list[str]:
        """What the viewer calls each row of a `Memory` that the mixer attends to."""
        return self.mixer.memory_labels(count) if isinstance(self.mixer, Mixer) else numbered_summaries(count)
