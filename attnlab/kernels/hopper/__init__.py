"""Span attention for Hopper GPUs (H100, H200), in Pallas's Mosaic GPU dialect."""

from attnlab.kernels.hopper.backward_pass import backward
from attnlab.kernels.hopper.forward_pass import forward

__all__ = ["backward", "forward"]
