"""Span attention for Hopper GPUs (H100, H200), in Pallas's Mosaic GPU dialect."""

import dataclasses

from attnlab.kernels.hopper import backward_pass, forward_pass
from attnlab.kernels.hopper.tuning import Tuning
from attnlab.kernels.problem import Gradients, Problem, Result, Upstream


@dataclasses.dataclass(frozen=True)
class Hopper:
    tuning: Tuning

    def forward(self, problem: Problem, entropy: bool) -> Result:
        return forward_pass.forward(problem, entropy, self.tuning)

    def backward(self, problem: Problem, upstream: Upstream) -> Gradients:
        return backward_pass.backward(problem, upstream, self.tuning)


# The benchmark compares these. One takes the default's place only once it has been timed and checked on a GPU.
CANDIDATES = {
    "default": Hopper(Tuning()),
    "lean": Hopper(Tuning(lean=True)),
    "three-stages": Hopper(Tuning(forward_stages=3, lean=True)),
    "short-blocks": Hopper(Tuning(key_block=64, forward_stages=4, lean=True)),
}
