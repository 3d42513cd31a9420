"""The Triton programs: a forward pass, and a backward pass for the queries and one for the keys.

Each takes a tile of one head, and walks its blocks in three runs: masked, whole, masked. Lengths are multiples of the
tiles, so no load needs a mask. Capitals are compile-time arguments, as Triton has it.
"""

import triton
import triton.language as tl

from attnlab.kernels import softmax

MASK_VALUE, FLOOR, LOG2_E = map(tl.constexpr, (softmax.MASK_VALUE, softmax.FLOOR, softmax.LOG2_E))


@triton.jit
def _tile(pointer, batch, rows, head, LENGTH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    return pointer + ((batch * LENGTH + rows[:, None]) * HEADS + head) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _run(visits, entry, RUN: tl.constexpr):
    """The first block of one of the three runs, and the one after its last."""
    return tl.load(visits + 4 * entry + RUN), tl.load(visits + 4 * entry + RUN + 1)


@triton.jit
def _scores(
    products,
    queries,
    keys,
    head,
    lane,
    spans,
    SIZES: tl.constexpr,
    SCORING: tl.constexpr,
    MODIFY: tl.constexpr,
    MASKED: tl.constexpr,
):
    """In base 2, with their slope. `queries` and `keys` are indices that broadcast against `products`."""
    start, end, query_positions, key_positions, first_head = spans
    s, slope, at = products * SCORING[0], 1.0, lane * SIZES[0] + queries
    if MODIFY is not None:
        head = tl.load(first_head) + head % SCORING[1]
        s, slope = MODIFY(s, head, tl.load(query_positions + at), tl.load(key_positions + lane * SIZES[1] + keys))
        s = tl.maximum(s * LOG2_E + tl.zeros(products.shape, tl.float32), MASK_VALUE)  # as `softmax.in_base_two`
    else:
        s *= LOG2_E
    if MASKED:
        s = tl.where((keys >= tl.load(start + at)) & (keys < tl.load(end + at)), s, MASK_VALUE)
    return s, slope


@triton.jit
def _load_per_query(per_query, at):
    """The two or three arrays of `Upstream.per_query`."""
    values = tl.load(per_query[0] + at), tl.load(per_query[1] + at)
    if len(per_query) > 2:
        values += (tl.load(per_query[2] + at),)
    return values


@triton.jit
def _weights_and_gradients(s, slope, dp, per_query, MODIFY: tl.constexpr, GRADIENT: tl.constexpr):
    log_p = s - per_query[0]
    p = tl.exp2(log_p)
    ds = GRADIENT(p, log_p, dp, *per_query[1:])
    if MODIFY is not None:
        ds = tl.where(p > 0, ds * slope, 0.0)  # a hidden score's slope may be NaN
    return p, ds


@triton.jit
def forward(
    q, k, v, spans, visits, out, lse, bits,
    SIZES: tl.constexpr, SCORING: tl.constexpr, MODIFY: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr, FINISH: tl.constexpr,
):  # fmt: skip
    """SIZES are the queries, keys, heads, key/value heads, groups and width. SCORING is the scale and the heads.

    The parts of the log-sum-exp, of which FINISH gives one or two, lie one after the other in `lse`.
    """
    tile, head, batch = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)  # longest first
    kv_head, lane = head // (SIZES[2] // SIZES[3]), batch * SIZES[4] + head // (SIZES[2] // SIZES[4])
    rows = tile * TILE + tl.arange(0, TILE)
    own = tl.load(_tile(q, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]))
    total, weighted = tl.zeros([TILE], tl.float32), tl.zeros(own.shape, tl.float32)
    peak, moment = total + FLOOR, total
    for run in tl.static_range(3):
        first, last = _run(visits, lane * tl.num_programs(0) + tile, run)
        for block in range(first, last):
            keys = block * BLOCK + tl.arange(0, BLOCK)
            keys_t = tl.trans(tl.load(_tile(k, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5])))
            products = tl.dot(own, keys_t, input_precision="ieee")
            s, _ = _scores(products, rows[:, None], keys[None, :], head, lane, spans, SIZES, SCORING, MODIFY, run != 1)
            p, fade, peak, total, moment = STEP(peak, total, moment, s)
            values = tl.load(_tile(v, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]))
            weighted = tl.dot(p.to(own.dtype), values, weighted * fade[:, None], input_precision="ieee")
    results = FINISH(peak, total, moment, weighted)
    tl.store(_tile(out, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]), results[0].to(own.dtype))
    for part in tl.static_range(len(results) - 2):
        tl.store(lse + ((part * tl.num_programs(2) + batch) * SIZES[2] + head) * SIZES[0] + rows, results[1 + part])
    tl.store(bits + (batch * SIZES[2] + head) * SIZES[0] + rows, results[len(results) - 1])


