"""The cuDNN backend. Without a GPU, a NumPy stand-in answers for cuDNN's two operations."""

import dataclasses
import re

import cudnn_stand_in
import jax
import numpy as np
import pytest
import truth
from backends import Backend, both_passes, on_card, random_packing
from flax import nnx
from runs import make_project, metrics, train
from small_models import small

import attnlab
from attnlab import Causal, Full, Window
from attnlab.attention import selection
from attnlab.attention.backends import cudnn
from attnlab.attention.devices import current_device
from attnlab.attention.inputs import prepare
from attnlab.models.build import abstract_model

CUDNN = Backend("xla", "bfloat16", instead=cudnn.CuDnn())
STANDS_IN = not cudnn.CuDnn().runs_on(current_device())
PACKINGS = {
    "plain": np.ones((2, 300), np.int32),
    "packed": np.stack([np.repeat([0, 1, 2, 0, 2], [7, 100, 1, 50, 142]), np.repeat([3, 0], [280, 20])]),
    "fallback": np.stack([np.ones(300, np.int32), np.arange(300) // 7]),
}


@pytest.fixture(autouse=True)
def calls():
    cudnn_stand_in.calls.clear()
    return cudnn_stand_in.calls


def check(backend, inputs, pattern, **options):
    actual, expected = backend.check(inputs, pattern, **options)
    counted = np.maximum((actual["visible"] > 0).sum(), 1)
    assert np.abs((actual["entropy"] - expected["entropy"]).sum(axis=(0, 2)) / counted).max() < 0.01
    return actual, expected


@pytest.mark.parametrize("way", PACKINGS)
@pytest.mark.parametrize("pattern", [Full(), Window(40)], ids=str)
def test_each_packing_takes_its_way_to_the_plain_masks_result(pattern, way, calls):
    """For the packed layout, values that are narrower than the keys must be padded."""
    inputs = CUDNN.inputs(2, 300, heads=4, kv_heads=2, value_dim=8 if pattern == Full() else None)
    check(CUDNN, inputs, pattern, segment_ids=PACKINGS[way].astype(np.int32))
    expected = [] if way == "fallback" else [("backward", way), ("forward", way), ("forward", way)]
    assert sorted(calls) == expected or not STANDS_IN


@pytest.mark.parametrize("seed", range(8))
def test_random_packings(seed):
    ids = random_packing(np.random.default_rng(seed), 2, 300)
    check(CUDNN, CUDNN.inputs(2, 300, heads=4, kv_heads=2, seed=seed), Window(40), segment_ids=ids)


@pytest.mark.parametrize(("pattern", "keys"), [(Full(), 96), (Causal(), 64), (Window(99), 64)], ids=str)
def test_calls_with_no_segment_ids(pattern, keys):
    actual, _ = check(CUDNN, CUDNN.inputs(queries=64, keys=keys, heads=4, kv_heads=2, value_dim=8), pattern, scale=0.2)
    assert "max_logit" not in actual


@pytest.mark.parametrize("through", [("lse",), ("entropy",)], ids=str)
def test_our_own_kernel_takes_the_gradients_through_cudnns_statistics(through, calls):
    """With keys this far from zero, cuDNN's estimate of a query's entropy is too rough to take gradients from."""
    q, k, v, d_out = CUDNN.inputs(queries=32, heads=1)
    k[..., 0] += 8
    CUDNN.check([q, k, v, 0 * d_out], Causal(), through=through)
    assert ("forward", "plain") in calls or not STANDS_IN
    assert ("backward", "plain") not in calls


def test_the_unpacked_tuning_gives_cudnn_only_whole_rows(calls):
    backend = dataclasses.replace(CUDNN, instead=cudnn.CuDnn(cudnn.UNPACKED))
    for way in ("plain", "packed"):
        check(backend, backend.inputs(2, 300), Causal(), segment_ids=PACKINGS[way].astype(np.int32))
    assert [way for _, way in calls] == ["plain"] * 3 or not STANDS_IN


def test_entropy_stays_right_when_the_keys_share_a_large_offset():
    """Rounding the mean key then shifts every query's estimate the same way, here by far more than 0.01 bit."""
    q, k, v, d_out = CUDNN.inputs(2, 300, heads=4, kv_heads=2)
    q[..., 0] = 1
    k[..., 0] = 300 + 2 * (k[..., 0] > 0)
    expected = truth.attention(q, k, v, d_out, truth.mask(Full(), 2, 300, 300))["entropy"]
    actual = CUDNN.run(q, k, v, d_out, Full(), segment_ids=PACKINGS["plain"])["entropy"]
    assert np.abs((actual - expected).mean(axis=(0, 2))).max() < 0.01


def test_vmap_folds_into_cudnns_batch():
    q, k, v, d_out = CUDNN.inputs(2, 300)
    ids = PACKINGS["packed"].astype(np.int32)

    def of_one(q, k, v, d_out, ids):
        return both_passes(cudnn.CuDnn(), prepare(q, k, v, Causal(), segment_ids=ids), d_out)

    actual = jax.jit(jax.vmap(of_one))(*(x[:, None] for x in (q, k, v, d_out, ids)))
    expected = truth.attention(q, k, v, d_out, truth.mask(Causal(), 2, 300, 300, ids))
    for name in ("out", "dq", "dk", "dv"):
        CUDNN.assert_close(np.asarray(actual[name][:, 0]).astype(float), expected[name], name)


def test_it_lowers_to_cudnns_calls_for_cuda():
    def run(x, ids):
        call = prepare(x, x, x, Window(40), segment_ids=ids)
        return both_passes(cudnn.CuDnn(), call, x)

    shapes = jax.ShapeDtypeStruct((2, 300, 4, 16), "bfloat16"), jax.ShapeDtypeStruct((2, 300), "int32")
    text = jax.jit(run).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"__cudnn\$(\w+)", text)) == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert set(re.findall(r"max_seg_per_batch\\22: (\d+)", text)) == {"1", "32"}
    assert set(re.findall(r"sliding_window_length\\22: (\d+)", text)) == {"40"}


