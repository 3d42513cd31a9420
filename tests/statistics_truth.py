"""Gradients through the entropy and the log-sum-exp, in float64 NumPy, by the chain rule through the weights."""

import numpy as np
import truth


def attention(q, k, v, d_out, seen, d_statistics, **options):
    """As `truth.attention`, where `d_statistics` may hold the cotangents of `entropy` and `lse`."""
    expected = truth.attention(q, k, v, d_out, seen, **options)
    if not d_statistics:
        return expected
    p = expected["weights"]
    d_entropy, d_lse = (np.asarray(d_statistics.get(name, 0), np.float64)[..., None] for name in ("entropy", "lse"))
    dp = -d_entropy * (np.log(np.where(p > 0, p, 1)) + 1) / np.log(2)
    d_scores = p * (dp - (p * dp).sum(axis=-1, keepdims=True)) + p * d_lse / np.log(2)
    dq, dk = _through_scores(d_scores, q, k, **options)
    return expected | {name: expected[name] + x for name, x in (("dq", dq), ("dk", dk), ("d_scores", d_scores))}


def _through_scores(d_scores, q, k, *, scale=None, score_mod=None, query_offset=None, **_):
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    q, k = (np.repeat(np.asarray(x, np.float64), heads // x.shape[2], 2).swapaxes(1, 2) for x in (q, k))
    scale = dim**-0.5 if scale is None else scale
    if score_mod:
        offset = keys - queries if query_offset is None else int(query_offset)
        where = np.arange(heads)[:, None, None], offset + np.arange(queries)[:, None], np.arange(keys)
        with np.errstate(all="ignore"):
            above, below = (score_mod(np, q @ k.mT * scale + step, *where) for step in (1e-5, -1e-5))
            d_scores = d_scores * np.nan_to_num((above - below) / 2e-5)
    dk = (d_scores.mT @ q).reshape(batch, kv_heads, -1, keys, dim).sum(axis=2)
    return (d_scores @ k * scale).swapaxes(1, 2), (dk * scale).swapaxes(1, 2)
