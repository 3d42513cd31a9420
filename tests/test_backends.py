"""The one suite that every backend passes. A kernel runs on its device if that is here, else in an interpreter."""

import jax
import numpy as np
import pytest
from backends import BACKENDS, KERNELS, PALLAS, REFERENCE, SCORE_MODS, TPU, TRITON, XLA, random_packing

from attnlab import Causal, Dilated, Full, Prefix, Strided, TopK, Window
from attnlab.kernels.hopper import CANDIDATES

every_backend = pytest.mark.parametrize("backend", BACKENDS, ids=str)
each_kernel_once = pytest.mark.parametrize("backend", [REFERENCE, XLA, PALLAS, TPU, TRITON], ids=str)
INTERPRETED = "hopper|tpu|triton"  # and so slow
kernels_sampled = pytest.mark.sampled(4, among=INTERPRETED)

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


def skip_unserved(backend, pattern):
    if backend.name in KERNELS and isinstance(pattern, TopK):
        pytest.skip("top-k has no fused kernel")


@every_backend
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@pytest.mark.sampled(2, among=INTERPRETED)
def test_pattern_equals_its_plain_mask_on_a_random_packing(backend, pattern):
    skip_unserved(backend, pattern)
    rng = np.random.default_rng([PATTERNS.index(pattern), BACKENDS.index(backend)])
    batch, length, kv_heads, share = rng.integers([1, 130, 1, 1], [3, 330, 3, 3])
    kv_heads = 1 if backend.name in KERNELS else kv_heads  # interpreters are slow
    inputs = backend.inputs(batch, length, heads=kv_heads * share, kv_heads=kv_heads, dim=rng.choice([8, 24]))
    backend.check(inputs, pattern, segment_ids=random_packing(rng, batch, length))


@pytest.mark.parametrize("pattern", [Causal(), Window(300, sinks=2), Strided(37), TopK(5)], ids=str)
@pytest.mark.sampled(2)
def test_long_inputs_cross_blocks_and_bundles_of_rows(pattern):
    ids = np.searchsorted([900, 1250], np.arange(1300), side="right") + 1
    XLA.check(XLA.inputs(2, 1300, heads=8, kv_heads=4, dim=8), pattern, segment_ids=np.stack([ids, ids[::-1] % 3]))


@each_kernel_once
@pytest.mark.parametrize("length", [1, 127, 129, 192, 1000])
@kernels_sampled
def test_lengths_off_the_block(backend, length):
    backend.check(backend.inputs(queries=length, heads=1), Causal())


@each_kernel_once
@pytest.mark.parametrize("dim", [48, 80, 96, 128])
@kernels_sampled
def test_head_widths(backend, dim):
    backend.check(backend.inputs(queries=140, heads=1, dim=dim), Window(50))


@each_kernel_once
@kernels_sampled
def test_grouped_heads_read_their_own_key_head(backend):
    q, k, v, d_out = backend.inputs(queries=5, heads=14, kv_heads=2)
    v = np.broadcast_to(np.array([1.0, 2.0])[:, None], v.shape)
    backend.assert_close(backend.run(q, k, v, d_out, Causal())["out"][0, 3, :, 0], np.repeat([1.0, 2.0], 7))


@each_kernel_once
@pytest.mark.parametrize("pattern", [Causal(), Window(9, sinks=2), Strided(3), Dilated(4, 2), TopK(3)], ids=str)
@pytest.mark.parametrize("query_offset", [None, 20])
@kernels_sampled
def test_fewer_queries_than_keys(backend, pattern, query_offset):
    skip_unserved(backend, pattern)
    ids = np.repeat([[1, 2]], [25, 125], axis=1)
    backend.check(backend.inputs(queries=31, keys=150, heads=1), pattern, segment_ids=ids, query_offset=query_offset)


@pytest.mark.parametrize("pattern", [Strided(50), Strided(1), Dilated(3, 2**30), Window(2**30), TopK(99)], ids=str)
def test_patterns_larger_than_the_input(pattern):
    XLA.check(XLA.inputs(queries=20), pattern)


@each_kernel_once
@kernels_sampled
def test_cross_attention_pairs_documents_by_id(backend):
    q, k, v, d_out = backend.inputs(queries=6, keys=5, heads=1)
    v = np.broadcast_to(np.arange(1.0, 6.0)[:, None, None], v.shape)
    keys, queries = np.array([[7, 7, 3, 3, 0]]), np.array([[3, 7, 7, 9, 0, 3]])
    result = backend.run(q * 0, k, v, d_out, Full(), segment_ids=keys, query_segment_ids=queries)
    backend.assert_close(result["out"][0, :, 0, 0], np.array([3.5, 1.5, 1.5, 0, 0, 3.5]))


@each_kernel_once
@pytest.mark.parametrize("pattern", [Causal(), Window(4, sinks=2), TopK(2)], ids=str)
@kernels_sampled
def test_a_row_that_sees_nothing_gives_zeros(backend, pattern):
    skip_unserved(backend, pattern)
    result = backend.run(*backend.inputs(queries=140, heads=1), pattern, segment_ids=np.zeros((1, 140), int))
    assert not any(value.any() for value in result.values())


def with_scores(scores, queries, values=None):
    """Inputs whose every query gives these scores at scale 1."""
    k = np.zeros((1, len(scores), 1, 4))
    k[0, :, 0, 0] = scores
    q = np.ones((1, queries, 1, 4))
    return q, k, np.broadcast_to(values, (len(scores), 4))[None, :, None], q


