"""The Triton programs: a forward pass, and a backward pass for the queries and one for the keys.

A program owns one block of rows of one head, and walks the blocks of the other side in three runs: masked, whole, and
masked. Lengths are multiples of the blocks, so no load needs a mask.

Arguments in capitals are compile-time constants, and the others are pointers. All three programs take:

    spans       (start, end), each [batch, groups, queries]
    indices     (query positions, key positions, [first head, first batch row, dropout seed])
    runs        [batch, groups, blocks, 4], the bounds of the three runs
    CONFIG      a `Config`
    SCORE_MOD   None, or a function that gives the new score and its slope
    DROPOUT     None, or a function that gives the factor of a weight

The other functions in capitals are those of kernels/softmax.py, translated to Triton.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnlab.kernels import softmax

MASK_VALUE = tl.constexpr(softmax.MASK_VALUE)
FLOOR = tl.constexpr(softmax.FLOOR)
LOG2_E = tl.constexpr(softmax.LOG2_E)
WHOLE_RUN = tl.constexpr(1)  # the one of the three runs that needs no mask


class Config(NamedTuple):
    """The numbers that a program is compiled for. The sizes are those after padding."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    groups: int
    dim: int
    value_dim: int
    own_rows: int  # in the block that a program owns
    visited_rows: int  # in each block that it visits
    scale: float
    scoring_heads: int  # `Scoring.heads`
    dropout_counts_rows: bool


