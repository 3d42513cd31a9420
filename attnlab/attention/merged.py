"""Attention on one device: runs a kernel on each part of the pattern, and merges the results by their log-sum-exps.

One `custom_vjp` lies round the merge. Its backward pass runs each part's backward kernel with the merged output and
log-sum-exp, which gives that part's term of the whole softmax's gradient.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from attnlab.attention import padding
from attnlab.attention.context.ring import Ring
from attnlab.attention.devices import Device
from attnlab.attention.folding import Folding
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.learned_sinks import sink_gradient, with_sink
from attnlab.attention.masks import FusedIfSpans
from attnlab.attention.parts import Part
from attnlab.kernels import softmax, top_k, xla
from attnlab.kernels.interface import Cotangents, Kernel, Result, SplitLse
from attnlab.kernels.softmax import FLOOR, LOG2_E

if TYPE_CHECKING:
    from attnlab.attention.backends.base import KernelBackend
    from attnlab.attention.doctor.kinds import CallKind

SAVED = "attention"  # the name by which a rematerialisation policy saves what the backward pass needs


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The backend whose kernels are to run.

    Attributes:
        kind, device: where the backend must have passed its check before it takes a gradient through the entropy.
            The doctor leaves them out, since it is making that very check.
    """

    backend: "KernelBackend"
    kind: "CallKind | None" = None
    device: Device | None = None

    def for_entropy_gradient(self) -> "KernelBackend":
        """The backend for a backward pass in which the entropy has a cotangent."""
        from attnlab.attention import selection  # It imports the doctor, which imports this module.

        if self.kind is None or self.device is None:
            return self.backend.for_statistics
        return selection.for_entropy_gradient(self.kind, self.device, self.backend.for_statistics)


def attend_on_device(inputs: AttentionInputs, kernels: Kernels, with_stats: bool) -> Result:
    """Attention on one device's shard. The output, the log-sum-exp and the entropy all have gradients."""
    if inputs.top_k is None:
        result = attend_parts(kernels, with_stats, inputs)
    else:  # Top-k has one kernel, in XLA, to which ordinary autodiff applies.
        [part] = inputs.parts
        result = top_k.attend(Folding(inputs, part).kernel_inputs(), inputs.top_k)
        result = with_sink(result, inputs.sink_logits)
    return padding.ignore_cotangents(result, inputs.queries) if inputs.packed else result


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend_parts(kernels: Kernels, with_stats: bool, inputs: AttentionInputs) -> Result:
    """The merged result of all parts. A statistic that has no cotangent adds no work to the backward pass."""
    return _run_parts(kernels.backend, with_stats, inputs)


def _kernel(backend: "KernelBackend", inputs: AttentionInputs, part: Part) -> Kernel:
    """The backend's kernel for one part, with the wrappers that the part needs."""
    # Only the XLA kernel can look a query's second position up.
    kernel: Kernel = xla if inputs.needs_two_positions(part) else backend.kernel(inputs, part)
    if inputs.traced_mask is not None and kernel is not xla:
        kernel = FusedIfSpans(kernel, inputs.traced_mask.is_spans)
    return Ring(kernel, part.ring) if part.ring else kernel


def _run_parts(backend: "KernelBackend", with_stats: bool, inputs: AttentionInputs) -> Result:
    results = []
    for part in inputs.parts:
        folding = Folding(inputs, part)
        result = _kernel(backend, inputs, part).forward(folding.kernel_inputs(), with_stats)
        results.append(folding.unfold_result(result))
    return with_sink(softmax.merge(results), inputs.sink_logits)


def _forward(
    kernels: Kernels, with_stats: bool, inputs: AttentionInputs
) -> tuple[Result, tuple[AttentionInputs, Result]]:
    inputs = custom_vjp_primal_tree_values(inputs)
    result = jax.tree.map(lambda x: checkpoint_name(x, SAVED), attend_parts(kernels, with_stats, inputs))
    return result, (inputs, result._replace(max_logit=None))


