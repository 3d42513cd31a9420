"""Attention over sequences that are split among devices."""

import dataclasses
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statistics_truth
import truth
from backends import SCORE_MODS, STATISTICS, XLA, cotangents_of, random_packing, with_statistics
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import attnlab
from attnlab import Causal, Dilated, Full, Prefix, Strided, TopK, Window
from attnlab.attention.backends.base import KernelBackend
from attnlab.kernels import xla
from attnlab.sharding.mesh import make_mesh


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("pattern", "queries", "keys"),
    [
        (Causal(), 64, 64),  # a ring
        (Prefix(21), 60, 60),  # whose rows cannot be striped
        (Full(), 16, 64),
        (Causal(), 32, 62),  # keys that do not split
        thorough(Causal(), 62, 62),  # nothing does
        (Window(5, sinks=3), 64, 64),  # a halo, and sinks from another device
        (Window(20, sinks=18), 64, 64),  # a halo from two devices, and sinks that need a ring
        (Window(22, causal=False), 64, 64),  # a halo from both sides
        thorough(Window(5, sinks=3), 32, 64),
        thorough(Strided(4), 64, 64),  # test_attend_options.py takes a stride round a ring too
        (Strided(3, causal=False), 64, 64),  # a stride that does not divide a device's stretch
        thorough(Strided(4), 12, 64),
        (Dilated(4, 2), 64, 64),
        (TopK(5), 64, 64),
    ],
    ids=str,
)
@with_statistics
def test_every_way_of_fetching_keys_gives_the_plain_masks_result(pattern, queries, keys, through):
    ids = np.stack(
        [np.repeat([1, 2, 3, 0], [15, 24, keys - 41, 2]), random_packing(np.random.default_rng(keys), 1, keys)[0]]
    )
    with jax.set_mesh(make_mesh({"context": 4, "tensor": 2})):
        inputs = XLA.inputs(2, queries, keys, heads=4, kv_heads=2, dim=8)
        XLA.check(inputs, pattern, segment_ids=ids, score_mod=SCORE_MODS["alibi"], through=through)


@pytest.mark.parametrize("kind", ["pairs", thorough("relative")])
def test_a_bias_gets_its_whole_gradient_round_the_ring(kind):
    """Through the statistics too. Odd rows of the pair bias are -1e9, at which float32 holds their equal scores."""
    q, k, v, d_out = XLA.inputs(queries=32)
    rng = np.random.default_rng(0)
    table, pairs = rng.standard_normal((2, 9), np.float32), rng.standard_normal((32, 32), np.float32)
    q[:, 1::2] = pairs[1::2] = 0
    d_statistics = cotangents_of(STATISTICS, q)

    def gradient(bias):
        def loss(bias):
            out, stats = attnlab.attend(q, k, v, Strided(2), bias=bias, return_stats=True)
            return (out * d_out).sum() + sum((getattr(stats, name) * d_statistics[name]).sum() for name in STATISTICS)

        with jax.set_mesh(make_mesh({"context": 4, "tensor": 2})):
            return jax.jit(jax.grad(loss))(bias)

    def d_scores(bias):
        seen = truth.mask(Strided(2), 1, 32, 32)
        return statistics_truth.attention(q, k, v, d_out, seen, d_statistics, bias=bias)["d_scores"][0]

    if kind == "pairs":
        shifted = pairs - np.float32(1e9) * (np.arange(32, dtype=np.float32)[:, None] % 2)
        XLA.assert_close(gradient(shifted), d_scores(pairs).sum(axis=0))
    else:
        columns = np.clip(np.arange(32)[:, None] - np.arange(32) + 4, 0, 8)
        expected = np.einsum("hqk,qkc->hc", d_scores(table[:, columns]), np.eye(9)[columns])
        XLA.assert_close(gradient(attnlab.RelativeBias(table)).values, expected)


def test_a_score_mod_may_close_over_arrays():
    def loss(q, k, v, slopes):
        def score_mod(s, head, i, j):
            return jax.nn.relu(s) - jnp.where(j > 0, slopes[head], 0) * (i - j)

        return (attnlab.attend(q, k, v, Causal(), score_mod=score_mod) * d_out).sum()

    def in_numpy(_, s, head, i, j):
        return np.maximum(s, 0) - np.where(j > 0, slopes[head], 0) * (i - j)

    *qkv, d_out = XLA.inputs(queries=32)
    slopes = np.array([0.1, 0.3], np.float32)
    expected = truth.attention(*qkv, d_out, truth.mask(Causal(), 1, 32, 32), score_mod=in_numpy)
    with jax.set_mesh(make_mesh({"context": 4, "tensor": 2})):
        XLA.assert_close(jax.jit(jax.grad(loss))(*qkv, slopes), expected["dq"])


