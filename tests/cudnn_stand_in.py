"""cuDNN's two operations in NumPy, for a machine with no GPU. JAX's own handling of the offsets runs above them.

They follow cuDNN's documented layout. A packed tensor is addressed by offsets in elements, each segment has its own
row of log-sum-exps, and whatever lies in no segment is left unwritten, which here means NaN.
"""

import functools

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

calls = []  # the operations that have run, as "forward" or "backward" and "plain" or "packed"


def sequences(q, k, v, lengths, key_lengths, offsets, key_offsets):
    """The tokens of each sequence, counted through the flattened batch."""
    if offsets.ndim == 1:
        starts = [np.arange(len(x)) * x.shape[1] for x in (q, k)]
        lengths, key_lengths = (np.full(len(x), x.shape[1]) for x in (q, k))
    else:
        assert v.shape == k.shape, "the offsets of the keys address the values too"
        starts = [each.ravel() // x[0, 0].size for each, x in ((offsets, q), (key_offsets, k))]
    for query, count, key, key_count in zip(starts[0], lengths.ravel(), starts[1], key_lengths.ravel(), strict=False):
        yield slice(query, query + count), slice(key, key + key_count)


def by_head(x, heads):
    x = np.asarray(x, np.float64).reshape(-1, *x.shape[2:])
    return np.repeat(x, heads // x.shape[1], axis=1).swapaxes(0, 1)


def scores(q, k, *, scale, mask_type, sliding_window_length, **_):
    distance = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    is_causal = mask_type in (fused.MaskType.CAUSAL, fused.MaskType.PADDING_CAUSAL)
    hidden = (is_causal & (distance < 0)) | (distance >= (sliding_window_length or np.inf))
    return np.where(hidden, -np.inf, q @ k.mT * scale)


def forward(q, k, v, _bias, *layout, **options):
    calls.append(("forward", "plain" if layout[2].ndim == 1 else "packed"))
    Q, K, V = (by_head(x, q.shape[2]) for x in (q, k, v))
    out = np.full((*Q.shape[:2], v.shape[3]), np.nan)
    lse = np.full((max(layout[0].size, len(q)), q.shape[2], q.shape[1]), np.nan, np.float32)
    for index, (queries, keys) in enumerate(sequences(q, k, v, *layout[:4])):
        s = scores(Q[:, queries], K[:, keys], **options)
        if s.size:
            total = s.max(axis=-1) + np.log(np.exp(s - s.max(axis=-1, keepdims=True)).sum(axis=-1))
            lse[index, :, : s.shape[1]] = total
            out[:, queries] = np.exp(s - total[..., None]) @ V[:, keys]
    return [out.swapaxes(0, 1).reshape(*q.shape[:3], -1).astype(q.dtype), lse][: 1 + options["is_training"]]


def backward(q, k, v, _bias, *rest, **options):
    *layout, lse, out, d_out = rest
    calls.append(("backward", "plain" if layout[2].ndim == 1 else "packed"))
    Q, K, V, OUT, D_OUT = (by_head(x, q.shape[2]) for x in (q, k, v, out, d_out))
    dq, dk, dv = (np.full_like(x, np.nan) for x in (Q, K, V))
    for index, (queries, keys) in enumerate(sequences(q, k, v, *layout[:4])):
        s, cotangent = scores(Q[:, queries], K[:, keys], **options), D_OUT[:, queries]
        p = np.exp(s - lse[index, :, : s.shape[1], None])
        ds = p * (cotangent @ V[:, keys].mT - (cotangent * OUT[:, queries]).sum(-1, keepdims=True)) * options["scale"]
        dq[:, queries], dk[:, keys], dv[:, keys] = ds @ K[:, keys], ds.mT @ Q[:, queries], p.mT @ cotangent

    def like(gradient, x):
        return gradient.swapaxes(0, 1).reshape(*x.shape[:3], -1, x.shape[3]).sum(axis=3).astype(x.dtype)

    return [like(dq, q), like(dk, k), like(dv, v)]


def lower_on_a_cpu(primitive, function):
    def call(*operands, **options):
        shapes = jax.eval_shape(functools.partial(primitive.bind, **options), *operands)
        return jax.pure_callback(lambda *x: function(*map(np.asarray, x), **options), list(shapes), *operands)

    mlir.register_lowering(primitive, mlir.lower_fun(call, multiple_results=True), platform="cpu")


lower_on_a_cpu(fused._dot_product_attention_fwd_p, forward)
lower_on_a_cpu(fused._dot_product_attention_bwd_p, backward)
