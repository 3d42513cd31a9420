"""The one suite that every backend passes. A kernel runs on its device if that is here, else in an interpreter."""

import dataclasses

import jax
import numpy as np
import pytest
import statistics_truth
import truth
from backends import (
    KERNELS,
    NARROW,
    PALLAS,
    REFERENCE,
    SCORE_MODS,
    STATISTICS,
    TPU,
    TRITON,
    XLA,
    all_score_mods,
    both_passes,
    cotangents_of,
    dropout_factors,
    random_packing,
    with_statistics,
)

import attnlab
from attnlab import Causal, Dilated, Full, Prefix, Strided, TopK, Window
from attnlab.attention.backends import hopper
from attnlab.attention.inputs import prepare
from attnlab.sharding.mesh import make_mesh

EACH_KERNEL_ONCE = [REFERENCE, XLA, PALLAS, TPU, TRITON]
ALL = None
each_kernel_once = pytest.mark.parametrize("backend", EACH_KERNEL_ONCE, ids=str)


def grid(name, values, backends=EACH_KERNEL_ONCE, **chosen):
    """Every value on every backend. Interpreters are slow, so only the values chosen for a kernel run by default."""

    def case(backend, value):
        wanted = chosen.get(backend.name, ALL)
        marks = [] if wanted is ALL or value in wanted else [pytest.mark.thorough]
        return pytest.param(backend, value, marks=marks, id=f"{backend}-{value}")

    served = [(b, value) for b in backends for value in values if b.name not in KERNELS or not isinstance(value, TopK)]
    return pytest.mark.parametrize(("backend", name), [case(*pair) for pair in served])


PATTERNS = [
    Full(),
    Causal(),
    Window(70),
    Window(40, causal=False),
    Window(20, sinks=3),
    Window(20, sinks=30, causal=False),
    Strided(3),
    Strided(2, causal=False),
    Dilated(9, 3),
    Dilated(9, 2, causal=False),
    Prefix(11),
    TopK(7),
    TopK(7, causal=False),
]


# A kernel sees only spans, so between them these show it each shape of span, a merge, and a fold.
# The test of score_mods folds on every kernel.
ONE_PART = [Full(), Causal(), Window(70), Window(40, causal=False), Prefix(11)]
FOLDED = Dilated(9, 2, causal=False)
SINKS = Window(20, sinks=3)


def packed_check(backend, pattern, through=(), **options):
    """Two rows, two query heads on one key/value head, and values that are narrower than the keys."""
    rng = np.random.default_rng(PATTERNS.index(pattern))
    inputs = backend.inputs(2, 150, heads=2, kv_heads=1, dim=24, value_dim=12, seed=PATTERNS.index(pattern))
    backend.check(inputs, pattern, segment_ids=random_packing(rng, 2, 150), through=through, **options)


@grid("pattern", PATTERNS, hopper=[Window(40, causal=False)], tpu=[Full(), Window(70)], triton=[*ONE_PART, SINKS])
def test_pattern_equals_its_plain_mask_on_a_random_packing(backend, pattern):
    packed_check(backend, pattern)


@grid("pattern", PATTERNS, reference=[SINKS], xla=[SINKS], hopper=[], tpu=[], triton=[])
def test_gradients_through_the_statistics_on_a_random_packing(backend, pattern):
    packed_check(backend, pattern, STATISTICS)


DROPOUT = {"dropout_rate": 0.3, "dropout_key": np.array([1, 2], np.uint32)}


@grid("pattern", PATTERNS, [REFERENCE, XLA, TRITON], reference=[], xla=[], triton=[FOLDED])
def test_every_backend_drops_the_same_weights_in_both_passes(backend, pattern):
    """The statistics are those before dropout. A dropped weight's score still has a gradient, through score_mod too."""
    packed_check(backend, pattern, STATISTICS, score_mod=SCORE_MODS["soft_cap"], **DROPOUT)


