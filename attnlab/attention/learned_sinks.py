"""Learned sink logits, as in gpt-oss. Each head's softmax has one more logit, whose value is zero:

    out = softmax([logits, sink]) . [v, 0] = (softmax(logits) . v) * sigmoid(lse - sink)

The sink is merged into a finished result, as one more part would be, so no kernel needs to know of it.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from attnlab.kernels import softmax
from attnlab.kernels.interface import Cotangents, Result, SplitLse
from attnlab.kernels.softmax import FLOOR, MASK_VALUE


def with_sink(result: Result, sink_logits: Float[Array, "heads"] | None) -> Result:
    """The result over the keys and the sink, from the result over the keys. Ordinary autodiff applies to it."""
    if sink_logits is None:
        return result
    lse, remainder = SplitLse.parts_of(result.lse)
    logits = _logits_in_base_two(sink_logits, lse)
    zeros = jnp.zeros_like(lse)
    sink = Result(
        out=jnp.zeros_like(result.out),
        lse=logits if remainder is None else SplitLse(logits, zeros),
        entropy=zeros,
        max_logit=result.max_logit,  # so that the largest logit remains that of a key
    )
    return softmax.merge([result, sink])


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
