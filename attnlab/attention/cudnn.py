"""NVIDIA's fused attention, through jax.nn, for the plain cases that it covers. It gives no statistics."""

import jax
import jax.numpy as jnp

from attnlab.attention.call import Call
from attnlab.attention.patterns import Causal, Full, Window
from attnlab.kernels.problem import Result

IMPLEMENTATION = "cudnn"


def obstacle(call: Call) -> str | None:
    pattern, dim = call.plain_pattern, call.q.shape[3]
    if call.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"needs bfloat16 or float16, not {call.q.dtype}"
    if dim > 128 or dim % 8:
        return f"serves heads whose width is a multiple of 8 up to 128, not {dim}"
    if not call.scoring.is_plain:
        return "serves no score_mod, no bias, and only a positive scale"
    causal = type(pattern) is Causal or (type(pattern) is Window and pattern.causal and not pattern.sinks)
    if not (type(pattern) is Full or (causal and call.known_offset == 0)):
        return "serves Full, and for as many queries as keys Causal and a causal Window; no sinks, segments or offset"
    return None


def attend(call: Call) -> Result:
    pattern, options = call.plain_pattern, {"scale": call.scoring.scale, "implementation": IMPLEMENTATION}
    window = (min(pattern.size, call.k.shape[1]) - 1, 0) if isinstance(pattern, Window) else None
    causal = not isinstance(pattern, Full)
    out = jax.nn.dot_product_attention(call.q, call.k, call.v, is_causal=causal, local_window_size=window, **options)  # type: ignore[call-overload]
    unknown = jnp.full(call.q.shape[:3], jnp.nan).mT
    return Result(out, unknown, unknown)
