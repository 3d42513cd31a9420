"""Learned sink logits, as in gpt-oss. Each head's softmax has one more logit, whose value is zero:

    out = softmax([logits, sink]) . [v, 0] = (softmax(logits) . v) * sigmoid(lse - sink)

The sink joins a finished result, so no kernel needs to know of it.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.kernels import softmax
from attnlab.kernels.interface import Cotangents, Result, SplitLse
from attnlab.kernels.softmax import FLOOR, MASK_VALUE, UNDERFLOW, SoftmaxState


def with_sink(result: Result, sink_logits: Float[Array, "heads"] | None) -> Result:
    """The result over the keys and the sink, from the result over the keys. Ordinary autodiff applies to it."""
    if sink_logits is None:
        return result
    lse, remainder = SplitLse.parts_of(result.lse)
    sink = _logits_in_base_two(sink_logits, lse)
    # This is the online softmax's last step, in which all the keys together count as one logit, their log-sum-exp.
    running_max = lax.stop_gradient(jnp.maximum(lse, sink))
    x_keys = lse - running_max if remainder is None else lse - running_max + remainder
    x_keys = jnp.maximum(x_keys, UNDERFLOW)
    x_sink = jnp.maximum(sink - running_max, UNDERFLOW)
    p_keys = jnp.exp2(x_keys)
    p_sink = jnp.exp2(x_sink)
    state = SoftmaxState(
        running_max=running_max,
        running_sum=p_keys + p_sink,
        running_moment=p_keys * (x_keys - result.entropy) + p_sink * x_sink,
    )
    out = result.out.swapaxes(1, 2) * p_keys[..., None]
    joint = softmax.finish(state, out, split=remainder is not None, with_stats=False)
    return joint._replace(out=joint.out.swapaxes(1, 2).astype(result.out.dtype), max_logit=result.max_logit)


def sink_gradient(sink_logits: Float[Array, "heads"], cotangents: Cotangents) -> Float[Array, "heads"]:
    """The gradient that a key's logit would have if its value were zero, summed over the queries."""
    log_p = _logits_in_base_two(sink_logits, cotangents.lse) - cotangents.lse
    p = jnp.exp2(log_p)
    d_logits = softmax.score_gradient(p, log_p, jnp.zeros_like(p), cotangents.delta, cotangents.d_entropy)
    return d_logits.sum(axis=(0, 2))


def _logits_in_base_two(
    sink_logits: Float[Array, "heads"], lse: Float[Array, "batch heads queries"]
) -> Float[Array, "batch heads queries"]:
    """A query that sees no key, such as padding, does not see the sink either."""
    return jnp.where(lse > FLOOR, softmax.in_base_two(sink_logits)[:, None], MASK_VALUE)
