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

    def kernel(self, call, part):
        return self

    def forward(self, problem, entropy):
        if self.tuning == "does not compile":
            raise NotImplementedError("no such instruction")
        if self.tuning == "crashes":
            os.abort()
        if self.tuning == "hangs in compiling":
            released.wait()
        if self.tuning == "hangs":
            jax.debug.callback(released.wait)
        if self.tuning == "sees one key too few":  # and only in the late rows, where that changes the output least
            problem = dataclasses.replace(problem, start=problem.start + (problem.end - problem.start > 300))
        result = xla.forward(problem, entropy)
        if self.tuning == "writes to padding":
            is_padding = (problem.end == problem.start).mT[..., None]
            result = result._replace(out=result.out + is_padding.astype(result.out.dtype))
        return result._replace(entropy=result.entropy + 0.02 * (self.tuning == "wrong entropy"))

    def backward(self, problem, upstream):
        if self.tuning == "drops the entropy term":
            upstream = upstream._replace(d_entropy=None)
        gradients = xla.backward(problem, upstream)
        return gradients._replace(k=2 * gradients.k) if self.tuning == "wrong" else gradients


@dataclasses.dataclass(frozen=True)
class Estimating(Planted):
    name = "cudnn"
    exact_entropy = False

    @property
    def serves_packed_rows(self):
        return self.tuning != "unpacked"