@each_kernel_once
def test_worked_example_with_a_hidden_large_score(backend):
    result = backend.run(*with_scores([0, 0, 9], 3, np.eye(3, 4)), Causal(), scale=1)
    backend.assert_close(result["out"][0, 1, 0], np.array([0.5, 0.5, 0, 0]))
    assert result["entropy"][0, 0, 1] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("backend", [REFERENCE, XLA], ids=str)  # bfloat16 cannot hold 10,008.2
@pytest.mark.parametrize("shift", [0, 10_000])
def test_worked_softmax(backend, shift):
    result = backend.run(*with_scores(np.array([8.2, 9.6, 5.1]) + shift, 1, np.eye(3, 4)), Full(), scale=1)
    np.testing.assert_allclose(result["out"][0, 0, 0, :3], [0.196, 0.795, 0.009], atol=1e-3)


@each_kernel_once
@pytest.mark.parametrize(
    ("pattern", "queries", "out", "visible"),
    [
        (Causal(), 1, [2.5], [4]),
        (Window(2), 4, [1, 1.5, 2.5, 3.5], [1, 2, 2, 2]),
        (Strided(2), 4, [1, 1.5, 2, 3], [1, 2, 3, 3]),
        (TopK(2), 4, [1, 1.5, 1.5, 1.5], [1, 2, 2, 2]),
    ],
    ids=str,
)
@kernels_sampled
def test_equal_scores_average_the_visible_values(backend, pattern, queries, out, visible):
    skip_unserved(backend, pattern)
    result = backend.run(*with_scores([0] * 4, queries, np.arange(1.0, 5)[:, None]), pattern)
    backend.assert_close(result["out"][0, :, 0, 0], np.array(out))
    np.testing.assert_allclose(result["entropy"][0, 0], np.log2(visible), atol=1e-5)


def test_top_k_ties_go_to_the_earliest_keys_across_blocks():
    result = XLA.run(*with_scores([0] * 2500, 1, np.arange(2500.0)[:, None]), TopK(5))
    assert result["out"][0, 0, 0, 0] == pytest.approx(2) and result["entropy"][0, 0, 0] == pytest.approx(np.log2(5))


@each_kernel_once
@kernels_sampled
def test_padding_is_not_scored_as_zero(backend):
    inputs = backend.inputs(queries=192, heads=1)
    backend.check(inputs, Full(), score_mod=lambda xp, s, h, i, j: s - 100)
    q, k, v, d_out = inputs
    q[..., 0], k[..., 0] = 20, -20
    expected = REFERENCE.run(q, k, v, d_out, Full())
    actual = backend.run(q, k, v, d_out, Full())
    for name in ("out", "entropy", "dv"):
        backend.assert_close(actual[name], expected[name], name)


def all_score_mods(xp, s, h, i, j):
    for score_mod in SCORE_MODS.values():
        s = score_mod(xp, s, h, i, j)
    return s


@each_kernel_once
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@kernels_sampled
def test_score_mods_with_every_pattern(backend, pattern):
    """One after another: a wrong position or head, an unmasked key or a NaN from any of them shows in the result."""
    skip_unserved(backend, pattern)
    ids = np.repeat([[1, 2, 0]], [50, 85, 5], axis=1)
    backend.check(backend.inputs(queries=140, kv_heads=1), pattern, segment_ids=ids, score_mod=all_score_mods)


@each_kernel_once
@pytest.mark.parametrize("name", SCORE_MODS)
@kernels_sampled
def test_each_score_mod_on_a_folded_pattern_at_an_offset(backend, name):
    backend.check(backend.inputs(queries=30, keys=90), Strided(2), score_mod=SCORE_MODS[name], query_offset=41)


@each_kernel_once
def test_a_score_mod_may_hide_whole_rows_and_be_undefined_outside_the_pattern(backend):
    def score_mod(xp, s, h, i, j):
        return xp.where(i == 3, -xp.inf, s * xp.sqrt(1.0 / (1 + i - j)))

    backend.check(backend.inputs(queries=20, heads=1), Causal(), score_mod=score_mod)


@each_kernel_once
@pytest.mark.parametrize("scale", [0.0, -0.3, 0.7])
@kernels_sampled
def test_scale(backend, scale):
    backend.check(backend.inputs(queries=20, heads=1), Causal(), scale=scale)


@pytest.mark.parametrize("name", [name for name in CANDIDATES if name != "default"])
def test_candidate_kernels(name, monkeypatch):
    monkeypatch.setitem(CANDIDATES, "default", CANDIDATES[name])
    jax.clear_caches()
    ids = np.repeat([[1, 2, 0]], [30, 490, 10], axis=1)
    dim = 128 if name == "lean" else 64  # they share out dq differently
    PALLAS.check(PALLAS.inputs(queries=530, heads=1, dim=dim), Window(400), segment_ids=ids)
    jax.clear_caches()


@pytest.mark.parametrize("levels", [3, 10_000])
def test_top_k_shortlists_lose_no_key(levels):
    """Long enough for keys to be shortlisted by group. Few levels give many ties."""
    scores = np.random.default_rng(levels).integers(levels, size=2200) / levels
    result = XLA.run(*with_scores(scores, 3, np.arange(2200.0)[:, None] / 2200), TopK(6), scale=1)
    best = np.argsort(-scores, kind="stable")[:6]
    assert result["out"][0, -1, 0, 0] == pytest.approx(np.average(best / 2200, weights=np.exp(scores[best])), abs=1e-5)
