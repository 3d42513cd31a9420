"""A value width other than the key width, for the kernels that need the two to be equal."""

import dataclasses

from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result, pad_to_multiples


@dataclasses.dataclass(frozen=True)
class EqualWidths:
    """Pads the narrower of the keys and the values with zeros, which change no score and no other output column."""

    kernel: Kernel

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        return self.kernel.forward(inputs.padded(1, 1, _wider(inputs)), with_stats).cropped_to(inputs)

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        width = _wider(inputs)
        cotangents = cotangents.folded(lambda x: pad_to_multiples(x, 1, 1, 1, width), lambda x: x)
        return self.kernel.backward(inputs.padded(1, 1, width), cotangents).cropped_to(inputs)


def _wider(inputs: KernelInputs) -> int:
    return max(inputs.k.shape[3], inputs.v.shape[3])
