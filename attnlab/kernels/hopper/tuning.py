"""What can be tuned in the Hopper kernels."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are the configuration that has given right results on an H200."""

    key_block: int = 128  # keys in a step of the forward pass
    forward_stages: int = 2  # blocks in flight
    lean: bool = False  # the backward pass keeps fewer addresses, and spills none. With a score_mod it always does
