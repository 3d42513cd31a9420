"""Sinks at their positions within the cache, held against a loop that keeps such a cache."""

import contextlib
import functools
import math

import jax
import numpy as np
import pytest
import truth
from backends import PALLAS, REFERENCE, TPU, TRITON, XLA, random_packing
from small_models import randomised, small

import attnlab
from attnlab import Rope, Window, YarnScaling, testing
from attnlab.attention import backends
from attnlab.attention.documents import positions_in_documents
from attnlab.attention.inputs import prepare
from attnlab.attention.running import run_attention
from attnlab.evaluation import maps
from attnlab.evaluation.reach import measure_reach
from attnlab.models.positions import AlibiScores
from attnlab.sharding.mesh import make_mesh

LENGTH, DIM = 64, 8
ROPE = Rope(base=100, scaling=YarnScaling(4, 16))
OPTIONS = {"sink_positions": "cache", "rotate": ROPE.rotate, "score_mod": AlibiScores(2)}
# RoPE and ALiBi act together here, so that one program tests both.
streamed = functools.partial(
    truth.streaming_attention, frequencies=ROPE.frequencies(DIM), gain=1 + 0.1 * math.log(4), slopes=[2**-4, 2**-8]
)


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


def packing(seed):
    rows = [np.repeat([0, 1, 2, 0], [1, 13, LENGTH - 16, 2]), random_packing(np.random.default_rng(seed), 1, LENGTH)[0]]
    return np.stack(rows)


def rotated(q, k, ids):
    return (ROPE.rotate(x, positions_in_documents(ids)) for x in (q, k))


@pytest.mark.parametrize(
    ("backend", "window", "devices", "has_bias"),
    [
        (XLA, Window(5, sinks=3), 4, False),  # the sinks are fetched from another device
        (XLA, Window(20, sinks=18, causal=False), 4, True),  # too many for that, and a bias forbids a ring
        (REFERENCE, Window(5, sinks=3), 1, True),
        thorough(XLA, Window(20, sinks=18), 4, False),  # they go round a ring
        thorough(XLA, Window(1, sinks=1), 1, True),
        *(thorough(backend, Window(5, sinks=3), 1, False) for backend in (PALLAS, TPU, TRITON)),
    ],
    ids=str,
)
def test_output_and_gradients(backend, window, devices, has_bias):
    @jax.jit(static_argnums=0)
    def both_passes(chosen, inputs, d_out, ids):
        def attend(q, k, v, bias=None):
            q, k = rotated(q, k, ids)
            return attnlab.attend(q, k, v, window, segment_ids=ids, bias=bias, backend=chosen, **OPTIONS)

        out, vjp_fn = jax.vjp(attend, *inputs)
        return out, vjp_fn(d_out)

    for seed in range(2):
        rng, ids = np.random.default_rng(seed), packing(seed)
        *inputs, d_out = backend.inputs(2, LENGTH, kv_heads=1, dim=DIM, seed=seed)
        inputs += [rng.standard_normal((2, 1, LENGTH, LENGTH), np.float32)] * has_bias
        mesh = jax.set_mesh(make_mesh({"data": 2, "context": devices})) if devices > 1 else contextlib.nullcontext()
        with mesh, backend.running() as chosen:
            out, gradients = jax.tree.map(lambda x: np.asarray(x, float), both_passes(chosen, inputs, d_out, ids))

        def expected(q, k, v, bias=0.0, ids=ids):
            return streamed(q, k, v, window, ids, bias=bias)[0]

        inputs = [np.asarray(x, float) for x in inputs]
        backend.assert_close(out, expected(*inputs))
        for index, gradient in enumerate(gradients):  # by central differences, along a random direction
            direction = rng.standard_normal(gradient.shape)
            above, below = (
                expected(*inputs[:index], inputs[index] + step * direction, *inputs[index + 1 :])
                for step in (1e-5, -1e-5)
            )
            slope = ((above - below) * np.asarray(d_out, float)).sum() / 2e-5
            tolerance = (1e-4 if backend.dtype == "float32" else 3e-2) * np.linalg.norm(gradient)
            assert (gradient * direction).sum() == pytest.approx(slope, abs=tolerance)


def test_weights_are_scored_in_the_cache_and_shown_at_their_places_in_the_text(monkeypatch):
    monkeypatch.setattr(maps, "_QUERY_CHUNK", 48)
    (q, k, v, _), ids, window = XLA.inputs(1, LENGTH, dim=DIM), packing(0)[:1], Window(5, sinks=3)

    @jax.jit
    def observe(q, k):
        q, k = rotated(q, k, ids)
        call = prepare(q, k, v, window, segment_ids=ids, **OPTIONS)
        stats = run_attention(call, backends.XLA, True)[1]
        weights = attnlab.attention_weights(q, k, window, segment_ids=ids, **OPTIONS)
        return weights, maps.pool(call, stats, LENGTH).panels[0], measure_reach(call, stats)["mean_distance"]

    weights, panel, mean_distance = observe(q, k)
    expected = streamed(q, k, v, window, ids)[1]
    XLA.assert_close(weights, expected)
    XLA.assert_close(panel, expected[0])
    XLA.assert_close(mean_distance, (expected * abs(np.arange(LENGTH)[:, None] - np.arange(LENGTH))).sum(axis=-1))


def test_a_relative_bias_counts_within_the_cache():
    (q, k, v, _), window, slopes = XLA.inputs(1, 20, dim=DIM), Window(3, sinks=2), np.float32([0.5, 0.1])
    bias = attnlab.RelativeBias(-slopes[:, None] * abs(np.arange(-20, 21)))
    expected, _ = truth.streaming_attention(q, k, v, window, np.ones((1, 20)), frequencies=0, slopes=slopes)
    XLA.assert_close(jax.jit(lambda: attnlab.attend(q, k, v, window, bias=bias, sink_positions="cache"))(), expected)


class RotatesHalf(attnlab.Attention):
    def rotate(self, x, positions):
        half = x.shape[-1] // 2
        return x.at[..., :half].set(super().rotate(x[..., :half], positions))


def test_a_layers_own_rotation_is_the_one_that_is_turned_back():
    attention = functools.partial(RotatesHalf, pattern=Window(4, sinks=1))
    testing.check_sinks_stream(randomised(small(attention=attention, positions=ROPE, layers=1)), 24)
