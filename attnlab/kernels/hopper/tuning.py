"""What can be tuned in the Hopper kernels."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are the configuration that has given right results on an H200."""

    key_block: int = 128  # keys in a step of the forward pass
    forward_stages: int = 2  # blocks in flight
    backward_stages: int = 2
    mask_first: bool = False  # the backward pass masks before it starts dp, and so needs fewer registers