def test_explicit_axes_of_any_name():
    mesh = jax.make_mesh((4,), ("tokens",), (AxisType.Explicit,), devices=jax.devices()[:4])
    *qkv, d_out = XLA.inputs(queries=32)
    expected = truth.attention(*qkv, d_out, truth.mask(Strided(2), 1, 32, 32))["out"]
    attend = jax.jit(lambda *qkv: attnlab.attend(*qkv, Strided(2)))
    XLA.assert_close(attend(*jax.device_put(qkv, NamedSharding(mesh, P(None, "tokens")))), expected)


def backend_of(kernel):
    class Own(KernelBackend):
        def kernel(self, inputs, part):
            return kernel

    return Own()


def test_causal_work_is_even_at_every_step_of_the_ring():
    pairs = []

    @dataclasses.dataclass(frozen=True)
    class Counting:
        def forward(self, kernel_inputs, with_stats):
            jax.debug.callback(lambda count: pairs.append(int(count)), (kernel_inputs.end - kernel_inputs.start).sum())
            return xla.forward(kernel_inputs, with_stats)

    with jax.set_mesh(make_mesh({"data": 1, "context": 4})):
        jax.block_until_ready(attnlab.attend(*XLA.inputs(queries=512)[:3], Causal(), backend=backend_of(Counting())))
    jax.effects_barrier()
    assert len(pairs) == 16 and sum(pairs) == 512 * 513 // 2 and max(pairs) < 1.02 * min(pairs)


def transfers(jaxpr, repeats=1):
    """For each array that the ring sends: its type, how often, and whether a kernel can run meanwhile."""
    ancestors = {}
    makers = {}
    for equation in jaxpr.eqns:
        parents = {makers[id(atom)] for atom in equation.invars if id(atom) in makers}
        ancestors[equation] = parents.union(*(ancestors[parent] for parent in parents))
        makers |= {id(variable): equation for variable in equation.outvars}
    kernels = [equation for equation in jaxpr.eqns if equation.params.get("name") in ("attend", "gradients")]
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ppermute":
            overlaps = any(each not in ancestors[equation] and equation not in ancestors[each] for each in kernels)
            yield from ((str(atom.aval.dtype), repeats, overlaps) for atom in equation.invars)
        for inner in jaxprs_in_params(equation.params):
            yield from transfers(inner, repeats * equation.params.get("length", 1))


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_a_ring_wastes_no_transfer_and_each_can_overlap_a_kernel(devices):
    kernel = mock.Mock(wraps=xla, spec=["forward", "backward"])

    def loss(*qkv):
        return attnlab.attend(*qkv, Causal(), backend=backend_of(kernel)).sum()

    x = jax.ShapeDtypeStruct((1, 576, 2, 8), jnp.bfloat16)
    with jax.set_mesh(make_mesh({"data": 1, "context": devices})):
        sent = list(transfers(jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(x, x, x).jaxpr))
    assert all(overlaps for *_, overlaps in sent)
    assert sum(count for dtype, count, _ in sent if dtype == "bfloat16") == 4 * (devices - 1)  # k and v, both passes
    assert sum(count for dtype, count, _ in sent if dtype == "float32") == 2 * (devices - 1)  # dk and dv
    assert kernel.backward.call_count == 1 and kernel.forward.call_count <= 2  # custom_vjp traces its forward twice


@pytest.mark.parametrize("length", [pytest.param(1024, marks=pytest.mark.thorough), 8192])
@pytest.mark.parametrize(("pattern", "rows"), [(Window(17), 16), (Window(17, sinks=2), 16 + 8 * 2)], ids=str)
def test_a_window_moves_only_its_halo(pattern, rows, length):
    """Keys and values go one way and their gradients the other. Each device offers the others their sinks."""
    mesh = make_mesh({"context": 8})
    x = jax.ShapeDtypeStruct((1, length, 2, 8), np.float32, sharding=NamedSharding(mesh, P(None, "context")))

    def both_passes(q, k, v, d_out):
        out, vjp_fn = jax.vjp(lambda *qkv: attnlab.attend(*qkv, pattern), q, k, v)
        return out, vjp_fn(d_out)

    text = jax.jit(both_passes).lower(x, x, x, x).compile().as_text()
    results = re.findall(r"= (.*?) (?:collective-permute|all-\w+|all-to-all|reduce-scatter)(?:-start)?\(", text)
    moved = sum(
        math.prod(map(int, shape.split(","))) for each in results for shape in re.findall(r"f32\[(.+?)\]", each)
    )
    assert 4 * 16 * 16 <= moved <= 4 * rows * 16