def _backward(
    kernels: Kernels, with_stats: bool, residuals: tuple[AttentionInputs, Result], d_result: Result
) -> tuple[AttentionInputs]:
    inputs, result = residuals
    d_rounded_lse, _ = SplitLse.parts_of(d_result.lse)
    d_lse = _unless_zero(d_rounded_lse)
    d_entropy = _unless_zero(d_result.entropy)
    d_out = jnp.zeros_like(result.out) if isinstance(d_result.out, SymbolicZero) else d_result.out

    backend = kernels.backend
    if d_entropy is not None:
        has_exact_entropy = with_stats and backend.exact_entropy
        backend = kernels.for_entropy_gradient()
        if not has_exact_entropy:
            result = result._replace(entropy=_run_parts(backend, True, inputs).entropy)
    elif d_lse is not None:
        backend = backend.for_statistics
    return (_gradients(backend, inputs, _kernel_cotangents(result, d_out, d_lse, d_entropy)),)


attend_parts.defvjp(_forward, _backward, symbolic_zeros=True)


def _unless_zero(cotangent: Array | SymbolicZero) -> Array | None:
    return None if isinstance(cotangent, SymbolicZero) else cotangent


def _kernel_cotangents(result: Result, d_out: Array, d_lse: Array | None, d_entropy: Array | None) -> Cotangents:
    """What a backward kernel takes. `delta` gathers the terms of `softmax.score_gradient` that all keys share:

        delta = out . d_out - d_lse * log2(e) + d_entropy * entropy

    A kernel recomputes the weights from the rounded log-sum-exp, so they come out 2^remainder times too large. Every
    gradient is linear in the cotangents, so dividing those by that factor corrects it, at no cost for each score.
    """
    lse, remainder = SplitLse.parts_of(result.lse)
    entropy = result.entropy
    # The statistics of a query that sees nothing are constants, at which a loss may well have an infinite slope.
    d_lse, d_entropy = jax.tree.map(lambda x: jnp.where(lse > FLOOR, x, 0.0), (d_lse, d_entropy))
    if remainder is not None:
        correction = jnp.exp2(-remainder)
        d_out = (d_out * correction.mT[..., None]).astype(d_out.dtype)
        d_lse, d_entropy = jax.tree.map(lambda x: x * correction, (d_lse, d_entropy))
        entropy -= remainder  # The kernel's log2(p), to which the entropy is added, is too large by as much.
    delta = (result.out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1).mT
    if d_lse is not None:
        delta -= d_lse * LOG2_E
    if d_entropy is not None:
        delta += d_entropy * entropy
    return Cotangents(d_out=d_out, lse=lse, delta=delta, out=result.out, d_entropy=d_entropy)


def _gradients(backend: "KernelBackend", inputs: AttentionInputs, cotangents: Cotangents) -> AttentionInputs:
    """A copy of `inputs` that has each array's gradient in its place. None stands for a gradient of zero."""
    zeros = jax.tree.map(lambda _: None, inputs)
    dq = dk = dv = d_bias = None
    d_parts = []
    for part, d_part in zip(inputs.parts, zeros.parts, strict=True):
        folding = Folding(inputs, part)
        kernel = _kernel(backend, inputs, part)
        gradients = kernel.backward(folding.kernel_inputs(), folding.fold_cotangents(cotangents))
        gradients = folding.unfold_gradients(gradients)
        if part.viewpoint is None:
            dq = _add(dq, gradients.q)
        else:
            d_part = dataclasses.replace(d_part, viewpoint=d_part.viewpoint._replace(q=gradients.q))
        if part.memory is None:
            dk = _add(dk, gradients.k)
            dv = _add(dv, gradients.v)
        else:
            d_part = dataclasses.replace(d_part, memory=d_part.memory._replace(k=gradients.k, v=gradients.v))
        d_bias = _add(d_bias, gradients.bias)
        d_parts.append(d_part)

    d_scoring = zeros.scoring
    if inputs.scoring.bias is not None:
        d_values = jnp.asarray(d_bias, inputs.scoring.bias.values.dtype)
        d_scoring = dataclasses.replace(d_scoring, bias=dataclasses.replace(d_scoring.bias, values=d_values))
    d_sinks = None if inputs.sink_logits is None else sink_gradient(inputs.sink_logits, cotangents)
    return dataclasses.replace(zeros, q=dq, k=dk, v=dv, parts=tuple(d_parts), scoring=d_scoring, sink_logits=d_sinks)


def _add(total: Array | None, term: Array | None) -> Any:
    return term if total is None else total + term  # type: ignore[operator]
