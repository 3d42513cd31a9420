"""A value width, learned sinks, masks, dropout and the largest logit, all at once, against a dense float64 softmax."""

import contextlib
import dataclasses
import itertools

import cudnn_stand_in
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from backends import PALLAS, TPU, TRITON, Backend, on_card
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import attnlab
from attnlab import Causal, Dilated, Full, InputError, Part, Strided, TopK, Window
from attnlab.attention import backends
from attnlab.attention.backends import cudnn
from attnlab.attention.backends.base import KernelBackend
from attnlab.attention.cache import layers
from attnlab.attention.cache.layers import CacheSpec, RingCache, new_cache
from attnlab.attention.inputs import prepare
from attnlab.attention.observing import histogram, reduce_weights
from attnlab.attention.parts import StandardMask
from attnlab.attention.running import run_attention
from attnlab.kernels import xla
from attnlab.kernels.dropout import Dropout
from attnlab.sharding.mesh import make_mesh

BATCH, LENGTH, HEADS, RATE = 2, 16, 4, 0.25
RNG = np.random.default_rng(0)
Q = RNG.standard_normal((BATCH, LENGTH, HEADS, 8), np.float32)
K = RNG.standard_normal((BATCH, LENGTH, 2, 8), np.float32)
V = RNG.standard_normal((BATCH, LENGTH, 2, 3), np.float32)
SINK_LOGITS = np.float32([-1, 0, 1, 3])
IDS = np.stack([np.repeat([1, 2, 0], [3, 11, 2]), np.ones(LENGTH, int)])
KEY = np.uint32([0, 7])
I, J = np.arange(LENGTH)[:, None], np.arange(LENGTH)  # noqa: E741
SINKS = Window(3, sinks=2)
MASKS = {
    "each head": RNG.random((BATCH, HEADS, LENGTH, LENGTH)) < 0.7,
    "keys with holes": RNG.random((BATCH, 1, 1, LENGTH)) < 0.7,
    "queries": RNG.random((LENGTH, 1)) < 0.7,
    "spans": (I - 6 < J) & (np.array([13, 9])[:, None, None, None] > J),
}


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@jax.jit
def dropout_factors():
    batch, head, query, key = jnp.indices((BATCH, HEADS, LENGTH, LENGTH), sparse=True)
    return Dropout(jax.random.bits(KEY, dtype=jnp.uint32), RATE).keep(batch, head, query, key) / (1 - RATE)