@grid("pattern", PATTERNS, [REFERENCE, XLA], reference=[], xla=[FOLDED, TopK(7)])
def test_a_mask_for_each_head_together_with_dropout(backend, pattern):
    mask = np.random.default_rng(0).random((2, 2, 150, 150)) < 0.6
    mask[:, 0, 40] = False
    packed_check(backend, pattern, STATISTICS, mask=mask, **DROPOUT)


@grid("widths", [(16, 136), (192, 128)], [XLA, TPU, TRITON], xla=[], tpu=[], triton=[])
def test_value_widths_that_pad_otherwise_than_the_keys(backend, widths):
    dim, value_dim = widths
    backend.check(backend.inputs(queries=140, heads=1, dim=dim, value_dim=value_dim), Causal(), through=STATISTICS)


@grid("pattern", PATTERNS, NARROW, xla=[Strided(3), TopK(7)], tpu=[Causal()], triton=[FOLDED])
@with_statistics
def test_patterns_in_16_bits(backend, pattern, through):
    packed_check(backend, pattern, through)


@grid("pattern", [Causal(), Window(300, sinks=2), Strided(37), TopK(5)], [XLA], xla=[Strided(37), TopK(5)])
@with_statistics
def test_long_inputs_cross_blocks_and_bundles_of_rows(backend, pattern, through):
    ids = np.searchsorted([900, 1250], np.arange(1300), side="right") + 1
    inputs = backend.inputs(2, 1300, heads=4, kv_heads=2, dim=8)
    backend.check(inputs, pattern, segment_ids=np.stack([ids, ids[::-1] % 3]), through=through)


@grid(
    "length",
    [1, 127, 129, 192, 600, 1000],
    reference=[1, 129],
    xla=[1, 129, 600, 1000],
    hopper=[],
    tpu=[600],
    triton=[1, 129],
)
def test_lengths_off_the_block(backend, length):
    backend.check(backend.inputs(queries=length, heads=1), Causal())


@grid("dim", [48, 80, 96, 128], reference=[128], xla=[48, 128], hopper=[128], tpu=[128], triton=[128])
@pytest.mark.parametrize("through", [(), pytest.param(STATISTICS, marks=pytest.mark.thorough)], ids=str)
def test_head_widths(backend, dim, through):
    """Long enough for a kernel's pipeline to wrap round, and for some blocks to need no mask."""
    backend.check(backend.inputs(queries=390, heads=1, dim=dim), Window(300), through=through)


@grid("heads", [14], hopper=[], tpu=[])
def test_grouped_heads_read_their_own_key_head(backend, heads):
    q, k, v, d_out = backend.inputs(queries=5, heads=heads, kv_heads=2)
    v = np.broadcast_to(np.array([1.0, 2.0])[:, None], v.shape)
    backend.assert_close(backend.run(q, k, v, d_out, Causal())["out"][0, 3, :, 0], np.repeat([1.0, 2.0], 7))


FEWER_QUERIES = [Causal(), Window(9, sinks=2), Strided(3), Dilated(4, 2), TopK(3)]


@grid("pattern", FEWER_QUERIES, reference=FEWER_QUERIES[2:3], hopper=[], tpu=[], triton=[Causal()])
@pytest.mark.parametrize("query_offset", [None, 20])
def test_fewer_queries_than_keys(backend, pattern, query_offset):
    ids = np.repeat([[1, 2]], [25, 125], axis=1)
    backend.check(backend.inputs(queries=31, keys=150, heads=1), pattern, segment_ids=ids, query_offset=query_offset)


@pytest.mark.parametrize("pattern", [Strided(50), Strided(1), Dilated(3, 2**30), Window(2**30), TopK(99)], ids=str)
def test_patterns_larger_than_the_input(pattern):
    XLA.check(XLA.inputs(queries=20), pattern)


