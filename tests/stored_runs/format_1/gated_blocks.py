"""The pattern and the layer that the run in own_layer/ names."""

import dataclasses

from flax import nnx

import attnlab


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Each query sees its own block so far, and the whole block before it."""

    size: int

    def parts(self, queries):
        within = (queries.position - queries.document_start) % self.size
        return [attnlab.Part(start=queries.position - within - self.size, end=queries.position + 1)]


class Gated(attnlab.Attention):
    """Each head's output passes a gate that its query opens."""

    def __init__(self, config, pattern=None, *, rngs):
        super().__init__(config, pattern, rngs=rngs)
        self.gate = nnx.Linear(config.head_width, 1, rngs=rngs)

    def mix(self, q, k, v, context):
        out, stats = super().mix(q, k, v, context)
        return out * nnx.sigmoid(self.gate(q)), stats