def dense(q, k, v, sink_logits, visible, *, scale=8**-0.5, added=0.0, top_k=None, factors=1.0):
    """The sink is the softmax's last column. `added` is added to the logits, and `factors` multiply the weights."""
    k, v = (np.repeat(np.asarray(x, np.float64), HEADS // x.shape[2], axis=2) for x in (k, v))
    logits = np.where(visible, np.einsum("bqhd,bkhd->bhqk", q, k) * scale + added, -np.inf)
    if top_k:
        logits = np.where(np.argsort(np.argsort(-logits)) < top_k, logits, -np.inf)
    max_logit = logits.max(axis=-1)
    sink = np.where(max_logit > -np.inf, sink_logits[:, None], -np.inf)
    exponentials = np.exp(np.concatenate([logits, sink[..., None]], axis=-1))
    total = np.where(max_logit > -np.inf, exponentials.sum(axis=-1), 1)
    p = exponentials / total[..., None]
    entropy = -(p * np.log2(np.where(p > 0, p, 1))).sum(axis=-1)
    return {
        "out": np.einsum("bhqk,bkhd->bqhd", p[..., :-1] * factors, v),
        "weights": p[..., :-1] * factors,
        "entropy": entropy,
        "entropy_share": entropy / np.log2(np.maximum((p > 0).sum(axis=-1), 2)),
        "lse": np.log2(total),
        "max_logit": max_logit,
        "visible": (p > 0).sum(axis=-1).max(axis=1),
    }


def results_of(out, stats):
    found = {name: getattr(stats, name) for name in ("entropy", "entropy_share", "max_logit", "visible")}
    return found | {"out": out, "lse": jnp.where(stats.max_logit > -jnp.inf, stats.lse, 0)}


def assert_agree(actual, expected):
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-4, rtol=0, err_msg=name)


def loss_of(results):
    return sum((results[name] ** 2).sum() for name in ("out", "entropy", "lse"))


def assert_gradients_agree(gradients, expected, primals):
    """By central differences, along a random direction for each argument of `expected`."""
    primals = [np.asarray(x, np.float64) for x in primals]
    for index, gradient in enumerate(jax.device_get(gradients)):
        gradient = gradient.astype(np.float64)
        direction = np.random.default_rng(index).standard_normal(gradient.shape)

        def moved(step, index=index, direction=direction):
            return loss_of(expected(*primals[:index], primals[index] + step * direction, *primals[index + 1 :]))

        slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(slope, abs=1e-4 * np.linalg.norm(gradient)), index


MESHES = {"one device": None, "all axes": {"data": 2, "context": 2, "tensor": 2}, "long": {"context": 4, "tensor": 2}}


def under_mesh(name):
    return jax.set_mesh(make_mesh(MESHES[name])) if MESHES[name] else contextlib.nullcontext()


CHOSEN = [
    (Strided(2), "each head", "all axes", "xla"),  # a halo and a ring
    (TopK(3), "keys with holes", "one device", "xla"),
    (SINKS, "each head", "one device", "reference"),
]
GRID = [
    *itertools.product([Causal(), SINKS, Strided(2), TopK(3)], MASKS, ["one device"], ["xla", "reference"]),
    *itertools.product(
        [Causal(), SINKS, Dilated(3, 2), TopK(3)], ["each head", "spans"], ["all axes", "long"], ["xla"]
    ),
]


@pytest.mark.parametrize(
    ("pattern", "mask_name", "mesh_name", "backend"),
    [*CHOSEN, *(thorough(*case) for case in GRID if case not in CHOSEN)],
    ids=str,
)
def test_all_options_together(pattern, mask_name, mesh_name, backend):
    mask = MASKS[mask_name]
    visible = truth.mask(pattern, BATCH, LENGTH, LENGTH, IDS)[:, None] & mask
    factors = np.asarray(dropout_factors())

    def expected(q, k, v, sink_logits, scale):
        return dense(q, k, v, sink_logits, visible, scale=scale, top_k=getattr(pattern, "k", None), factors=factors)

    def loss(primals, mask):
        q, k, v, sink_logits, scale = primals
        options = {"segment_ids": IDS, "mask": mask, "scale": scale, "dropout_rate": RATE, "dropout_key": KEY}
        options["sink_logits"] = sink_logits
        results = results_of(*attnlab.attend(q, k, v, pattern, backend=backend, return_stats=True, **options))
        if backend == "reference":
            results["weights"] = attnlab.attention_weights(q, k, pattern, **options)
        return loss_of(results), results

    primals = Q, K, V, SINK_LOGITS, np.float32(0.5)
    with under_mesh(mesh_name):
        gradients, results = jax.jit(jax.grad(loss, has_aux=True))(primals, mask)
    assert_agree(results, expected(*primals))
    assert_gradients_agree(gradients, expected, primals)


@pytest.mark.parametrize("mesh_name", ["one device", thorough("long")])
@pytest.mark.parametrize("backend", ["xla", thorough("reference")])
def test_streaming_sinks_keep_their_true_positions_for_a_mask_and_for_dropout(backend, mesh_name):
    """The score_mod and the relative bias meanwhile count within the cache."""
    mask = MASKS["each head"]
    visible = truth.mask(SINKS, BATCH, LENGTH, LENGTH)[:, None] & mask
    distance = np.where(SINKS.sinks > J, np.minimum(I, SINKS.sinks + SINKS.size - 1), I) - J
    factors = np.asarray(dropout_factors())

    def expected(q, table):
        added = table[:, np.clip(distance, -4, 4) + 4] - 0.25 * distance
        return dense(q, K, V, SINK_LOGITS, visible, added=added, factors=factors)

    def loss(primals):
        q, table = primals
        options = {"mask": mask, "dropout_rate": RATE, "dropout_key": KEY, "sink_positions": "cache"}
        options |= {"bias": attnlab.RelativeBias(table), "score_mod": lambda s, head, i, j: s - 0.25 * (i - j)}
        out, stats = attnlab.attend(
            q, K, V, SINKS, sink_logits=SINK_LOGITS, backend=backend, return_stats=True, **options
        )
        return loss_of(results_of(out, stats)), results_of(out, stats)

    primals = Q, np.random.default_rng(0).standard_normal((HEADS, 9), np.float32)
    with under_mesh(mesh_name):
        gradients, results = jax.jit(jax.grad(loss, has_aux=True))(primals)
    assert_agree(results, expected(*primals))
    assert_gradients_agree(gradients, expected, primals)


@pytest.mark.thorough
@pytest.mark.parametrize("mask_name", MASKS)
def test_explicit_axes_and_vmap(mask_name):
    mask = np.broadcast_to(MASKS[mask_name], (BATCH, *np.array(MASKS[mask_name], ndmin=4).shape[1:]))
    visible = truth.mask(Strided(2), BATCH, LENGTH, LENGTH)[:, None] & mask

    def attend(q, k, v, mask, **options):
        return attnlab.attend(q, k, v, Strided(2), mask=mask, sink_logits=SINK_LOGITS, return_stats=True, **options)

    one_by_one = jax.jit(jax.vmap(lambda *x: results_of(*attend(*(each[None] for each in x)))))(Q, K, V, mask)
    assert_agree({name: x[:, 0] for name, x in one_by_one.items()}, dense(Q, K, V, SINK_LOGITS, visible))

    mesh = jax.make_mesh((2, 2, 2), ("rows", "tokens", "heads"), (AxisType.Explicit,) * 3)
    qkv = jax.device_put((Q, K, V), NamedSharding(mesh, P("rows", "tokens", "heads")))
    expected = dense(Q, K, V, SINK_LOGITS, visible, factors=np.asarray(dropout_factors()))
    for given in (mask, jax.device_put(mask, NamedSharding(mesh, P("rows")))):
        with jax.set_mesh(mesh):
            actual = jax.jit(lambda *x: results_of(*attend(*x, dropout_rate=RATE, dropout_key=KEY)))(*qkv, given)
        assert_agree(actual, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("pattern", [Causal(), TopK(3)], ids=str)
@pytest.mark.parametrize("offset", [0, -1e9])
def test_extreme_sink_logits_give_the_references_finite_gradients(pattern, offset):
    """With the offset, the scores of every second query are equal, so that float32 can hold them."""
    q = np.where((I % 2 == 1)[..., None], 0, Q)
    bias = np.float32(offset) * (I % 2).astype(np.float32) if offset else None

    def loss(q, sink_logits, backend):
        options = {"sink_logits": sink_logits, "bias": bias, "backend": backend}
        out, stats = attnlab.attend(q, K, V, pattern, return_stats=True, **options)
        return (out**2).sum() + stats.entropy_share.sum(), stats.entropy_share

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    sink_logits = np.float32([-np.inf, -30, 100, 1e9])
    actual, expected = (jax.tree.leaves(run(q, sink_logits, backend)) for backend in ("xla", "reference"))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4, rtol=0, equal_nan=False)


@dataclasses.dataclass(frozen=True)
class WithSummaries:
    """Three rows of memory that share one position."""

    def parts(self, queries):
        memory = attnlab.Memory(K[:, :3], V[:, :3], np.zeros((BATCH, 3), int))
        return [*Causal().parts(queries), Part(0, 3, memory=memory)]


@pytest.mark.thorough
@pytest.mark.parametrize("broadcast", [False, True])
def test_each_row_of_a_memory_is_dropped_by_itself(broadcast):
    options = {"dropout_rate": 0.5, "dropout_key": KEY, "broadcast_dropout": broadcast}

    @jax.jit
    def run(q):
        pattern = WithSummaries()
        return attnlab.attend(q, K, V, pattern, **options), attnlab.attention_weights(q, K, pattern, **options)

    out, weights = jax.device_get(run(Q))
    kept = weights > 0
    assert (kept[..., -1] != kept[..., -2]).any() and (kept[..., -3] != kept[..., 0]).any()
    assert (kept == kept[0, 0]).all() == broadcast
    k, v = (np.concatenate([x, x[:, :3]], axis=1) for x in (K, V))
    visible = np.concatenate([J <= I, np.ones((LENGTH, 3), bool)], axis=1)
    assert_agree({"out": out}, dense(Q, k, v, np.full(HEADS, -np.inf), visible, factors=2 * kept))


def test_observed_weights_leave_the_sink_its_weight_and_ignore_dropout():
    mask = MASKS["keys with holes"]

    @jax.jit
    def observe(mask):
        options = {"mask": mask, "sink_logits": SINK_LOGITS, "dropout_rate": RATE, "dropout_key": KEY}
        inputs = prepare(Q, K, V, Causal(), **options)
        _, stats = run_attention(inputs, backends.XLA, True)
        return reduce_weights(inputs, stats.exact_lse, lambda so_far, p, at: so_far + histogram(p, at.key, LENGTH), 16)

    [weights] = observe(mask)
    assert_agree({"weights": weights}, dense(Q, K, V, SINK_LOGITS, (J <= I) & mask))


@pytest.mark.thorough
def test_memory_stays_linear_with_dropout_sinks_and_a_mask_of_keys():
    def temporary_bytes(length):
        def loss(x, mask):
            options = {"mask": mask, "sink_logits": SINK_LOGITS, "dropout_rate": RATE, "dropout_key": KEY}
            out, stats = attnlab.attend(x, x, x, Causal(), return_stats=True, **options)
            return out.sum() + stats.entropy_share.sum()

        shapes = jax.ShapeDtypeStruct((1, length, HEADS, 64), np.float32), jax.ShapeDtypeStruct((length,), bool)
        return jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65_536) < 4.2 * temporary_bytes(16_384)


