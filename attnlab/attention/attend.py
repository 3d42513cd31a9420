"""The public attention functions."""

import functools
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention import reference, selection
from attnlab.attention.backends import REFERENCE, Backend, BackendName
from attnlab.attention.backends.base import MAX_ELEMENTS
from attnlab.attention.devices import device_of
from attnlab.attention.distributed import on_each_device
from attnlab.attention.doctor.kinds import CallKind
from attnlab.attention.inputs import AttentionInputs, prepare
from attnlab.attention.patterns import Pattern
from attnlab.errors import InputError
from attnlab.kernels.interface import Lse, Result, SplitLse


class Stats(NamedTuple):
    """From the same pass as the output. The entropy and the log-sum-exp have gradients, as the output has."""

    entropy: Float[Array, "batch heads queries"]  # bits
    lse: Float[Array, "batch heads queries"]  # log2 of the softmax's sum
    visible: Int[Array, "batch queries"]  # how many keys the pattern shows each query
    observed: Any = None  # in a model, what its probe returned
    backend: Backend | None = None  # in a model, the one that ran
    # With a bias or a score_mod: what `lse` lost in being rounded to float32. Near -1e9, that is log2 of the whole sum.
    lse_remainder: Float[Array, "batch heads queries"] | None = None
    max_logit: Float[Array, "batch heads queries"] | None = None

    @classmethod
    def of(cls, entropy: Array, lse: Lse, visible: Array) -> "Stats":
        rounded, remainder = SplitLse.parts_of(lse)
        return cls(entropy, rounded, visible, lse_remainder=jax.lax.stop_gradient(remainder))

    @property
    def exact_lse(self) -> Lse:
        """`lse` with its remainder, as a pytree from which weights can be recomputed."""
        return self.lse if self.lse_remainder is None else SplitLse(self.lse, self.lse_remainder)

    @property
    def entropy_share(self) -> Float[Array, "batch heads queries"]:
        """Entropy over its maximum, log2(visible). 0 where a query has no choice of keys."""
        return self.entropy / jnp.log2(jnp.maximum(self.visible, 2))[:, None]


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
    v: Float[Array, "batch keys kv_heads dim"],
    pattern: Pattern,
    *,
    backend: BackendName | Backend = "auto",
    return_stats: bool = False,
    **options: Any,
) -> Float[Array, "batch queries heads dim"] | tuple[Array, Stats]:
    """Attention in which each query sees the keys that `pattern` gives it. A query that sees none gets zeros.

    Args:
        backend: "auto", "pallas", "triton", "cudnn", "xla" or "reference".
        return_stats: also return `Stats`, with each query's entropy.
        **options: any of
            segment_ids: [batch, keys]. A run of equal ids is a document, and 0 is padding.
            query_segment_ids: [batch, queries], where the queries are not among the keys.
            query_offset: the first query's position, which may be traced. By default the queries come last.
            scale: multiplies the dot products, and may be traced. By default 1 / sqrt(dim).
            score_mod: an elementwise function of (score, head, query position, key position).
            bias: added after score_mod, with gradients: [batch, heads, queries, keys] or a `RelativeBias`.
            sink_positions: "cache" puts a window's sinks at their distance within the cache. By default "text".
            rotate: with "cache", the function of (q, positions) that applied RoPE to `q` and `k`.
    """
    call = prepare(q, k, v, pattern, **options)
    out, stats = run_attention(call, selection.choose(backend, call, return_stats), return_stats)
    return (out, stats) if return_stats else out


@jax.jit(static_argnums=(1, 2))
def run_attention(
    call: AttentionInputs, backend: Backend, entropy: bool
) -> tuple[Float[Array, "batch queries heads dim"], Stats]:
    vetting = functools.partial(selection.for_entropy_gradient, CallKind.of(call), device_of(call.q))

    def run(call: AttentionInputs) -> Result:
        if max(call.q.size, call.k.size) > MAX_ELEMENTS:
            raise InputError(f"q {call.q.shape} or k {call.k.shape} has over {MAX_ELEMENTS:,} elements on one device.")
        return backend.attend(call, entropy, vetting)

    out, lse, bits = run(call) if backend == REFERENCE else on_each_device(run, call)  # XLA shards the reference
    return out, Stats.of(bits, lse, call.visible())


def attention_weights(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    pattern: Pattern,
    **options: Any,
) -> Float[Array, "batch heads queries keys"]:
    """The full matrix of weights, in float32. Takes the options of `attend`."""
    return jax.jit(reference.weights)(prepare(q, k, k, pattern, **options))[0]
