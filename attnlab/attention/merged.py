"""Runs a pattern's parts on a kernel and merges them, under the one gradient rule that serves every kernel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from attnlab.attention.call import Call
from attnlab.attention.folding import Folding
from attnlab.kernels.problem import Kernel, Result, Upstream
from attnlab.kernels.softmax import merge

SAVED = "attention"  # names what the backward pass needs, for rematerialisation policies


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend_parts(kernels: tuple[Kernel, ...], entropy: bool, call: Call) -> Result:
    """With a kernel for each part. Only the output carries a gradient."""
    pairs = zip(kernels, (Folding(call, part) for part in call.parts), strict=True)
    return merge([folding.unfold_result(kernel.forward(folding.problem(), entropy)) for kernel, folding in pairs])


def _forward(kernels: tuple[Kernel, ...], entropy: bool, call: Call) -> tuple[Result, tuple[Call, Array, Array]]:
    result = attend_parts(kernels, entropy, call)
    out, lse = checkpoint_name(result.out, SAVED), checkpoint_name(result.lse, SAVED)
    return Result(out, lse, result.entropy), (call, out, lse)


def _backward(
    kernels: tuple[Kernel, ...], entropy: bool, saved: tuple[Call, Array, Array], cotangent: Result
) -> tuple[Call]:
    call, out, lse = saved
    delta = (out.astype(jnp.float32) * cotangent.out.astype(jnp.float32)).sum(axis=-1).mT
    upstream, zero = Upstream(cotangent.out, lse, delta, out), jax.tree.map(lambda _: None, call)
    dq, dk, dv, d_bias, d_parts = [], [], [], [], []
    for kernel, part, d_part in zip(kernels, call.parts, zero.parts, strict=True):
        folding = Folding(call, part)
        gradients = folding.unfold_gradients(kernel.backward(folding.problem(), folding.upstream(upstream)))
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
    return (dataclasses.replace(zero, q=_total(dq), k=_total(dk), v=_total(dv), parts=tuple(d_parts), scoring=scoring),)


def _total(terms: list) -> Array:
    return functools.reduce(jnp.add, terms) if terms else None  # type: ignore[return-value]  # None stands for zeros


attend_parts.defvjp(_forward, _backward)
