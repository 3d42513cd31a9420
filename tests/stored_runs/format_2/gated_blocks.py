"""The layer that the run in lora/ names."""

from flax import nnx

import attnlab


class Gated(attnlab.Attention):
    """Each head's output passes a gate that its query opens."""

    def __init__(self, config, pattern=None, *, rngs):
        super().__init__(config, pattern, rngs=rngs)
        self.gate = nnx.Linear(config.head_width, 1, rngs=rngs)

    def mix(self, q, k, v, context):
        out, stats = super().mix(q, k, v, context)
        return out * nnx.sigmoid(self.gate(q)), stats
