"""`attend` as the `attention_fn` of Flax's own attention modules, in NNX and in Linen."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.attention import arguments, reference, selection
from attnlab.attention.backends import BackendName
from attnlab.attention.inputs import OPTIONS, AttentionInputs, narrowed_to, prepare
from attnlab.attention.masks import without_tracing
from attnlab.attention.patterns import Pattern
from attnlab.attention.running import run_attention
from attnlab.errors import InputError

_SET_BY_THE_MODULE = ("mask", "dropout_rate", "dropout_key", "broadcast_dropout")


def flax_attention_fn(pattern: Pattern, *, backend: BackendName = "auto", **options: Any) -> Callable[..., Array]:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `flax.linen.MultiHeadDotProductAttention`.

    A query sees a key only if both `pattern` and the module's mask show it. A query that sees no key gets zeros, where
    Flax's own function would average all the values.

    Args:
        backend, **options: as for `attend`. The mask and the dropout come from the module.
    """
    arguments.check_pattern_type(pattern)
    for name in _SET_BY_THE_MODULE:
        if name in options:
            raise InputError(f"flax_attention_fn takes {name} from the Flax module, and not as an option.")
    arguments.refuse_options("flax_attention_fn", [name for name in options if name not in OPTIONS], OPTIONS)

    # Linen passes only the keywords that this signature names, so it must name every one that could change the result.
    def attention_fn(
        query: Float[Array, "*batch queries heads dim"],
        key: Float[Array, "*batch keys kv_heads dim"],
        value: Float[Array, "*batch keys kv_heads value_dim"],
        bias: Float[Array, "*#batch #heads #queries #keys"] | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: PRNGKeyArray | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: Any = None,  # Products are always summed in float32, and float32 inputs get the highest precision.
        module: Any = None,
        is_causal: bool = False,
        input_positions: Array | None = None,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Float[Array, "*batch queries heads value_dim"]:
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise InputError("flax_attention_fn runs fused kernels, which cannot use the module's own einsums.")
        if input_positions is not None:
            raise InputError("flax_attention_fn applies no RoPE, so it takes no input_positions. Rotate q and k first.")
        if bias is not None and options.get("bias") is not None:
            raise InputError("flax_attention_fn was given a bias twice: as an option, and in the call.")
        batch_shape = query.shape[:-3]
        if key.shape[:-3] != batch_shape or value.shape[:-3] != batch_shape:
            raise InputError(f"The batch axes of q {query.shape}, k {key.shape} and v {value.shape} differ.")

        dtype = dtype or jnp.result_type(query, key, value)
        q, k, v = (_with_one_batch_axis(x, batch_shape, 3).astype(dtype) for x in (query, key, value))
        call_options = dict(options) if bias is None else {**options, "bias": bias}
        for name, own_axes in (("bias", 3), ("segment_ids", 1), ("query_segment_ids", 1)):
            if isinstance(call_options.get(name), jax.Array | np.ndarray):
                call_options[name] = _with_one_batch_axis(call_options[name], batch_shape, own_axes)
        if mask is not None:
            call_options["mask"] = without_tracing(lambda x: _with_one_batch_axis(x != 0, batch_shape, 3), mask)
            if q.shape[1] == 1 and options.get("query_offset") is None:
                call_options["query_offset"] = _decoding_position(k, v, call_options["mask"])
        if not deterministic:
            call_options.update(dropout_rate=dropout_rate, dropout_key=dropout_rng, broadcast_dropout=broadcast_dropout)

        inputs = prepare(q, k, v, pattern, **call_options)
        if is_causal:
            inputs = _with_causal_mask(inputs)
        if module is not None:
            _sow_weights(module, inputs, batch_shape)
        out, _ = run_attention(inputs, selection.choose(backend, inputs, False), False)
        return out.reshape(*batch_shape, *out.shape[1:])

    return attention_fn


def _with_one_batch_axis(x: Any, batch_shape: tuple[int, ...], own_axes: int) -> Any:
    """Joins the axes before the last `own_axes` into one. It has size 1 if `x` is the same for the whole batch."""
    leading_shape = x.shape[:-own_axes]
    own_shape = x.shape[-own_axes:]
    if not arguments.broadcasts(leading_shape, batch_shape):
        raise InputError(f"An array of the shape {x.shape} does not broadcast to the batch axes {batch_shape}.")
    if len(leading_shape) == len(batch_shape) == 1 or len(own_shape) < own_axes:
        return x
    if math.prod(leading_shape) > 1:
        xp = np if isinstance(x, np.ndarray) else jnp
        x = xp.broadcast_to(x, (*batch_shape, *own_shape))
    return x.reshape(-1, *own_shape)


def _decoding_position(k: Array, v: Array, mask: Array) -> Int[Array, ""]:
    """The position of a lone query: that of the last key which the mask shows, or which is not all zeros.

    With `decode=True`, Flax passes its whole cache, and does not say how full it is. The slots after the query's are
    masked, and still hold the zeros that they began with. The mask alone would not do, since the caller's part of it
    may hide the query's own key. For keys that are not such a cache, this is the last position, as in `attend`.
    """
    is_written = (k != 0).any(axis=(0, 2, 3)) | (v != 0).any(axis=(0, 2, 3))
    is_shown = mask.any(axis=tuple(range(mask.ndim - 1)))
    return jnp.where(is_written | is_shown, jnp.arange(k.shape[1]), 0).max()


def _with_causal_mask(inputs: AttentionInputs) -> AttentionInputs:
    """Flax's `is_causal` shows query i the keys 0 to i, whatever the number of keys."""
    end = np.arange(inputs.q.shape[1])[None] + 1
    return narrowed_to(inputs, np.zeros_like(end), end)


def _sow_weights(module: Any, inputs: AttentionInputs, batch_shape: tuple[int, ...]) -> None:
    """Serves `sow_weights=True`, with the full matrix of weights before dropout, as Flax's own function does."""
    weights = jax.jit(reference.weights)(inputs).weights.astype(inputs.q.dtype)
    collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights.reshape(*batch_shape, *weights.shape[1:]))