def abstract_inputs(pattern, **options):
    return jax.eval_shape(lambda q: prepare(q, K, V, pattern, **options), Q)


@pytest.mark.parametrize(
    ("mask", "needs_pairs", "standard"),
    [
        (MASKS["spans"], False, None),
        (MASKS["queries"], False, None),
        (I // 5 == J // 5, False, None),
        (np.True_, False, StandardMask(causal=False)),
        (J <= I, False, StandardMask(causal=True)),
        ((J <= I) & (J > I - 4), False, StandardMask(causal=True, window=4)),
        ((J <= I) & ((J == 0) | (J > I - 4)), True, None),
        (np.stack([J <= I, J <= I, J <= I, J < I]), True, None),
    ],
)
def test_a_known_mask_is_read_only_if_spans_cannot_express_it(mask, needs_pairs, standard):
    inputs = abstract_inputs(Full(), mask=mask)
    assert (inputs.full_scoring.mask is not None) == needs_pairs
    assert inputs.standard_mask == standard


def test_a_mask_that_moves_the_sinks_takes_back_their_promise_of_one_start():
    assert abstract_inputs(SINKS, mask=MASKS["spans"]).parts[1].same_start is None
    assert abstract_inputs(SINKS, mask=J < 9).parts[1].same_start == SINKS.size


@pytest.mark.parametrize("mesh_name", ["one device", thorough("long")])
def test_a_traced_mask_reaches_a_fused_kernel_whenever_spans_express_it(mesh_name):
    passes = []

    class Fused(KernelBackend):
        name = "fused"

        def kernel(self, inputs, part):
            return self

        def forward(self, inputs, with_stats):
            assert inputs.scoring.mask is None
            jax.debug.callback(lambda: passes.append("forward"))
            return xla.forward(inputs, with_stats)

        def backward(self, inputs, cotangents):
            assert inputs.scoring.mask is None
            jax.debug.callback(lambda: passes.append("backward"))
            return xla.backward(inputs, cotangents)

    def loss(primals, mask):
        out, stats = attnlab.attend(*primals, K, V, Causal(), mask=mask, backend=Fused(), return_stats=True)
        return loss_of(results_of(out, stats)), results_of(out, stats)

    run = jax.jit(jax.grad(loss, has_aux=True))
    for mask, expected_passes in (
        (MASKS["spans"], ["forward", "backward"]),
        (MASKS["each head"][:, :1], []),
    ):

        def expected(q, mask=mask):
            return dense(q, K, V, np.full(HEADS, -np.inf), (J <= I) & mask)

        passes.clear()
        with under_mesh(mesh_name):
            gradients, results = jax.block_until_ready(run([Q], mask))
        jax.effects_barrier()
        assert set(passes) == set(expected_passes)
        assert_agree(results, expected(Q))
        assert_gradients_agree(gradients, expected, [Q])


CUDNN = Backend("xla", "bfloat16", instead=cudnn.CuDnn())


@pytest.mark.thorough
@pytest.mark.parametrize("backend", [PALLAS, TPU, TRITON, CUDNN], ids=["hopper", "tpu", "triton", "cudnn"])
def test_the_fused_kernels_serve_sinks_and_masks(backend):
    """cuDNN gets the mask as a constant, and runs its own backward pass. Triton gets broadcast dropout too."""
    q, k, v, d_out = backend.inputs(BATCH, LENGTH, heads=HEADS, kv_heads=2)
    options = {"dropout_rate": RATE, "dropout_key": KEY, "broadcast_dropout": True} if backend is TRITON else {}

    def both_passes(chosen, mask):
        def attend(q, k, v, sink_logits):
            return attnlab.attend(q, k, v, Full(), mask=mask, sink_logits=sink_logits, backend=chosen, **options)

        out, vjp_fn = jax.vjp(attend, q, k, v, SINK_LOGITS)
        return [x.astype(jnp.float32) for x in (out, *vjp_fn(d_out))]

    cudnn_stand_in.calls.clear()
    run = jax.jit(both_passes, static_argnums=0)
    for mask in [J <= I] if backend is CUDNN else [MASKS["spans"], MASKS["each head"][:, :1]]:
        with backend.running() as chosen:
            actual = jax.device_get(both_passes(chosen, mask) if backend is CUDNN else run(chosen, mask))
        for pair in zip(actual, run("reference", mask), strict=True):
            backend.assert_close(*pair)
    assert backend is not CUDNN or ("backward", "plain") in cudnn_stand_in.calls


@pytest.mark.thorough
def test_a_traced_mask_lowers_to_the_hopper_kernel():
    def loss(x, mask):
        return attnlab.attend(x, x, x, Causal(), mask=mask, backend="pallas").sum()

    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    with on_card("NVIDIA H100"):
        traced = jax.jit(jax.grad(loss)).trace(x, jax.ShapeDtypeStruct((256, 256), bool))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@dataclasses.dataclass(frozen=True)
class Own:
    """A user's pattern, from a function of the queries."""

    parts: object


class ShiftedCausal(Causal):
    def parts(self, queries):
        return super().parts(queries._replace(position=queries.position - 1))


def shortened(queries):
    [part] = Causal().parts(queries)
    return [dataclasses.replace(part, start=queries.position - 2)]


@pytest.mark.parametrize(
    ("pattern", "standard"),
    [
        (Own(Causal().parts), StandardMask(causal=True)),
        (Own(Window(4).parts), StandardMask(causal=True, window=4)),
        (Window(LENGTH), StandardMask(causal=True)),
        (Window(4, causal=False), None),
        (SINKS, None),
        (ShiftedCausal(), None),
        (Own(shortened), None),
    ],
)
def test_the_standard_mask_follows_the_parts_and_not_the_type(pattern, standard):
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("data",))):  # so that nothing is computed
        assert abstract_inputs(pattern).standard_mask == standard