@each_kernel_once
def test_cross_attention_pairs_documents_by_id(backend):
    q, k, v, d_out = backend.inputs(queries=6, keys=6, heads=1, dim=4)
    v = np.broadcast_to(np.arange(1.0, 7.0)[:, None, None], v.shape)
    keys, queries = np.array([[7, 7, 3, 3, 0, 0]]), np.array([[3, 7, 7, 9, 0, 3]])
    result = backend.run(q * 0, k, v, d_out, Full(), segment_ids=keys, query_segment_ids=queries)
    backend.assert_close(result["out"][0, :, 0, 0], np.array([3.5, 1.5, 1.5, 0, 0, 3.5]))


@grid("pattern", [Causal(), Window(4, sinks=2), TopK(2)], hopper=[Causal()], tpu=[Causal()])
def test_a_row_that_sees_nothing_gives_zeros(backend, pattern):
    inputs = backend.inputs(queries=6, heads=1, dim=4)
    result = backend.run(*inputs, pattern, segment_ids=np.zeros((1, 6), np.int32))
    assert (result.pop("max_logit") == -np.inf).all()
    assert not any(value.any() for value in result.values())


def with_scores(scores, queries, values=None):
    """Inputs whose every query gives these scores at scale 1."""
    k = np.zeros((1, len(scores), 1, 4))
    k[0, :, 0, 0] = scores
    q = np.ones((1, queries, 1, 4))
    return q, k, np.broadcast_to(values, (len(scores), 4))[None, :, None], q


@each_kernel_once
def test_worked_example_with_a_hidden_large_score(backend):
    result = backend.run(*with_scores([0, 0, 18, 18, 18, 18], 6, np.eye(6, 4)), Causal())
    backend.assert_close(result["out"][0, 1, 0], np.array([0.5, 0.5, 0, 0]))
    assert result["entropy"][0, 0, 1] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("backend", [REFERENCE, XLA], ids=str)  # bfloat16 cannot hold 10,008.2
@pytest.mark.parametrize("shift", [0, 10_000])
def test_worked_softmax(backend, shift):
    result = backend.run(*with_scores(np.array([8.2, 9.6, 5.1]) + shift, 1, np.eye(3, 4)), Full(), scale=1)
    np.testing.assert_allclose(result["out"][0, 0, 0, :3], [0.196, 0.795, 0.009], atol=1e-3)


EQUAL_SCORES = {  # each query's output and number of keys, where the values are 1 to 6
    Causal(): ([1, 1.5, 2, 2.5, 3, 3.5], [1, 2, 3, 4, 5, 6]),
    Window(2): ([1, 1.5, 2.5, 3.5, 4.5, 5.5], [1, 2, 2, 2, 2, 2]),
    Strided(2): ([1, 1.5, 2, 3, 3.25, 4.25], [1, 2, 3, 3, 4, 4]),
    TopK(2): ([1, 1.5, 1.5, 1.5, 1.5, 1.5], [1, 2, 2, 2, 2, 2]),
}


@grid("pattern", EQUAL_SCORES, **dict.fromkeys(KERNELS, (Causal(), Window(2))))
def test_equal_scores_average_the_visible_values(backend, pattern):
    out, visible = EQUAL_SCORES[pattern]
    result = backend.run(*with_scores([0] * 6, 6, np.arange(1.0, 7)[:, None]), pattern)
    backend.assert_close(result["out"][0, :, 0, 0], np.array(out))
    np.testing.assert_allclose(result["entropy"][0, 0], np.log2(visible), atol=1e-5)


def test_top_k_ties_go_to_the_earliest_keys_across_blocks():
    result = XLA.run(*with_scores([0] * 2500, 1, np.arange(2500.0)[:, None]), TopK(5))
    assert result["out"][0, 0, 0, 0] == pytest.approx(2) and result["entropy"][0, 0, 0] == pytest.approx(np.log2(5))


@each_kernel_once
def test_padding_is_not_scored_as_zero(backend):
    """Every score lies far below the 0 that a padded key would get."""
    q, k, v, d_out = backend.inputs(queries=6, heads=1, dim=4)
    q[..., 0], k[..., 0] = 14, -14
    expected = truth.attention(q, k, v, d_out, truth.mask(Full(), 1, 6, 6))
    actual = backend.run(q, k, v, d_out, Full())
    for name in ("out", "entropy", "dv"):
        backend.assert_close(actual[name], expected[name], name)


