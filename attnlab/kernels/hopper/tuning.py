"""What can be tuned in the Hopper kernels."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are the configuration that has given right results on an H200.

    Attributes:
        block_kv: the keys in a step of the forward pass.
        forward_stages: how many blocks of keys the forward pass has in shared memory at once.
        lean: the backward pass recomputes addresses, so that it spills no registers. With a score_mod or a gradient
            through the entropy, it always does.
    """

    block_kv: int = 128
    forward_stages: int = 2
    lean: bool = False
