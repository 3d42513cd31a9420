"""Attention in float64 NumPy, from plain boolean masks and with gradients derived by hand."""

import numpy as np

import attnlab


def plain_mask(pattern, i, j, start):
    """Whether query i sees key j, where both lie in a document that begins at `start`."""
    causal = j <= i if getattr(pattern, "causal", True) else np.ones_like(j <= i)
    distance = abs(i - j)
    match pattern:
        case attnlab.Full():
            return np.ones_like(causal)
        case attnlab.Causal() | attnlab.TopK():
            return causal
        case attnlab.Window(size=size, sinks=sinks):
            return causal & ((distance < size) | ((j - start < sinks) & (j < i)))
        case attnlab.Strided(stride=stride):
            return causal & ((distance < stride) | (distance % stride == 0))
        case attnlab.Dilated(size=size, dilation=dilation):
            return causal & (distance % dilation == 0) & (distance // dilation < size)
        case attnlab.Prefix(length=length):
            return causal | (j - start < length)


def mask(pattern, batch, queries, keys, segment_ids=None, query_offset=None):
    ids = np.ones((batch, keys), int) if segment_ids is None else np.asarray(segment_ids)
    offset = keys - queries if query_offset is None else int(query_offset)
    seen, j = np.zeros((batch, queries, keys), bool), np.arange(keys)
    for b in range(batch):
        run = np.cumsum(np.diff(ids[b], prepend=ids[b, 0]) != 0)
        for row, i in enumerate(range(offset, offset + queries)):
            same = (run == run[i]) & (ids[b] != 0)
            seen[b, row] = same & plain_mask(pattern, i, j, same.argmax())
    return seen


def attention(
    q, k, v, d_out, seen, *, keep=None, scale=None, score_mod=None, bias=None, query_offset=None, mask=True, dropout=1.0
):
    """`score_mod` takes NumPy as its first argument. Its slope is taken by central differences.

    `mask` and `dropout` broadcast to [batch, heads, queries, keys]. The second is the factor for each weight.
    """
    q, k, v, d_out = (np.asarray(x, np.float64) for x in (q, k, v, d_out))
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    q, k, v, d_out = (np.repeat(x, heads // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v, d_out))
    scale = dim**-0.5 if scale is None else scale
    scores, slope = q @ k.mT * scale, 1.0
    if score_mod:
        offset = keys - queries if query_offset is None else int(query_offset)
        where = np.arange(heads)[:, None, None], offset + np.arange(queries)[:, None], np.arange(keys)
        with np.errstate(all="ignore"):
            slope = (score_mod(np, scores + 1e-5, *where) - score_mod(np, scores - 1e-5, *where)) / 2e-5
            scores, slope = score_mod(np, scores, *where), np.nan_to_num(slope)
    scores = np.where(seen[:, None] & mask, scores + (0 if bias is None else np.asarray(bias, np.float64)), -np.inf)
    if keep:
        scores = np.where(np.argsort(np.argsort(-scores, kind="stable")) < keep, scores, -np.inf)
    p = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    p /= np.maximum(p.sum(-1, keepdims=True), 1e-300)
    dp = d_out @ v.mT * dropout
    d_scores = p * (dp - (p * dp).sum(-1, keepdims=True))
    ds = d_scores * slope * scale
    by_query_head = ds.mT @ q, (p * dropout).mT @ d_out
    dk, dv = (x.reshape(batch, kv_heads, heads // kv_heads, keys, -1).sum(2).swapaxes(1, 2) for x in by_query_head)
    return {
        "out": (p * dropout @ v).swapaxes(1, 2),
        "max_logit": scores.max(-1),
        "entropy": -(p * np.log2(np.where(p > 0, p, 1))).sum(-1),
        "dq": (ds @ k).swapaxes(1, 2),
        "dk": dk,
        "dv": dv,
        "d_scores": d_scores,
        "weights": p,
    }


def kept_by_dropout(seed, rate, batch, head, query, key, salt=0):
    """Dropout's hash in 64-bit NumPy integers. Resumed runs rely on it staying the same."""
    state = seed
    for counter in (salt, batch, head, query, key):
        state = (state + np.asarray(counter, np.uint64) * 0x9E3779B9) % 2**32
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            state = (state ^ (state >> shift)) * multiplier % 2**32
    return state >= int(rate * 2**32)


def streaming_attention(q, k, v, window, segment_ids, *, frequencies, gain=1.0, slopes=0.0, bias=0.0):
    """StreamingLLM, a query at a time: it keeps a cache of the sinks and the window, numbers that 0, 1, 2 and so on,
    and applies RoPE and ALiBi by those numbers. q and k are not yet rotated. Gives the output and the weights."""
    (batch, length, heads, dim), (_, _, kv_heads, _) = q.shape, k.shape
    k, v = (np.repeat(np.asarray(x, np.float64), heads // kv_heads, axis=2) for x in (k, v))
    bias = np.broadcast_to(bias, (batch, heads, length, length))
    weights = np.zeros(bias.shape)

    def rotated(x, numbers):
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * np.exp(1j * numbers[:, None, None] * frequencies)
        return gain * np.concatenate([turned.real, turned.imag], axis=-1)

    for b, ids in enumerate(segment_ids):
        for document in np.split(np.arange(length), np.flatnonzero(np.diff(ids)) + 1):
            behind = []
            for i in document if ids[document[0]] else ():
                behind.append(i)
                if len(behind) > window.sinks + window.size:
                    del behind[window.sinks]
                ahead = [] if window.causal else [j for j in document if i < j < i + window.size]
                cache, own = behind + ahead, np.array([len(behind) - 1])
                numbers = np.arange(len(cache))
                scores = np.einsum("hd,jhd->hj", rotated(q[b, [i]], own)[0], rotated(k[b, cache], numbers)) / dim**0.5
                p = np.exp(scores - np.reshape(slopes, (-1, 1)) * abs(own - numbers) + bias[b, :, i][:, cache])
                weights[b, :, i][:, cache] = p / p.sum(axis=-1, keepdims=True)
    return np.einsum("bhqk,bkhd->bqhd", weights, v), weights
