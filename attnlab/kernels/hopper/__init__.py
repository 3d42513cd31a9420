"""Span attention for Hopper GPUs (H100, H200), in Pallas's Mosaic GPU dialect.

Like FlashAttention-3 (Shah et al. 2024), it specialises its warpgroups: one loads blocks into shared memory, while two
workers compute. The keys and the values must be equally wide.
"""

import dataclasses

from attnlab.kernels.hopper import backward_pass, forward_pass
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result


@dataclasses.dataclass(frozen=True)
class Hopper:
    tuning: Tuning

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        return forward_pass.forward(inputs, with_stats, self.tuning)

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        return backward_pass.backward(inputs, cotangents, self.tuning)
