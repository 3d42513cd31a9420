"""Gradients through the entropy and the log-sum-exp, and rows whose scores all carry a huge offset.

`test_backends.py`, `test_context.py` and `test_cudnn.py` take them through each kernel, fold, mesh and ring.
"""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statistics_truth
import truth
from backends import REFERENCE, STATISTICS, XLA, cotangents_of
from flax import nnx
from small_models import randomised, small

import attnlab
from attnlab import Causal, Full, TopK, Window
from attnlab.attention.backends.base import KernelBackend
from attnlab.attention.cache.layers import CacheSpec, new_cache
from attnlab.attention.inputs import prepare
from attnlab.attention.parts import Memory, Part
from attnlab.data.batches import Batch
from attnlab.evaluation.reach import measure_reach
from attnlab.kernels import one_query, xla
from attnlab.kernels.scoring import Scoring
from attnlab.sharding.mesh import make_mesh
from attnlab.training.step import StepSpec, initial_state, loss_and_gradients

SINKS = Window(5, sinks=2)
Q, K, V, D_OUT = INPUTS = XLA.inputs(queries=16, heads=1, dim=4)
D_STATISTICS = cotangents_of(STATISTICS, Q)


def slopes(function, x):
    """By central differences, in float64."""
    x = np.asarray(x, np.float64)
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    return np.reshape([(function(x + step) - function(x - step)) / 2e-6 for step in steps], x.shape)


def forward_in_numpy(q, k, v, seen):
    """The output, the entropy in bits and the natural log-sum-exp, of one head."""
    exponentials = np.where(seen, np.exp(q[0, :, 0] @ k[0, :, 0].T / 2), 0)
    p = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return p @ v[0, :, 0], -(p * np.log2(np.where(seen, p, 1))).sum(axis=-1), np.log(exponentials.sum(axis=-1))


def test_the_truth_agrees_with_finite_differences():
    seen = truth.mask(SINKS, 1, 16, 16)

    def loss(q, k):
        out, entropy, lse = forward_in_numpy(q, k, V, seen[0])
        return (out * D_OUT[0, :, 0]).sum() + (
            entropy * D_STATISTICS["entropy"] + lse / np.log(2) * D_STATISTICS["lse"]
        ).sum()

    expected = statistics_truth.attention(*INPUTS, seen, D_STATISTICS)
    np.testing.assert_allclose(expected["dq"], slopes(lambda q: loss(q, K.astype(float)), Q), atol=1e-6)
    np.testing.assert_allclose(expected["dk"], slopes(lambda k: loss(Q.astype(float), k), K), atol=1e-6)


def test_a_learned_sink_logit_has_the_gradients_of_one_more_column_in_the_softmax():
    def loss(q, sink):
        out, stats = attnlab.attend(q, K, V, Causal(), return_stats=True)
        return (out * jax.nn.sigmoid(stats.lse * np.log(2) - sink).mT[..., None] * D_OUT).sum()

    def with_column(q, sink):
        exponentials = np.tril(np.exp(q[0, :, 0] @ K[0, :, 0].T / 2))
        p = exponentials / (exponentials.sum(axis=-1, keepdims=True) + np.exp(sink))
        return (p @ V[0, :, 0] * D_OUT[0, :, 0]).sum()

    dq, d_sink = jax.jit(jax.grad(loss, (0, 1)))(Q, 0.7)
    XLA.assert_close(dq, slopes(lambda q: with_column(q, 0.7), Q))
    XLA.assert_close(d_sink, slopes(lambda sink: with_column(Q, sink), 0.7))


@dataclasses.dataclass(frozen=True)
class WithSummaries:
    k: jax.Array

    def parts(self, queries):
        return [*Causal().parts(queries), Part(0, 3, memory=Memory(self.k, V[:, :3], jnp.zeros((1, 3), int)))]