@grid("shift", [-100], hopper=[], tpu=[])
def test_padding_is_not_scored_as_zero_under_a_score_mod(backend, shift):
    backend.check(backend.inputs(queries=192, heads=1), Full(), score_mod=lambda xp, s, h, i, j: s + shift)


@grid(
    "pattern",
    PATTERNS,
    reference=[SINKS, TopK(7)],
    xla=[SINKS, TopK(7)],
    hopper=[],
    tpu=[],
    triton=[Causal()],
)
def test_score_mods_with_every_pattern(backend, pattern):
    """One after another: a wrong position or head, an unmasked key or a NaN from any of them shows in the result."""
    ids = np.repeat([[1, 2, 0]], [50, 85, 5], axis=1)
    backend.check(backend.inputs(queries=140, kv_heads=1), pattern, segment_ids=ids, score_mod=all_score_mods)


@grid("name", [*SCORE_MODS, "all"], **dict.fromkeys(["reference", "xla", *KERNELS], ("all",)))
def test_score_mods_on_a_folded_pattern_at_an_offset(backend, name):
    inputs, score_mod = backend.inputs(queries=30, keys=90), SCORE_MODS.get(name, all_score_mods)
    backend.check(inputs, Dilated(20, 2), score_mod=score_mod, query_offset=41)


@each_kernel_once
@with_statistics
def test_a_score_mod_may_hide_or_shift_whole_rows_and_be_undefined_outside_the_pattern(backend, through):
    """The shifted rows have equal scores, which float32 can hold at any offset. The truth needs no shift."""

    def score_mod(xp, s, h, i, j):
        s = xp.where(i == 3, -xp.inf, s * xp.sqrt(1.0 / (1 + i - j)))
        return s if xp is np else s - xp.where(i >= 16, 1e12, xp.where(i >= 12, 1e9, 0.0))

    q, *others = backend.inputs(queries=20, heads=1)
    q[:, 12:] = 0
    backend.check([q, *others], Causal(), score_mod=score_mod, through=through, check_max_logit=False)


@grid("scale", [0.0, -0.3, 0.7], hopper=[-0.3], tpu=[], triton=[0.0])
def test_scale(backend, scale):
    backend.check(backend.inputs(queries=20, heads=1), Causal(), scale=scale)


@pytest.mark.parametrize("tuning", hopper.TUNINGS[1:], ids=str)
def test_other_tunings_of_the_hopper_kernel(tuning):
    """They share one backward pass, so the last takes the entropy's gradient, which is the same in every tuning."""
    through = STATISTICS if tuning == hopper.TUNINGS[-1] else ()
    ids = np.repeat([[1, 2, 0]], [30, 350, 10], axis=1)
    dim = 128 if tuning.tuning == "lean" else 64  # they share out dq differently
    backend = dataclasses.replace(PALLAS, instead=tuning)
    backend.check(backend.inputs(queries=390, heads=1, dim=dim), Window(385), segment_ids=ids, through=through)


@grid("pattern", [SINKS], [PALLAS, TPU, TRITON], hopper=[], tpu=[])
@with_statistics
def test_sinks_of_documents_that_span_several_chunks_of_queries(backend, pattern, through):
    ids = np.repeat([[1, 2, 3, 4, 0]], [25, 10, 1015, 45, 5], axis=1)
    inputs = backend.inputs(queries=1100, heads=1)
    backend.check(inputs, pattern, segment_ids=ids, score_mod=SCORE_MODS["alibi"], through=through)