@triton.jit
def _pointers(base, batch, rows, head, LENGTH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Points to some rows of one head, in an array of the shape [batch, LENGTH, HEADS, DIM]."""
    return base + ((batch * LENGTH + rows[:, None]) * HEADS + head) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _query_rows(base, batch, queries, head, CONFIG: tl.constexpr, DIM: tl.constexpr):
    return _pointers(base, batch, queries, head, CONFIG.queries, CONFIG.heads, DIM)


@triton.jit
def _key_rows(base, batch, keys, kv_head, CONFIG: tl.constexpr, DIM: tl.constexpr):
    return _pointers(base, batch, keys, kv_head, CONFIG.keys, CONFIG.kv_heads, DIM)


@triton.jit
def _locate_queries(CONFIG: tl.constexpr):
    """The work of a program that owns a block of queries. `batch_group` indexes the first two axes of the spans."""
    own_block = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest causal rows go first
    head = tl.program_id(1)
    batch = tl.program_id(2)
    kv_head = head // (CONFIG.heads // CONFIG.kv_heads)
    batch_group = batch * CONFIG.groups + head // (CONFIG.heads // CONFIG.groups)
    return own_block, batch, head, kv_head, batch_group


@triton.jit
def _run_bounds(runs, batch_group, own_block, RUN: tl.constexpr):
    """The first block of one of the three runs, and the one after its last."""
    bounds = runs + 4 * (batch_group * tl.num_programs(0) + own_block)
    return tl.load(bounds + RUN), tl.load(bounds + RUN + 1)


@triton.jit
def _scores(dot_products, place, spans, indices, CONFIG: tl.constexpr, SCORE_MOD: tl.constexpr, MASKED: tl.constexpr):
    """The scores in base 2, and the slope of score_mod.

    `place` is (batch, batch_group, head, query rows, key rows). The rows broadcast against the dot products.
    """
    _, batch_group, _, queries, keys = place
    s = dot_products * CONFIG.scale
    slope = 1.0
    if SCORE_MOD is not None:
        head, query_positions, key_positions = _global_indices(place, indices, CONFIG)
        s, slope = SCORE_MOD(s, head, query_positions, key_positions)
        # This is `softmax.in_base_two`. The zeros give the full shape to the result of a score_mod that ignores `s`.
        s = tl.maximum(s * LOG2_E + tl.zeros(dot_products.shape, tl.float32), MASK_VALUE)
    else:
        s *= LOG2_E
    if MASKED:
        start, end = spans
        offsets = batch_group * CONFIG.queries + queries
        s = tl.where((keys >= tl.load(start + offsets)) & (keys < tl.load(end + offsets)), s, MASK_VALUE)
    return s, slope


@triton.jit
def _dropout_factor(place, indices, CONFIG: tl.constexpr, DROPOUT: tl.constexpr):
    """This is `Scoring.dropout_factor`, but 1 without dropout."""
    factor = 1.0
    if DROPOUT is not None:
        batch, _, _, _, key_rows = place
        scalars = indices[2]
        first_batch = tl.load(scalars + 1)
        seed = tl.load(scalars + 2)
        head, queries, keys = _global_indices(place, indices, CONFIG)
        if CONFIG.dropout_counts_rows:
            keys = key_rows
        factor = DROPOUT(seed, first_batch + batch, head, queries, keys)
    return factor


@triton.jit
def _global_indices(place, indices, CONFIG: tl.constexpr):
    """The head as the caller counts it, and the positions of the queries and of the keys."""
    _, batch_group, head, queries, keys = place
    query_positions, key_positions, scalars = indices
    first_head = tl.load(scalars)
    return (
        first_head + head % CONFIG.scoring_heads,
        tl.load(query_positions + batch_group * CONFIG.queries + queries),
        tl.load(key_positions + batch_group * CONFIG.keys + keys),
    )


@triton.jit
def _load_per_query(per_query, batch, head, queries, CONFIG: tl.constexpr):
    """From `Cotangents.per_query`: the log-sum-exp, and a tuple of `delta` and of `d_entropy` if there is one."""
    offsets = (batch * CONFIG.heads + head) * CONFIG.queries + queries
    lse = tl.load(per_query[0] + offsets)
    terms = (tl.load(per_query[1] + offsets),)
    if len(per_query) > 2:
        terms += (tl.load(per_query[2] + offsets),)  # type: ignore[assignment]
    return lse, terms


@triton.jit
def forward(
    q, k, v, spans, indices, runs, out, lse_parts, other_statistics,
    CONFIG: tl.constexpr, SCORE_MOD: tl.constexpr, DROPOUT: tl.constexpr,
    LSE_PARTS: tl.constexpr, STEP: tl.constexpr, FINISH: tl.constexpr,
):  # fmt: skip
    """Stores the output and `Result.statistics` of one block of queries.

    The first `LSE_PARTS` statistics are stacked in `lse_parts`, and the rest in `other_statistics`.
    """
    own_block, batch, head, kv_head, batch_group = _locate_queries(CONFIG)
    queries = own_block * CONFIG.own_rows + tl.arange(0, CONFIG.own_rows)
    q_block = tl.load(_query_rows(q, batch, queries, head, CONFIG, CONFIG.dim))

    running_sum = tl.zeros([CONFIG.own_rows], tl.float32)
    running_max = running_sum + FLOOR
    running_moment = running_sum
    accumulator = tl.zeros([CONFIG.own_rows, CONFIG.value_dim], tl.float32)
    for run in tl.static_range(3):
        first, last = _run_bounds(runs, batch_group, own_block, run)
        for block in range(first, last):
            keys = block * CONFIG.visited_rows + tl.arange(0, CONFIG.visited_rows)
            place = batch, batch_group, head, queries[:, None], keys[None, :]
            k_block = tl.load(_key_rows(k, batch, keys, kv_head, CONFIG, CONFIG.dim))
            dot_products = tl.dot(q_block, tl.trans(k_block), input_precision="ieee")
            s, _ = _scores(dot_products, place, spans, indices, CONFIG, SCORE_MOD, run != WHOLE_RUN)
            p, alpha, running_max, running_sum, running_moment = STEP(s, running_max, running_sum, running_moment)
            if DROPOUT is not None:
                p *= _dropout_factor(place, indices, CONFIG, DROPOUT)
            v_block = tl.load(_key_rows(v, batch, keys, kv_head, CONFIG, CONFIG.value_dim))
            accumulator = tl.dot(p.to(q_block.dtype), v_block, accumulator * alpha[:, None], input_precision="ieee")

    results = FINISH(accumulator, running_max, running_sum, running_moment)  # the output, and then the statistics
    tl.store(_query_rows(out, batch, queries, head, CONFIG, CONFIG.value_dim), results[0].to(q_block.dtype))
    offsets = (batch * CONFIG.heads + head) * CONFIG.queries + queries
    stride = tl.num_programs(2) * CONFIG.heads * CONFIG.queries  # from one stacked statistic to the next
    for index in tl.static_range(LSE_PARTS):
        tl.store(lse_parts + index * stride + offsets, results[1 + index])
    for index in tl.static_range(len(results) - 1 - LSE_PARTS):
        tl.store(other_statistics + index * stride + offsets, results[1 + LSE_PARTS + index])


@triton.jit
def backward_queries(
    q, k, v, spans, indices, runs, d_out, per_query, dq,
    CONFIG: tl.constexpr, SCORE_MOD: tl.constexpr, DROPOUT: tl.constexpr,
    BACKWARD_STEP: tl.constexpr, THROUGH_SCORE_MOD: tl.constexpr,
):  # fmt: skip
    """Stores dq for one block of queries."""
    own_block, batch, head, kv_head, batch_group = _locate_queries(CONFIG)
    queries = own_block * CONFIG.own_rows + tl.arange(0, CONFIG.own_rows)
    q_block = tl.load(_query_rows(q, batch, queries, head, CONFIG, CONFIG.dim))
    d_out_block = tl.load(_query_rows(d_out, batch, queries, head, CONFIG, CONFIG.value_dim))
    lse, terms = _load_per_query(per_query, batch, head, queries[:, None], CONFIG)

    dq_sum = tl.zeros(q_block.shape, tl.float32)
    for run in tl.static_range(3):
        first, last = _run_bounds(runs, batch_group, own_block, run)
        for block in range(first, last):
            keys = block * CONFIG.visited_rows + tl.arange(0, CONFIG.visited_rows)
            place = batch, batch_group, head, queries[:, None], keys[None, :]
            k_block = tl.load(_key_rows(k, batch, keys, kv_head, CONFIG, CONFIG.dim))
            v_block = tl.load(_key_rows(v, batch, keys, kv_head, CONFIG, CONFIG.value_dim))
            dot_products = tl.dot(q_block, tl.trans(k_block), input_precision="ieee")
            s, slope = _scores(dot_products, place, spans, indices, CONFIG, SCORE_MOD, run != WHOLE_RUN)
            dp = tl.dot(d_out_block, tl.trans(v_block), input_precision="ieee")
            _, ds = BACKWARD_STEP(s - lse, dp, _dropout_factor(place, indices, CONFIG, DROPOUT), *terms)
            if SCORE_MOD is not None:
                ds = THROUGH_SCORE_MOD(ds, slope)
            dq_sum = tl.dot(ds.to(q_block.dtype), k_block, dq_sum, input_precision="ieee")

    tl.store(_query_rows(dq, batch, queries, head, CONFIG, CONFIG.dim), (dq_sum * CONFIG.scale).to(q_block.dtype))


@triton.jit
def backward_keys(
    q, k, v, spans, indices, runs, d_out, per_query, dk, dv,
    CONFIG: tl.constexpr, SCORE_MOD: tl.constexpr, DROPOUT: tl.constexpr,
    BACKWARD_STEP: tl.constexpr, THROUGH_SCORE_MOD: tl.constexpr,
):  # fmt: skip
    """Stores dk and dv for one block of keys. The scores are transposed here: keys down, queries across."""
    own_block = tl.program_id(0)
    kv_head = tl.program_id(1)
    batch = tl.program_id(2)
    q_heads_per_kv_head: tl.constexpr = CONFIG.heads // CONFIG.kv_heads
    batch_group = batch * CONFIG.groups + kv_head // (CONFIG.kv_heads // CONFIG.groups)
    keys = own_block * CONFIG.own_rows + tl.arange(0, CONFIG.own_rows)
    k_block = tl.load(_key_rows(k, batch, keys, kv_head, CONFIG, CONFIG.dim))
    v_block = tl.load(_key_rows(v, batch, keys, kv_head, CONFIG, CONFIG.value_dim))

    dk_sum = tl.zeros(k_block.shape, tl.float32)
    dv_sum = tl.zeros(v_block.shape, tl.float32)
    for head in range(kv_head * q_heads_per_kv_head, (kv_head + 1) * q_heads_per_kv_head):
        for run in tl.static_range(3):
            first, last = _run_bounds(runs, batch_group, own_block, run)
            for block in range(first, last):
                queries = block * CONFIG.visited_rows + tl.arange(0, CONFIG.visited_rows)
                place = batch, batch_group, head, queries[None, :], keys[:, None]
                q_block = tl.load(_query_rows(q, batch, queries, head, CONFIG, CONFIG.dim))
                d_out_block = tl.load(_query_rows(d_out, batch, queries, head, CONFIG, CONFIG.value_dim))
                dot_products = tl.dot(k_block, tl.trans(q_block), input_precision="ieee")
                s, slope = _scores(dot_products, place, spans, indices, CONFIG, SCORE_MOD, run != WHOLE_RUN)
                dp = tl.dot(v_block, tl.trans(d_out_block), input_precision="ieee")
                lse, terms = _load_per_query(per_query, batch, head, queries[None, :], CONFIG)
                p, ds = BACKWARD_STEP(s - lse, dp, _dropout_factor(place, indices, CONFIG, DROPOUT), *terms)
                if SCORE_MOD is not None:
                    ds = THROUGH_SCORE_MOD(ds, slope)
                dv_sum = tl.dot(p.to(k_block.dtype), d_out_block, dv_sum, input_precision="ieee")
                dk_sum = tl.dot(ds.to(k_block.dtype), q_block, dk_sum, input_precision="ieee")

    tl.store(_key_rows(dk, batch, keys, kv_head, CONFIG, CONFIG.dim), (dk_sum * CONFIG.scale).to(k_block.dtype))
    tl.store(_key_rows(dv, batch, keys, kv_head, CONFIG, CONFIG.value_dim), dv_sum.to(k_block.dtype))