@triton.jit
def backward_queries(
    q, k, v, spans, visits, d_out, per_query, dq,
    SIZES: tl.constexpr, SCORING: tl.constexpr, MODIFY: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    GRADIENT: tl.constexpr,
):  # fmt: skip
    tile, head, batch = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_head, lane = head // (SIZES[2] // SIZES[3]), batch * SIZES[4] + head // (SIZES[2] // SIZES[4])
    rows = tile * TILE + tl.arange(0, TILE)
    own = tl.load(_tile(q, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]))
    upstream = tl.load(_tile(d_out, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]))
    at = (batch * SIZES[2] + head) * SIZES[0] + rows[:, None]
    of_rows = _load_per_query(per_query, at)
    total = tl.zeros(own.shape, tl.float32)
    for run in tl.static_range(3):
        first, last = _run(visits, lane * tl.num_programs(0) + tile, run)
        for block in range(first, last):
            keys = block * BLOCK + tl.arange(0, BLOCK)
            block_k = tl.load(_tile(k, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]))
            block_v = tl.load(_tile(v, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]))
            products = tl.dot(own, tl.trans(block_k), input_precision="ieee")
            s, slope = _scores(
                products, rows[:, None], keys[None, :], head, lane, spans, SIZES, SCORING, MODIFY, run != 1
            )
            dp = tl.dot(upstream, tl.trans(block_v), input_precision="ieee")
            _, ds = _weights_and_gradients(s, slope, dp, of_rows, MODIFY, GRADIENT)
            total = tl.dot(ds.to(own.dtype), block_k, total, input_precision="ieee")
    tl.store(_tile(dq, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]), (total * SCORING[0]).to(own.dtype))


@triton.jit
def backward_keys(
    q, k, v, spans, visits, d_out, per_query, dk, dv,
    SIZES: tl.constexpr, SCORING: tl.constexpr, MODIFY: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    GRADIENT: tl.constexpr,
):  # fmt: skip
    """Scores lie transposed here: keys down, queries across."""
    tile, kv_head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane, keys = batch * SIZES[4] + kv_head // (SIZES[3] // SIZES[4]), tile * TILE + tl.arange(0, TILE)
    own_k = tl.load(_tile(k, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]))
    own_v = tl.load(_tile(v, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]))
    sum_k, sum_v = tl.zeros(own_k.shape, tl.float32), tl.zeros(own_k.shape, tl.float32)
    for head in range(kv_head * (SIZES[2] // SIZES[3]), (kv_head + 1) * (SIZES[2] // SIZES[3])):
        for run in tl.static_range(3):
            first, last = _run(visits, lane * tl.num_programs(0) + tile, run)
            for block in range(first, last):
                rows = block * BLOCK + tl.arange(0, BLOCK)
                at = (batch * SIZES[2] + head) * SIZES[0] + rows[None, :]
                block_q = tl.load(_tile(q, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]))
                upstream = tl.load(_tile(d_out, batch, rows, head, SIZES[0], SIZES[2], SIZES[5]))
                products = tl.dot(own_k, tl.trans(block_q), input_precision="ieee")
                s, slope = _scores(
                    products, rows[None, :], keys[:, None], head, lane, spans, SIZES, SCORING, MODIFY, run != 1
                )
                dp = tl.dot(own_v, tl.trans(upstream), input_precision="ieee")
                p, ds = _weights_and_gradients(s, slope, dp, _load_per_query(per_query, at), MODIFY, GRADIENT)
                sum_v = tl.dot(p.to(own_k.dtype), upstream, sum_v, input_precision="ieee")
                sum_k = tl.dot(ds.to(own_k.dtype), block_q, sum_k, input_precision="ieee")
    tl.store(_tile(dk, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]), (sum_k * SCORING[0]).to(own_k.dtype))
    tl.store(_tile(dv, batch, keys, kv_head, SIZES[1], SIZES[3], SIZES[5]), sum_v.to(own_k.dtype))