def sinks_before_a_window(queries):
    first, position = queries.document_start, queries.position
    return [
        Part(first, jnp.minimum(first + 2, position - 2), reach=2, opening=True),
        Part(position - 2, position + 1, within=(2, 0)),
    ]


@pytest.mark.parametrize(
    ("pattern", "same_as", "kind"),
    [
        (Own(sinks_before_a_window), SINKS, "plain"),
        thorough(Causal(), Causal(), "plain"),
        thorough(Strided(2), Strided(2), "host"),
        thorough(TopK(3), TopK(3), "plain"),
    ],
    ids=["ring", "whole", "host", "top-k"],
)
def test_a_cache_takes_the_options(pattern, same_as, kind, monkeypatch):
    """Six tokens are appended, nine are read at once, and the last is decoded."""
    monkeypatch.setattr(layers, "HOST_BLOCK", 6)
    padding = np.array([[0], [2]])
    options = {"sink_logits": SINK_LOGITS, "dropout_rate": RATE, "dropout_key": KEY}

    @jax.jit
    def run(q, k, v):
        cache = new_cache(CacheSpec(padding, LENGTH, kind), k[:, :1], pattern, v[:, :1])
        assert isinstance(cache, RingCache) == (same_as is SINKS)
        cache.append(k[:, :6], v[:, :6])
        return [results_of(*cache.attend(q[:, at], k[:, at], v[:, at], pattern, "xla", **options)) for at in pieces]

    pieces = slice(6, 15), slice(15, 16)
    visible = truth.mask(same_as, BATCH, LENGTH, LENGTH, padding <= J)[:, None]
    factors = np.asarray(dropout_factors())
    for at, actual in zip(pieces, run(Q, K, V), strict=True):
        rows = {"visible": visible[:, :, at], "factors": factors[:, :, at]}
        assert_agree(actual, dense(Q[:, at], K, V, SINK_LOGITS, top_k=getattr(pattern, "k", None), **rows))


@pytest.mark.parametrize(
    ("values", "pattern", "options", "message"),
    [
        (V, SINKS, {}, "values_like"),
        (K, Window(4), {}, "the pattern may see others"),
        (K, SINKS, {"mask": J <= I}, "A mask cannot cover"),
    ],
)
def test_a_cache_refuses_what_it_was_not_made_for(values, pattern, options, message):
    def run(q):
        cache = new_cache(CacheSpec(np.zeros((BATCH, 1), int), 99), K[:, :1], SINKS)
        return cache.attend(q, K, values, pattern, "xla", **options)

    with pytest.raises(InputError, match=message):
        jax.eval_shape(run, Q)