def test_a_loss_on_the_entropy_share_alone_reaches_the_keys_that_a_part_brings():
    seen = np.concatenate([np.tri(16, dtype=bool), np.ones((16, 3), bool)], axis=1)

    def loss(q, summaries):
        return attnlab.attend(q, K, V, WithSummaries(summaries), return_stats=True)[1].entropy_share.sum()

    def in_numpy(q, summaries):
        k = np.concatenate([K, summaries], axis=1)
        return (forward_in_numpy(q, k, k, seen)[1] / np.log2(seen.sum(axis=-1))).sum()

    summaries = D_OUT[:, :3]
    dq, d_summaries = jax.jit(jax.grad(loss, (0, 1)))(Q, summaries)
    XLA.assert_close(dq, slopes(lambda q: in_numpy(q, summaries), Q))
    XLA.assert_close(d_summaries, slopes(lambda x: in_numpy(Q, x), summaries))


@jax.jit(static_argnums=(0, 1))
def with_bias(backend, pattern, q, bias, d_statistics):
    def attend(q, k, v, bias):
        out, stats = attnlab.attend(q, k, v, pattern, bias=bias, backend=backend, return_stats=True)
        return out, {"entropy": stats.entropy, "lse": stats.lse}

    (out, statistics), vjp_fn = jax.vjp(attend, q, K, V, bias)
    gradients = zip(("dq", "dk", "dv", "d_scores"), vjp_fn((D_OUT, d_statistics)), strict=True)
    return {"out": out, **statistics, **dict(gradients)}


ODD_ROWS = (np.arange(16) % 2 == 1)[None, None, :, None]
WAYS = pytest.mark.parametrize(
    ("backend", "pattern"),
    [("xla", SINKS), ("xla", TopK(4)), ("reference", SINKS)],
    ids=["merge", "top-k", "reference"],
)


def expected_with(pattern, q, bias, d_statistics=D_STATISTICS):
    seen = truth.mask(pattern, 1, 16, 16)
    return statistics_truth.attention(q, K, V, D_OUT, seen, d_statistics, bias=bias, keep=getattr(pattern, "k", None))


def test_a_bias_of_minus_1e9_on_every_key_of_8_of_16_rows():
    def dv(attend):
        bias = np.broadcast_to(np.float32(-1e9) * ODD_ROWS, (1, 1, 16, 16))
        return jax.jit(jax.grad(lambda v: attend(Q, K, v, bias=bias)[..., 0].sum()))(V)

    ours = dv(lambda *qkv, bias: attnlab.attend(*qkv, Full(), bias=bias))
    assert np.sum(ours) == pytest.approx(16)
    XLA.assert_close(ours, dv(jax.nn.dot_product_attention))


@WAYS
@pytest.mark.parametrize("offset", [0, -1e4, -6e7, -1e9, 1e9, -1e12, -1e19])
def test_an_offset_on_all_of_a_rows_scores_changes_only_its_log_sum_exp(backend, pattern, offset):
    """Those rows have equal scores, which float32 can hold at any offset. A few of their keys are hidden."""
    q = np.where(ODD_ROWS.swapaxes(1, 2), 0, Q)
    hidden = np.where(np.random.default_rng(0).random((1, 1, 16, 16)) < 0.2, -np.inf, 0)
    actual = with_bias(backend, pattern, q, (hidden + offset * ODD_ROWS).astype(np.float32), D_STATISTICS)
    expected = expected_with(pattern, q, hidden)
    for name in ("out", "entropy", "dq", "dk", "dv", "d_scores"):
        XLA.assert_close(actual[name], expected[name], name)


