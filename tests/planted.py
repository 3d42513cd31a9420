"""Backends that misbehave, for the doctor to find. Child processes import this file too."""

import dataclasses
import os
import threading

import jax

from attnlab.attention.backends.base import KernelBackend
from attnlab.kernels import xla

released = threading.Event()  # lets a check that hangs in the tests' own process end


@dataclasses.dataclass(frozen=True)
class Planted(KernelBackend):
    """XLA's kernel, with the fault that its tuning names."""

    name = "pallas"

    def kernel(self, inputs, part):
        return self

    def forward(self, inputs, with_stats):
        if self.tuning == "does not compile":
            raise NotImplementedError("no such instruction")
        if self.tuning == "crashes":
            os.abort()
        if self.tuning == "hangs in compiling":
            released.wait()
        if self.tuning == "hangs":
            jax.debug.callback(released.wait)
        if self.tuning == "sees one key too few":  # and only in the late rows, where that changes the output least
            inputs = dataclasses.replace(inputs, start=inputs.start + (inputs.end - inputs.start > 300))
        if self.tuning == "keeps every weight":
            inputs = dataclasses.replace(inputs, scoring=dataclasses.replace(inputs.scoring, dropout=None))
        result = xla.forward(inputs, with_stats)
        if self.tuning == "wrong max_logit" and with_stats:
            result = result._replace(max_logit=result.max_logit * 1.44)
        if self.tuning == "wrong without statistics" and not with_stats:
            result = result._replace(out=2 * result.out)
        if self.tuning == "writes to padding":
            is_padding = (inputs.end == inputs.start).mT[..., None]
            result = result._replace(out=result.out + is_padding.astype(result.out.dtype))
        return result._replace(entropy=result.entropy + 0.02 * (self.tuning == "wrong entropy"))

    def backward(self, inputs, cotangents):
        if self.tuning == "drops the entropy term":
            cotangents = cotangents._replace(d_entropy=None)
        gradients = xla.backward(inputs, cotangents)
        return gradients._replace(k=2 * gradients.k) if self.tuning == "wrong" else gradients


@dataclasses.dataclass(frozen=True)
class Estimating(Planted):
    name = "cudnn"
    exact_entropy = False

    @property
    def serves_packed_rows(self):
        return self.tuning != "unpacked"
