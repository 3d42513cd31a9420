"""Span attention for Hopper GPUs (H100, H200), in Pallas's Mosaic GPU dialect."""

import dataclasses

from attnlab.kernels.hopper import backward_pass, forward_pass
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.interface import Cotangents, Gradients, KernelInputs, Result


@dataclasses.dataclass(frozen=True)
class Hopper:
    tuning: Tuning

    def forward(self, problem: KernelInputs, entropy: bool) -> Result:
        return forward_pass.forward(problem, entropy, self.tuning)

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients:
        return backward_pass.backward(problem, upstream, self.tuning)