@WAYS
@pytest.mark.parametrize("seed", range(3))
def test_gradients_agree_with_the_output_at_any_offset(backend, pattern, seed):
    """The output is linear in v, and a row's score gradients sum to the cotangent of its natural log-sum-exp."""
    rng = np.random.default_rng(seed)
    bias = rng.choice([-1, 1], (16, 1)) * 10 ** rng.uniform(2, 10, (16, 1)) + 3 * rng.standard_normal((1, 1, 16, 16))
    actual = jax.device_get(with_bias(backend, pattern, Q, bias.astype(np.float32), D_STATISTICS))
    XLA.assert_close((actual["dv"] * V).sum(), (actual["out"] * D_OUT).sum())
    XLA.assert_close(actual["d_scores"].sum(axis=-1), D_STATISTICS["lse"] / np.log(2))


@WAYS
@pytest.mark.parametrize("mask_value", [-1e20, -1e30, np.finfo(np.float32).min, -np.inf])
def test_a_row_whose_keys_are_all_masked_by_the_bias_has_no_gradient(backend, pattern, mask_value):
    bias = np.broadcast_to(np.where(ODD_ROWS, mask_value, 0), (1, 1, 16, 16)).astype(np.float32)
    actual = with_bias(backend, pattern, Q, bias, D_STATISTICS)
    expected = expected_with(pattern, Q, np.where(bias < 0, -np.inf, 0))
    for name in ("out", "entropy", "dq", "dk", "dv", "d_scores"):
        XLA.assert_close(actual[name], expected[name], name)


@WAYS
def test_huge_cotangents_do_not_overflow_on_masked_keys_nor_infinite_ones_in_empty_rows(backend, pattern):
    bias = np.broadcast_to(np.where(ODD_ROWS, -np.inf, 0), (1, 1, 16, 16)).astype(np.float32)
    huge = {name: 1e12 * x for name, x in D_STATISTICS.items()}
    actual = with_bias(
        backend, pattern, Q, bias, {name: np.where(ODD_ROWS[..., 0], np.inf, x) for name, x in huge.items()}
    )
    expected = expected_with(pattern, Q, bias, huge)
    for name in ("dq", "dk"):
        XLA.assert_close(np.asarray(actual[name]) / 1e12, expected[name] / 1e12, name)


def shifted(score, head, query, key):
    return score - 1e9


@pytest.mark.parametrize("pattern", [SINKS, TopK(4)], ids=str)
def test_the_observed_weights_of_shifted_rows_are_those_of_the_output(pattern):
    @jax.jit
    def mean_distance(q):
        stats = attnlab.attend(q, K, V, pattern, score_mod=shifted, return_stats=True)[1]
        return measure_reach(prepare(q, K, V, pattern, score_mod=shifted), stats)["mean_distance"]

    distances = np.arange(16)[:, None] - np.arange(16)
    XLA.assert_close(mean_distance(0 * Q), (expected_with(pattern, 0 * Q, None)["weights"] * distances).sum(axis=-1))


def test_decoding_merges_the_sinks_and_the_window_of_a_shifted_row():
    @jax.jit
    def last_output(q):
        cache = new_cache(CacheSpec(jnp.zeros((1, 1), int), 16), K[:, :1], SINKS)
        cache.attend(q[:, :15], K[:, :15], V[:, :15], SINKS, "xla", score_mod=shifted)
        return cache.attend(q[:, 15:], K[:, 15:], V[:, 15:], SINKS, "xla", score_mod=shifted)[0]

    XLA.assert_close(last_output(0 * Q), expected_with(SINKS, 0 * Q, None)["out"][:, 15:])


def test_the_decoding_kernel_has_them_too():
    seen = (np.arange(16) % 3 > 0)[None]
    d_statistics = {name: x[..., :1] for name, x in D_STATISTICS.items()}

    def loss(q, k):
        positions = jnp.arange(16)[None]
        keys = k.swapaxes(1, 2), V.swapaxes(1, 2)
        out, lse, entropy, _ = one_query.attend(
            q, *keys, seen, positions[:, :1], positions, Scoring(None, None, 0.5, 1), 5
        )
        return (out * D_OUT[:, :1]).sum() + (entropy * d_statistics["entropy"] + lse * d_statistics["lse"]).sum()

    dq, dk = jax.jit(jax.grad(loss, (0, 1)))(Q[:, :1], K)
    expected = statistics_truth.attention(Q[:, :1], K, V, D_OUT[:, :1], seen[:, None], d_statistics, keep=5)
    XLA.assert_close(dq, expected["dq"])
    XLA.assert_close(dk, expected["dk"])