class Subclass(attnlab.Attention):
    pass


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {"per_query_entropy": False}, "cudnn"),
        ({}, {}, "pallas"),
        ({}, {"per_query_entropy": False, "probe": lambda call, stats: None}, "pallas"),
        ({"attention": Subclass}, {"per_query_entropy": False}, "pallas"),
        ({"backend": "cudnn"}, {}, "cudnn"),
        ({"backend": "cudnn"}, {"probe": lambda call, stats: None}, "pallas"),
    ],
)
def test_a_model_gets_cudnn_only_where_a_heads_mean_is_enough(settings, options, expected, monkeypatch):
    monkeypatch.setattr(
        "attnlab.models.attention.run_attention", lambda call, *_: (call.q, attnlab.Stats(None, None, None))
    )
    with on_card("NVIDIA H200"):
        model = abstract_model(small(layers=1, **settings))
        output = nnx.eval_shape(lambda model: model.read(np.ones((1, 8), int), **options).stats["layer_0"], model)
    assert output.backend.name == expected


@pytest.mark.skipif(not STANDS_IN, reason="it counts the stand-in's calls")
@pytest.mark.usefixtures("without_plots")
def test_training_asks_for_entropy_only_on_logged_steps_and_matches_xla(tmp_path, calls, capsys, monkeypatch):
    monkeypatch.setattr(selection, "choose", lambda requested, call, exact_entropy=True, choose=selection.choose: (
        choose(requested, call) if requested == "xla" or exact_entropy else cudnn.CuDnn()
    ))  # fmt: skip
    project, bindings = make_project(tmp_path), ["Model.dtype=bfloat16", "LOG_EVERY=3", "Model.remat=True"]
    assert train(project, tmp_path / "cudnn", *bindings) == 0
    assert "Attention runs on cudnn, with xla" in capsys.readouterr().err
    passes = [name for name, _ in calls]
    assert (passes.count("forward"), passes.count("backward")) == (6 + 2, 6)
    assert train(project, tmp_path / "xla", *bindings, "Model.backend=xla") == 0
    for name in ("loss", "entropy_bits"):
        ours, theirs = ([line[name] for line in metrics(tmp_path / run)] for run in ("cudnn", "xla"))
        np.testing.assert_allclose(ours, theirs, atol=0.01)
