"""Runs a pattern's parts on a kernel and merges them, under the one gradient rule that serves every kernel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from attnlab.attention.folding import Folding
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.parts import Part
from attnlab.kernels.interface import Cotangents, Kernel, Result, SplitLse
from attnlab.kernels.softmax import FLOOR, LOG2_E, merge

SAVED = "attention"  # names what the backward pass needs, for rematerialisation policies


type KernelOf = Callable[[AttentionInputs, Part], Kernel]


class Kernels(NamedTuple):
    """Which kernel runs a part. Each is asked for only once a pass needs it."""

    usual: KernelOf
    for_lse: KernelOf  # for a backward pass in which the log-sum-exp has a cotangent, and the entropy has none
    for_entropy: KernelOf  # for one in which the entropy has
    exact_entropy: bool  # whether the usual kernel gives each query's


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend_parts(kernels: Kernels, entropy: bool, call: AttentionInputs) -> Result:
    """The output and both statistics have gradients. A statistic that nothing differentiates costs no more work."""
    return _run(kernels.usual, entropy, call)


def _run(kernel_of: KernelOf, entropy: bool, call: AttentionInputs) -> Result:
    def run_part(part: Part) -> Result:
        folding = Folding(call, part)
        out, *statistics = kernel_of(call, part).forward(folding.problem(), entropy)
        statistics = jax.tree.map(lambda x: folding.unfold_queries(x.mT).mT, statistics)
        return Result(folding.unfold_queries(out), *statistics)

    return merge([run_part(part) for part in call.parts])


def _forward(kernels: Kernels, entropy: bool, call: AttentionInputs) -> tuple[Result, tuple[AttentionInputs, Result]]:
    call = custom_vjp_primal_tree_values(call)
    result = jax.tree.map(lambda x: checkpoint_name(x, SAVED), attend_parts(kernels, entropy, call))
    return result, (call, result)


def _backward(
    kernels: Kernels, entropy: bool, saved: tuple[AttentionInputs, Result], cotangent: Result
) -> tuple[AttentionInputs]:
    call, result = saved
    d_out, d_lse, d_entropy = (
        None if isinstance(x, SymbolicZero) else x
        for x in (cotangent.out, SplitLse.parts_of(cotangent.lse)[0], cotangent.entropy)
    )
    kernel_of = kernels.usual if d_lse is None else kernels.for_lse
    if d_entropy is not None:
        kernel_of = kernels.for_entropy
        if not (entropy and kernels.exact_entropy):
            result = result._replace(entropy=_run(kernel_of, True, call).entropy)
    upstream = _upstream(result, jnp.zeros_like(result.out) if d_out is None else d_out, d_lse, d_entropy)
    return (_gradients(kernel_of, call, upstream),)


def _upstream(result: Result, d_out: Array, d_lse: Array | None, d_entropy: Array | None) -> Cotangents:
    """Gathers into `delta` the terms of `softmax.score_gradient` that do not depend on the key.

    A kernel recomputes the weights from the rounded log-sum-exp, so they come out 2^remainder times too large. Every
    gradient is linear in the cotangents, so dividing those by that factor makes up for it, at no cost for each score.
    """
    lse, remainder = SplitLse.parts_of(result.lse)
    entropy = result.entropy
    # The statistics of a query that sees nothing are constants, at which a loss may well have an infinite slope.
    d_lse, d_entropy = jax.tree.map(lambda x: jnp.where(lse > FLOOR, x, 0.0), (d_lse, d_entropy))
    if remainder is not None:
        factor = jnp.exp2(-remainder)
        d_out = (d_out * factor.mT[..., None]).astype(d_out.dtype)
        d_lse, d_entropy = jax.tree.map(lambda x: x * factor, (d_lse, d_entropy))
        entropy -= remainder  # by which the kernel's log2(p) is too large
    delta = (result.out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1).mT
    if d_lse is not None:
        delta -= d_lse * LOG2_E
    if d_entropy is not None:
        delta += d_entropy * entropy
    return Cotangents(d_out, lse, delta, result.out, d_entropy)


def _gradients(kernel_of: KernelOf, call: AttentionInputs, upstream: Cotangents) -> AttentionInputs:
    """A call that holds the gradient of each array in its place, or None for zeros."""
    zero = jax.tree.map(lambda _: None, call)
    dq, dk, dv, d_bias, d_parts = [], [], [], [], []
    for part, d_part in zip(call.parts, zero.parts, strict=True):
        folding = Folding(call, part)
        gradients = kernel_of(call, part).backward(folding.problem(), folding.upstream(upstream))
        gradients = folding.unfold_gradients(gradients)
        if part.viewpoint is None:
            dq.append(gradients.q)
        else:
            d_part = dataclasses.replace(d_part, viewpoint=d_part.viewpoint._replace(q=gradients.q))
        d_bias.append(gradients.bias)
        if part.memory is None:
            dk.append(gradients.k)
            dv.append(gradients.v)
        else:
            d_part = dataclasses.replace(d_part, memory=d_part.memory._replace(k=gradients.k, v=gradients.v))
        d_parts.append(d_part)
    scoring = zero.scoring
    if call.scoring.bias is not None:
        values = _total(d_bias).astype(call.scoring.bias.values.dtype)
        scoring = dataclasses.replace(scoring, bias=dataclasses.replace(scoring.bias, values=values))
    return dataclasses.replace(zero, q=_total(dq), k=_total(dk), v=_total(dv), parts=tuple(d_parts), scoring=scoring)


def _total(terms: list) -> Array:
    return functools.reduce(jnp.add, terms) if terms else None  # type: ignore[return-value]  # None stands for zeros


attend_parts.defvjp(_forward, _backward, symbolic_zeros=True)