@grid("mapped", ["q k v", "q"], [XLA, PALLAS, TPU, TRITON], hopper=["q k v"], tpu=[], triton=["q"])
@with_statistics
def test_vmap_of_both_passes(backend, mapped, through):
    q, k, v, d_out = backend.inputs(batch=2, queries=6, heads=1, dim=4)
    if mapped == "q":
        k, v = (np.repeat(x[:1], 2, axis=0) for x in (k, v))
    d_statistics = cotangents_of(through, q)
    expected = statistics_truth.attention(q, k, v, d_out, truth.mask(Causal(), 2, 6, 6), d_statistics)
    keys = (k[:1], v[:1]) if mapped == "q" else (k[:, None], v[:, None])
    axis = None if mapped == "q" else 0
    with backend.running() as chosen:

        def of_one(q, k, v, d_out, d_statistics):
            return both_passes(chosen, prepare(q, k, v, Causal()), d_out, **d_statistics)

        cotangents = jax.tree.map(lambda x: x[:, None], (d_out, d_statistics))
        actual = jax.jit(jax.vmap(of_one, (0, axis, axis, 0, 0)))(q[:, None], *keys, *cotangents)
        for name in ("out", "entropy", "dq", "dk", "dv"):
            backend.assert_close(np.asarray(actual[name][:, 0]).astype(float), expected[name], name)


@grid("mapped", ["q", "key"], [TRITON], triton=["key"])
def test_dropout_under_vmap_is_that_of_each_call_alone(backend, mapped):
    q, k, v, d_out = backend.inputs(queries=6, heads=1, dim=4)
    qs = np.stack([q, 2 * q if mapped == "q" else q])
    keys = np.array([[1, 2], [1, 2 if mapped == "q" else 3]], np.uint32)
    with backend.running() as chosen:

        def of_one(q, key):
            return both_passes(chosen, prepare(q, k, v, Full(), dropout_rate=0.5, dropout_key=key), d_out)

        mapped_call = jax.jit(jax.vmap(of_one, (0, None) if mapped == "q" else (None, 0)))
        actual = jax.device_get(mapped_call(qs, keys[0]) if mapped == "q" else mapped_call(q, keys))
    for index in range(2):
        factors = dropout_factors(q, k, 0.5, keys[index])
        expected = truth.attention(qs[index], k, v, d_out, truth.mask(Full(), 1, 6, 6), dropout=factors)
        for name in ("out", "dq", "dk", "dv"):
            backend.assert_close(actual[name][index], expected[name], name)


@dataclasses.dataclass(frozen=True)
class WithSummaries(attnlab.Pattern):
    """A window, and a strided part whose own keys all have one position."""

    def parts(self, queries):
        k, v = np.random.default_rng(0).standard_normal((2, len(queries.position), 10, 2, 16), np.float32)
        memory = attnlab.Memory(k, v, np.zeros(k.shape[:2], np.int32))
        return attnlab.Part(queries.position - 5, queries.position + 1), attnlab.Part(0, 10, step=2, memory=memory)


@pytest.mark.thorough
def test_triton_drops_the_references_weights_on_a_mesh_and_in_a_parts_memory():
    q, k, v, d_out = TRITON.inputs(2, 40, heads=4, kv_heads=2)
    call = prepare(q, k, v, WithSummaries(), **DROPOUT)
    with REFERENCE.running() as reference:
        expected = jax.device_get(both_passes(reference, call, d_out))
    with TRITON.running() as triton, jax.set_mesh(make_mesh({"data": 2, "tensor": 2, "context": 2})):
        actual = jax.device_get(both_passes(triton, jax.device_get(call), d_out))
    for name in expected:
        TRITON.assert_close(actual[name], expected[name], name)


@pytest.mark.parametrize("levels", [3, 10_000])
def test_top_k_shortlists_lose_no_key(levels):
    """Long enough for keys to be shortlisted by group. Few levels give many ties."""
    scores = np.random.default_rng(levels).integers(levels, size=2200) / levels
    result = XLA.run(*with_scores(scores, 3, np.arange(2200.0)[:, None] / 2200), TopK(6), scale=1)
    best = np.argsort(-scores, kind="stable")[:6]
    assert result["out"][0, -1, 0, 0] == pytest.approx(np.average(best / 2200, weights=np.exp(scores[best])), abs=1e-5)
