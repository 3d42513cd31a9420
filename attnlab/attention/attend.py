"""The public attention functions."""

from typing import Any, Literal, overload

import jax
from jaxtyping import Array, Float

from attnlab.attention import reference, selection
from attnlab.attention.backends import Backend, BackendName
from attnlab.attention.inputs import prepare
from attnlab.attention.patterns import Pattern
from attnlab.attention.running import run_attention
from attnlab.attention.stats import Stats


@overload
def attend(
    q: Array, k: Array, v: Array, pattern: Pattern, *, return_stats: Literal[False] = False, **options: Any
) -> Array: ...
@overload
def attend(
    q: Array, k: Array, v: Array, pattern: Pattern, *, return_stats: Literal[True], **options: Any
) -> tuple[Array, Stats]: ...
def attend(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    pattern: Pattern,
    *,
    backend: BackendName | Backend = "auto",
    return_stats: bool = False,
    **options: Any,
) -> Float[Array, "batch queries heads value_dim"] | tuple[Array, Stats]:
    """Attention in which each query sees the keys that `pattern` gives it. A query that sees none gets zeros.

        out = dropout(softmax(score_mod(scale * q . k) + bias)) . v

    Args:
        backend: "auto", "pallas", "triton", "cudnn", "xla" or "reference".
        return_stats: also return `Stats`, with each query's entropy, log-sum-exp and largest logit.
        **options: any of
            segment_ids: [batch, keys]. A run of equal ids is a document, and 0 is padding.
            query_segment_ids: [batch, queries], where the queries are not among the keys.
            query_offset: the first query's position, which may be traced. By default the queries come last.
            mask: booleans that broadcast to [batch, heads, queries, keys]. A query sees a key only if both the
                pattern and the mask show it.
            scale: multiplies the dot products, and may be traced. By default 1 / sqrt(dim).
            score_mod: an elementwise function of (score, head, query position, key position).
            bias: added after score_mod, with gradients: [batch, heads, queries, keys] or a `RelativeBias`.
            sink_logits: [heads], with gradients. Each is one more logit in the softmax, whose value is zero.
            dropout_rate, dropout_key: the probability with which a weight is dropped, and the random key.
            broadcast_dropout: drop the same weights in every sequence and head.
            sink_positions: "cache" puts a window's sinks at their distance within the cache. By default "text".
            rotate: with "cache", the function of (q, positions) that applied RoPE to `q` and `k`.
    """
    inputs = prepare(q, k, v, pattern, **options)
    chosen = selection.choose(backend, inputs, return_stats)
    out, stats = run_attention(inputs, chosen, return_stats)
    return (out, stats) if return_stats else out


def attention_weights(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    pattern: Pattern,
    **options: Any,
) -> Float[Array, "batch heads queries keys"]:
    """The full matrix of weights by which `attend` multiplies the values, in float32.

    It takes the options of `attend`. A row lacks the weight of a learned sink, and has been through any dropout.
    """
    inputs = prepare(q, k, k, pattern, **options)
    return jax.jit(reference.weights_after_dropout)(inputs)
