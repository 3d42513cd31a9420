"""`attend` beyond the backend suite: bias, memory, sharding, refusals and lowering."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import ClassVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from backends import PALLAS, REFERENCE, SCORE_MODS, TPU, TRITON, XLA, random_packing
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import attnlab
from attnlab import Causal, Dilated, Full, InputError, Part, Prefix, RelativeBias, Strided, TopK, Window
from attnlab.attention import reference
from attnlab.attention.backends.fused import FusedBackend
from attnlab.attention.folding import Folding
from attnlab.attention.inputs import prepare
from attnlab.kernels import blocks, sinks, xla
from attnlab.models.positions import AlibiScores

sizes, sides = st.integers(1, 45), st.booleans()
patterns = st.one_of(
    st.just(Full()),
    st.just(Causal()),
    st.builds(Window, sizes, st.integers(0, 45), sides),
    st.builds(Strided, sizes, sides),
    st.builds(Dilated, sizes, sizes, sides),
    st.builds(Prefix, sizes),
)


@settings(max_examples=40)
@given(patterns, st.integers(0, 10**6))
def test_parts_cover_the_plain_mask_once(pattern, seed):
    ids, x = random_packing(np.random.default_rng(seed), 2, 40), np.zeros((2, 40, 1, 2), np.float32)
    call, expected = prepare(x, x, x, pattern, segment_ids=ids), truth.mask(pattern, 2, 40, 40, ids)
    np.testing.assert_array_equal(reference.mask(call), expected)
    np.testing.assert_array_equal(call.visible(), expected.sum(-1))


@jax.jit
def block_tables(start, end):
    return blocks.key_blocks(start, end, 4, 8), blocks.query_blocks(start, end, 64, 8, 4)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.booleans())
def test_block_tables_miss_nothing_and_unmask_only_whole_blocks(seed, ascending):
    rng = np.random.default_rng(seed)
    start, end = np.sort(rng.integers(0, 65, (2, 48)), axis=0)
    if ascending:
        start, end = np.sort(start), np.sort(end)
    seen = ((np.arange(64) >= start[:, None]) & (np.arange(64) < end[:, None])).reshape(12, 4, 8, 8)
    touched, whole = seen.any((1, 3)), seen.all((1, 3))
    by_query, by_key = block_tables(start, end)
    for visits, touches, sees_whole in ((by_query, touched, whole), (by_key, touched.T, whole.T)):
        first, last, whole_first, whole_last = np.array(visits)[..., None]
        index = np.arange(touches.shape[1])
        assert (((index >= first) & (index < last)) >= touches).all()
        unmasked = (index >= whole_first) & (index < whole_last)
        assert (unmasked == sees_whole).all() if ascending and (end > start).all() else (unmasked <= sees_whole).all()


def test_weights_are_a_causal_distribution():
    q, k, _, _ = XLA.inputs(queries=3, heads=2, dim=4)
    weights = np.asarray(attnlab.attention_weights(q, k, Causal()))
    assert weights.shape == (1, 2, 3, 3) and not np.triu(weights, 1).any()
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-6)
    np.testing.assert_allclose(weights, truth.attention(q, k, k, q, np.tri(3, dtype=bool)[None])["weights"], atol=1e-6)


def test_agrees_with_jax_nn():
    q, k, v, _ = XLA.inputs(2, 50, heads=4, kv_heads=2)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(8, 0))
    np.testing.assert_allclose(attnlab.attend(q, k, v, Window(9)), expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize(
    ("pattern", "shape"),
    [
        (Full(), (2, 2, 60, 70)),
        (Strided(4), (1, 2, 60, 70)),
        (TopK(5), (60, 70)),
        (Window(9, 2), (2, 1, 1, 70)),
        (Strided(4), "relative"),
    ],
    ids=str,
)
def test_bias_and_its_gradient(backend, pattern, shape):
    q, k, v, d_out = XLA.inputs(2, 60, 70, kv_heads=1)
    values = np.random.default_rng(1).standard_normal((2, 11) if shape == "relative" else shape, np.float32)
    column = np.clip(np.arange(10, 70)[:, None] - np.arange(70), -5, 5) + 5
    full, vjp_fn = jax.vjp(
        lambda x: jnp.broadcast_to(x[:, column] if shape == "relative" else x, (2, 2, 60, 70)), values
    )
    soft_cap, seen = SCORE_MODS["soft_cap"], truth.mask(pattern, 2, 60, 70)
    expected = truth.attention(q, k, v, d_out, seen, keep=getattr(pattern, "k", None), score_mod=soft_cap, bias=full)

    def loss(q, values):
        bias = RelativeBias(values) if shape == "relative" else values
        out = attnlab.attend(q, k, v, pattern, bias=bias, score_mod=functools.partial(soft_cap, jnp), backend=backend)
        return (out * d_out).sum(), out

    (dq, d_bias), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(q, values)
    XLA.assert_close(out, expected["out"])
    XLA.assert_close(dq, expected["dq"])
    XLA.assert_close(d_bias, vjp_fn(expected["d_scores"].astype(np.float32))[0])


def test_a_score_mod_may_close_over_arrays_but_not_differentiated_ones():
    q, k, v, d_out = XLA.inputs(queries=20)

    @jax.jit
    def loss(q, slopes):
        return (attnlab.attend(q, k, v, Strided(3), score_mod=lambda s, h, i, j: s - slopes[h] * (i - j)) * d_out).sum()

    slopes, seen = np.float32([0.5, 0.1]), truth.mask(Strided(3), 1, 20, 20)
    expected = truth.attention(q, k, v, d_out, seen, score_mod=lambda _, s, h, i, j: s - slopes[h] * (i - j))
    XLA.assert_close(jax.grad(loss)(q, slopes), expected["dq"])
    with pytest.raises(InputError, match="bias="):
        jax.grad(loss, 1)(q, slopes)


def test_a_new_packing_or_offset_compiles_nothing(caplog):
    q, k, v, _ = XLA.inputs(queries=8, keys=33)

    def attend(seed):
        ids = random_packing(np.random.default_rng(seed), 1, 33)
        return attnlab.attend(q, k, v, Strided(4), segment_ids=ids, query_offset=seed)

    attend(1)
    with jax.log_compiles():
        attend(2)
    assert "Compiling" not in caplog.text


def both_passes(pattern, **options):
    def run(q, k, v):
        out, vjp_fn, stats = jax.vjp(
            lambda *x: attnlab.attend(*x, pattern, return_stats=True, **options), q, k, v, has_aux=True
        )
        return out, stats.entropy, vjp_fn(out)

    return jax.jit(run)


@functools.cache
def temporary_bytes(pattern, length):
    x = jax.ShapeDtypeStruct((1, length, 4, 64), jnp.float32)
    return both_passes(pattern).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("pattern", [Causal(), Window(256, sinks=4), Strided(128), TopK(32)], ids=str)
def test_temporary_memory_is_linear(pattern):
    assert temporary_bytes(pattern, 65_536) < 4.2 * temporary_bytes(pattern, 16_384)


def test_a_window_over_65536_tokens_runs_in_under_a_gigabyte():
    assert temporary_bytes(Window(256), 65_536) < 1e9
    inputs = XLA.inputs(queries=65_536, heads=1, dim=16)
    actual = XLA.run(*inputs, Window(256))
    expected = truth.attention(*(x[:, -600:] for x in inputs), truth.mask(Window(256), 1, 600, 600))
    for name in ("out", "dq", "dk", "dv"):
        XLA.assert_close(actual[name][:, -300:], expected[name][:, -300:], name)


@pytest.mark.parametrize(
    ("pattern", "blocks_of"),
    [
        (Window(256), lambda tiles: 3 * tiles - 3),
        (Window(256, 4), lambda tiles: 4 * tiles - 5),
        (Dilated(128, 4), lambda tiles: 2 * tiles - 4),
        (Strided(128), lambda tiles: 2 * tiles - 1 + tiles * (tiles // 128 + 1) // 2),
    ],
    ids=["window", "sinks", "dilated", "strided"],
)
def test_blocks_visited_follow_the_keys_seen(pattern, blocks_of):
    @jax.jit(static_argnums=0)
    def visited(length):
        x = jnp.zeros((1, length, 1, 1))
        call = prepare(x, x, x, pattern)
        by_part = [Folding(call, part).kernel_inputs() for part in call.parts]
        return sum((v.last - v.first).sum() for v in (blocks.key_blocks(p.start, p.end, 128, 128) for p in by_part))

    assert [visited(128 * tiles) for tiles in (128, 512)] == [blocks_of(128), blocks_of(512)]


@pytest.mark.parametrize(
    ("pattern", "axis_type"),
    [
        (Window(9, sinks=2), AxisType.Auto),
        (Strided(4), AxisType.Explicit),
        (TopK(5), AxisType.Explicit),
        pytest.param(Window(9, sinks=2), AxisType.Explicit, marks=pytest.mark.thorough),
        pytest.param(Strided(4), AxisType.Auto, marks=pytest.mark.thorough),
        pytest.param(TopK(5), AxisType.Auto, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_sharded_by_batch_and_head_without_a_collective(pattern, axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "tensor"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    q, k, v, _ = XLA.inputs(2, 40, heads=4, kv_heads=2)
    run = both_passes(pattern, score_mod=AlibiScores(4))
    sharded = jax.device_put((q, k, v), NamedSharding(mesh, P("data", None, "tensor")))
    compiled = run.lower(*sharded).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
    jax.tree.map(XLA.assert_close, compiled(*sharded), run(q, k, v))


@pytest.mark.parametrize(
    ("backend", "pattern"),
    [
        (XLA, Window(9, sinks=2)),
        (XLA, TopK(5)),
        (REFERENCE, Causal()),
        *(pytest.param(each, Window(9, sinks=2), marks=pytest.mark.thorough) for each in (PALLAS, TPU, TRITON)),
    ],
    ids=str,
)
def test_nan_in_padding_changes_no_output_and_no_gradient(backend, pattern):
    for seed in range(5 if backend.name in ("xla", "reference") else 1):
        inputs, ids = backend.inputs(2, 40, seed=seed), random_packing(np.random.default_rng(seed), 2, 40)
        ids[0, :3] = ids[1, -5:] = 0
        expected = truth.attention(*inputs, truth.mask(pattern, 2, 40, 40, ids), keep=getattr(pattern, "k", None))
        spoilt = (np.where(ids[..., None, None] == 0, (np.nan, np.inf)[seed % 2], x) for x in inputs)
        actual = backend.run(*spoilt, pattern, segment_ids=ids)
        for name in ("out", "entropy", "dq", "dk", "dv"):
            backend.assert_close(actual[name], expected[name], name)


@dataclasses.dataclass(frozen=True)
class Spans:
    """A user's pattern, from a function of the queries' positions."""

    make_parts: Callable

    def parts(self, queries):
        return self.make_parts(queries.position)


def test_nan_in_the_rows_of_a_memory_that_no_query_sees_changes_nothing():
    q, k, v, d_out = XLA.inputs(queries=6, keys=12)
    start = np.array([[1, 1, 2, 7, 8, 5]])
    end = np.array([[3, 4, 3, 9, 11, 5]])
    seen = (np.arange(12) >= start[..., None]) & (np.arange(12) < end[..., None])

    def loss(q, k, v):
        memory = attnlab.Memory(k, v, np.arange(12)[None])
        return (attnlab.attend(q, q, q, Spans(lambda _: [Part(start, end, memory=memory)])) * d_out).sum()

    spoilt = (np.where(seen.any(axis=1)[..., None, None], x, np.nan) for x in (k, v))
    expected = truth.attention(q, k, v, d_out, seen)
    for name, gradient in zip(("dq", "dk", "dv"), jax.jit(jax.grad(loss, (0, 1, 2)))(q, *spoilt), strict=True):
        XLA.assert_close(gradient, expected[name], name)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_segment_ids_are_told_apart_by_all_their_bits(dtype):
    ids = np.array([[2**32, 2**32, 2**33, 0], [-1, 2**32 - 1, 2**32 + 1, 1]]).astype(dtype)
    x = np.zeros((2, 4, 1, 2), np.float32)
    np.testing.assert_array_equal(prepare(x, x, x, Full(), segment_ids=ids).visible(), [[2, 2, 1, 0], [1, 1, 1, 1]])
    crossing = prepare(x, x, x, Full(), segment_ids=ids, query_segment_ids=ids[:, ::-1] * dtype(2))
    np.testing.assert_array_equal(crossing.visible(), [[0, 0, 1, 1], [0, 0, 0, 0]])


def test_a_memory_may_have_spans_that_explicit_axes_split():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x, ids = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("data")))
        for shape, dtype in (((2, 4, 1, 8), np.float32), ((2, 4), np.int32))
    )

    def with_memory(x, ids):
        return prepare(x, x, x, Spans(lambda i: [Part(0, i, memory=attnlab.Memory(x, x, ids))]), segment_ids=ids)

    with jax.set_mesh(mesh):
        assert jax.eval_shape(with_memory, x, ids).parts[0].memory.k.sharding.spec[0] == "data"


def test_a_traced_scale_and_its_gradient():
    q, k, v, d_out = XLA.inputs(queries=9)
    run = jax.jit(jax.value_and_grad(lambda scale: (attnlab.attend(q, k, v, Causal(), scale=scale) * d_out).sum()))
    for scale in (0.7, 0.0, -0.2):
        expected = truth.attention(q, k, v, d_out, truth.mask(Causal(), 1, 9, 9), scale=scale)
        d_scale = np.einsum("bhqk,bqhd,bkhd->", expected["d_scores"], q, k)
        XLA.assert_close(run(scale), ((expected["out"] * d_out).sum(), d_scale))


class TopKOfTwoParts(TopK):
    def parts(self, queries):
        return Window(2, sinks=1).parts(queries)


class TopKOfAStride(TopK):
    def parts(self, queries):
        return Dilated(2, 2).parts(queries)


@dataclasses.dataclass(frozen=True)
class RecentTopK:
    def parts(self, queries):
        [part] = TopK(2).parts(queries)
        return [dataclasses.replace(part, start=queries.position - 4)]


def test_a_pattern_that_builds_on_top_k_still_chooses():
    q, k, v, d_out = XLA.inputs(queries=9)
    expected = truth.attention(q, k, v, d_out, truth.mask(Window(5), 1, 9, 9), keep=2)
    XLA.assert_close(attnlab.attend(q, k, v, RecentTopK()), expected["out"])


X = np.zeros((1, 4, 2, 8), np.float32)
WITH_A_MEMORY = Spans(lambda i: [Part(0, i, memory=attnlab.Memory(X, X, i))])


@pytest.mark.parametrize(
    ("make_parts", "message"),
    [
        (lambda i: [Part(i - 1, i + 1), Part(0, i, step=2), Part(0, i - 2, step=3)], None),
        (lambda i: [Part(i - 2, i + 1), Part(0, i, step=2)], "query 2 sees a key through two parts, 0 and 1"),
        (lambda i: [Part(0, i + 1, reach=2)], "query 2 sees more keys than the `reach`"),
        (lambda i: [Part(0, i + 1, within=(2, 0))], "query 3 sees a key that the `within`"),
        (lambda i: [Part(i, i + 1, reach=1, opening=True)], "query 1 sees a key that the `opening`"),
        (lambda i: [Part(i // 3, i + 1, same_start=2)], "query 3 breaks the `same_start`"),
    ],
)
def test_a_broken_promise_is_refused_while_tracing(make_parts, message):
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        jax.eval_shape(lambda x: prepare(x, x, x, Spans(make_parts)), X)


def test_a_broken_promise_gives_nan_where_the_documents_are_traced():
    pattern = Spans(lambda i: [Part(0, i + 1, reach=2)])
    run = jax.jit(lambda ids: attnlab.attend(X, X, X, pattern, segment_ids=ids)[0, :, 0, 0])
    np.testing.assert_array_equal(run(np.array([[1, 1, 2, 2]])), [0, 0, 0, 0])
    np.testing.assert_array_equal(run(np.array([[1, 2, 2, 2]])), [0, 0, 0, np.nan])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[0], X[0], X[0], Causal()), {}, "Expected q"),
        ((X[:, :, :1], X, X, Causal()), {}, "must divide"),
        ((X, X.astype(np.float16), X, Causal()), {}, "one floating-point type"),
        ((X, X, X, Causal), {}, "such as Causal"),
        ((X, X, X, Causal()), {"backend": "xal"}, "Did you mean xla"),
        ((X, X, X, Causal()), {"segment_ids": np.ones((1, 5), int)}, "segment_ids must be"),
        ((X, X, X, Causal()), {"bias": np.ones((3, 4))}, "does not broadcast"),
        ((X, X, X, Causal()), {"bias": np.ones((4, 4), bool)}, "floating-point"),
        ((X, X, X, Causal()), {"backend": "pallas"}, "pallas backend needs"),
        ((X, X, X, Causal()), {"is_causal": True}, "no option 'is_causal'. Give padding"),
        ((X, X, X, Causal()), {"attn_mask": np.ones((4, 4), bool)}, "Did you mean mask"),
        ((X, X, X, Causal()), {"mask": np.ones((4, 4))}, "mask must be boolean"),
        ((X, X, X, Causal()), {"mask": np.ones((3, 4), bool)}, "does not broadcast"),
        ((X, X, X, WITH_A_MEMORY), {"mask": np.ones((4, 4), bool)}, "A mask cannot cover"),
        ((X, X, X[..., :3], WITH_A_MEMORY), {}, "values as wide as v"),
        ((X, X, X[:, :3], Causal()), {}, "Expected q"),
        ((X, X, X, Causal()), {"sink_logits": np.ones(3)}, "sink_logits must be"),
        ((X, X, X, Causal()), {"dropout_rate": 0.1}, "needs a dropout_key"),
        ((X, X, X, Causal()), {"dropout_rate": 1.0}, "less than 1"),
        ((X, X, X, Causal()), {"dropout_rate": 0.1, "dropout_key": 7}, "one random key"),
        ((X, X, X, Causal()), {"segment_id": np.ones((1, 4), int)}, "Did you mean segment_ids"),
        ((X, X, X, Causal()), {"scale": np.ones(2)}, "scale must be one finite number"),
        ((X, X, X, Causal()), {"scale": np.nan}, "scale must be one finite number"),
        ((X, X, X, Causal()), {"query_offset": np.int64(2**32)}, "must fit in 32 bits"),
        ((X, X, X, Causal()), {"score_mod": lambda s, head, i, j: i >= j}, "not True or False"),
        ((X, X, X, Causal()), {"sink_positions": "cached"}, "Did you mean cache"),
        ((X, X, X, TopKOfTwoParts(2)), {}, "must return one Part"),
        ((X, X, X, TopKOfAStride(2)), {}, "with no step"),
        ((X, X, X, Spans(lambda i: Part(0, i))), {}, "must return a list"),
        ((X, X, X, Spans(lambda i: [Part(0, i.T)])), {}, r"has the shape \(4, 1\)"),
        ((X, X, X, Spans(lambda i: [Part(0, i, step=0)])), {}, "Part.step must be"),
        ((X, X, X, Spans(lambda i: [Part(0, i, memory=attnlab.Memory(X, X[:, :2], i))])), {}, "A Memory needs"),
    ],
)
def test_bad_calls_are_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        attnlab.attend(*arguments, **options)


def test_more_elements_than_an_offset_can_count_are_refused():
    x = jax.ShapeDtypeStruct((1, 2**21, 8, 128), jnp.bfloat16)
    with pytest.raises(InputError, match="2,147,483,647 elements"):
        jax.eval_shape(lambda x: attnlab.attend(x, x, x, Window(8)), x)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_spreading_the_sinks_changes_no_gradient_and_bounds_each_key_tiles_walk(seed):
    """With XLA's kernel beneath, since the spreading is the same for all."""
    rng, pattern = np.random.default_rng(seed), Window(9, sinks=3)
    inputs, ids = XLA.inputs(2, 70, kv_heads=1, dim=4, seed=seed), random_packing(rng, 2, 70)
    with mock.patch.object(sinks, "CHUNK", 16):
        dataclasses.replace(XLA, instead=FusedXla()).check(inputs, pattern, segment_ids=ids)
    assert FusedXla.backward_shapes == {(2, 70, 70), (2 * 5, 16, 2 * 3)}


@dataclasses.dataclass(frozen=True)
class FusedXla(FusedBackend):
    name = "fused xla"
    backward_shapes: ClassVar[set] = set()  # the batch, the queries and the keys

    def span_kernel(self):
        return self

    def forward(self, kernel_inputs, with_stats):
        return xla.forward(kernel_inputs, with_stats)

    def backward(self, kernel_inputs, cotangents):
        self.backward_shapes.add((*kernel_inputs.q.shape[:2], kernel_inputs.k.shape[1]))
        return xla.backward(kernel_inputs, cotangents)