def entropy_loss(model):
    stats = model.read(np.arange(8)[None]).stats
    return sum(each.entropy.sum() + each.lse.sum() for each in stats.values())


@pytest.mark.parametrize("remat", [True, pytest.param("full", marks=pytest.mark.thorough)])
def test_a_models_statistics_have_gradients_under_remat(remat):
    actual, expected = (
        jax.tree.leaves(jax.jit(nnx.grad(entropy_loss))(randomised(small(layers=1, **settings))))
        for settings in ({"remat": remat}, {"backend": "reference"})
    )
    assert max(np.abs(x).max() for x in expected) > 0.1
    for pair in zip(actual, expected, strict=True):
        REFERENCE.assert_close(*pair)


def operations(lowered):
    return collections.Counter(re.findall(r"stablehlo\.(\w+).*?(tensor<\S+>)\W*$", lowered.as_text(), re.MULTILINE))


def test_a_training_step_does_no_work_for_the_statistics_gradients(monkeypatch):
    """It logs the entropy, which passes out through jit, shard_map, checkpoint and the scan over microbatches."""

    def step():
        experiment = attnlab.Experiment(small(layers=1, remat=True), training=attnlab.Training(accumulation=2))
        spec, ids = StepSpec.of(experiment), np.ones((2, 16), np.int32)
        state = jax.eval_shape(lambda: initial_state(spec, 0, {}))
        with jax.set_mesh(make_mesh({"data": 1, "tensor": 2})):
            gradients = jax.jit(lambda *arguments: loss_and_gradients(spec, *arguments, step=0))
            return operations(gradients.lower(state, Batch(ids, ids, ids, ids > 0), key))

    def stopped(*arguments, evaluate=attnlab.models.attention.run_attention):
        out, stats = evaluate(*arguments)
        return out, jax.lax.stop_gradient(stats)

    key = jax.random.key(0)
    as_it_is = step()
    monkeypatch.setattr("attnlab.models.attention.run_attention", stopped)
    assert as_it_is == step() and as_it_is.total() > 100


@pytest.mark.parametrize("through", [(), ("lse",), ("entropy",)], ids=str)
def test_a_kernel_gets_the_entropy_term_only_if_the_entropy_is_differentiated(through):
    received = []

    class Recording(KernelBackend):
        name = "recording"
        forward = staticmethod(xla.forward)

        def kernel(self, inputs, part):
            return self

        def backward(self, kernel_inputs, cotangents):
            received.append(cotangents.d_entropy is not None)
            return xla.backward(kernel_inputs, cotangents)

    @jax.checkpoint
    def layer(x, _):
        return attnlab.attend(x, x, x, Causal(), backend=Recording(), return_stats=True)

    def loss(x):
        out, stats = jax.lax.scan(layer, x, length=2)
        return out.sum() + sum(getattr(stats, name).sum() for name in through), stats

    with jax.set_mesh(make_mesh({"data": 1, "context": 2})):
        jax.eval_shape(jax.grad(loss, has_aux=True), Q)
    assert set(received) == {"entropy" in through}


def test_memory_through_the_entropy_is_linear_in_the_length():
    def temporary_bytes(length):
        def loss(*qkv):
            out, stats = attnlab.attend(*qkv, Causal(), return_stats=True)
            return out.sum() + stats.entropy.sum()

        x = jax.ShapeDtypeStruct((1, length, 4, 64), np.float32)
        return jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) <= 4 * temporary_bytes(8192)
