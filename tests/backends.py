"""Runs a kernel through the whole of `attend`'s path, and holds it against the truth.

Spans and segment ids are data, so a program is compiled for each shape and structure of parts, not for each pattern.
"""

import contextlib
import dataclasses
import functools

import interpreter
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statistics_truth
import truth
from jax.sharding import AbstractDevice, AbstractMesh

from attnlab.attention import backends
from attnlab.attention.backends.hopper import Hopper
from attnlab.attention.backends.tpu import Tpu
from attnlab.attention.backends.triton import Triton
from attnlab.attention.devices import current_device
from attnlab.attention.inputs import prepare
from attnlab.attention.running import run_attention

# For each kernel: its backend, and what stands in for its device.
KERNELS = {
    "hopper": (Hopper(), interpreter.on_cpu),
    "tpu": (Tpu(), interpreter.on_a_tpu),
    "triton": (Triton(), interpreter.on_triton),
}
ANYWHERE = {"xla": (backends.XLA, None), "reference": (backends.REFERENCE, None)}


def on_card(name, count=1):
    """Traces for an accelerator that is not here."""
    device = AbstractDevice(name, None, "tpu" if name.startswith("TPU") else "gpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((count,), ("data",), abstract_device=device))


@jax.jit(static_argnums=0)
def both_passes(backend, call, d_out, **d_statistics):
    """`d_statistics` holds the cotangents of `entropy` and `lse`, for those that have one."""

    def attend(q, k, v):
        out, stats = run_attention(dataclasses.replace(call, q=q, k=k, v=v), backend, True)
        return (out, {name: getattr(stats, name) for name in d_statistics}), stats

    (out, _), vjp_fn, stats = jax.vjp(attend, call.q, call.k, call.v, has_aux=True)
    gradients = dict(zip(("dq", "dk", "dv"), vjp_fn((d_out, d_statistics)), strict=True))
    return {"out": out, "entropy": stats.entropy, "max_logit": stats.max_logit, "visible": stats.visible, **gradients}


STATISTICS = ("entropy", "lse")
# The score gradient is one function, which the entropy only extends. So many tests run by default with the statistics'
# cotangents, on a program that they must compile anyway, and without them only with --thorough.
with_statistics = pytest.mark.parametrize(
    "through", [pytest.param((), marks=pytest.mark.thorough, id="output"), pytest.param(STATISTICS, id="statistics")]
)


def cotangents_of(statistics, q):
    rng, shape = np.random.default_rng(1), q.swapaxes(1, 2).shape[:3]
    return {name: rng.standard_normal(shape, np.float32) for name in statistics}


def dropout_factors(q, k, dropout_rate, dropout_key, query_offset=None, **_):
    """The whole matrix of factors that `attend` draws from that key, in NumPy."""
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    first = keys - queries if query_offset is None else query_offset
    seed = jax.random.bits(dropout_key, dtype=jnp.uint32)
    places = np.ogrid[:batch, :heads, first : first + queries, :keys]
    return truth.kept_by_dropout(int(seed), dropout_rate, *places) / (1 - dropout_rate)


@functools.cache
def with_jnp(score_mod):
    """The same function each time, so that its compiled programs are found again."""
    return functools.partial(score_mod, jnp)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    dtype: str
    instead: backends.Backend | None = None  # another tuning, or cuDNN

    def __str__(self):
        return f"{self.name}-{self.dtype}"

    def inputs(self, batch=1, queries=200, keys=None, heads=2, kv_heads=None, dim=16, seed=0, value_dim=None):
        """q, k, v and the output's gradient."""
        rng = np.random.default_rng(seed)
        query_axes = batch, queries, heads
        key_axes = batch, keys or queries, kv_heads or heads
        shapes = [(*query_axes, dim), (*key_axes, dim), (*key_axes, value_dim or dim), (*query_axes, value_dim or dim)]
        return [rng.standard_normal(shape).astype(jnp.dtype(self.dtype)) for shape in shapes]

    @contextlib.contextmanager
    def running(self):
        """Gives the backend, on its device if that is here, and otherwise in an interpreter."""
        backend, stand_in = (KERNELS | ANYWHERE)[self.name]
        backend, device = self.instead or backend, current_device()
        if self.name == "triton":
            pytest.importorskip("jax_triton")
        if backend.runs_on(device) or stand_in is None:
            yield backend.bound_to(device, backends.XLA)
        else:
            with stand_in():
                yield backend

    def run(self, q, k, v, d_out, pattern, *, through=(), **options):
        """The statistics that `through` names get random cotangents."""
        q, k, v, d_out = (np.asarray(x).astype(jnp.dtype(self.dtype)) for x in (q, k, v, d_out))
        call = prepare(q, k, v, pattern, **options)
        if self.name in KERNELS and not any(part.same_start for part in call.parts):
            # A fused kernel reads none of these hints, and without them more patterns share a program.
            parts = tuple(dataclasses.replace(part, reach=None, within=None) for part in call.parts)
            call = dataclasses.replace(call, parts=parts, standard_mask=None, packed=False)
        with self.running() as backend:
            found = both_passes(backend, call, d_out, **cotangents_of(through, q))
            return {name: np.asarray(value).astype(float) for name, value in found.items() if value is not None}

    def check(self, inputs, pattern, *, segment_ids=None, score_mod=None, through=(), check_max_logit=True, **options):
        """`score_mod` takes an array module first."""
        q, k = inputs[:2]
        seen = truth.mask(pattern, len(q), q.shape[1], k.shape[1], segment_ids, options.get("query_offset"))
        keep = getattr(pattern, "k", None)
        d_statistics = cotangents_of(through, q)
        truth_options = {name: value for name, value in options.items() if "dropout" not in name}
        if "dropout_rate" in options:
            truth_options["dropout"] = dropout_factors(q, k, **options)
        expected = statistics_truth.attention(
            *inputs, seen, d_statistics, keep=keep, score_mod=score_mod, **truth_options
        )
        score_mod = score_mod and with_jnp(score_mod)
        actual = self.run(*inputs, pattern, segment_ids=segment_ids, score_mod=score_mod, through=through, **options)
        visible = (seen[:, None] & options.get("mask", True)).sum(-1).max(axis=1)
        np.testing.assert_array_equal(actual["visible"], np.minimum(visible, keep or np.inf))
        for name in ("out", "entropy", "dq", "dk", "dv"):
            self.assert_close(actual[name], expected[name], name)
        if "max_logit" in actual and check_max_logit:
            np.testing.assert_allclose(actual["max_logit"], expected["max_logit"], rtol=1e-5, atol=self.logit_tolerance)
        return actual, expected

    @property
    def logit_tolerance(self):
        """Scores are float32 for every type of input, but a GPU's tanh is approximate."""
        return 1e-4 if self.dtype == "float32" else 2e-3

    def assert_close(self, actual, expected, name=""):
        if self.dtype == "float32":
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, err_msg=name)
        else:  # the absolute term serves a truth of exactly zero
            assert np.linalg.norm(actual - expected) <= 1e-2 * np.linalg.norm(expected) + 1e-5, name


REFERENCE, XLA, PALLAS = Backend("reference", "float32"), Backend("xla", "float32"), Backend("hopper", "bfloat16")
TPU, TRITON = Backend("tpu", "float32"), Backend("triton", "float32")
NARROW = [Backend("xla", "bfloat16"), Backend("tpu", "bfloat16"), Backend("triton", "float16")]


def random_packing(rng, batch, length):
    """Documents of many sizes. Ids repeat, and padding may lie anywhere."""
    boundaries = rng.random((batch, length)) < rng.choice([0.005, 0.02, 0.2], (batch, 1))
    return np.take(rng.integers(0, 5, length + 1), boundaries.cumsum(1)).astype(np.int32)


SCORE_MODS = {
    "alibi": lambda xp, s, h, i, j: s - xp.exp2(-1.0 - h) * abs(i - j),
    "soft_cap": lambda xp, s, h, i, j: 1.5 * xp.tanh(s / 1.5),
    "minus_infinity": lambda xp, s, h, i, j: xp.where((i + j + h) & 3 == 0, -xp.inf, s),
}


def all_score_mods(xp, s, h, i, j):
    for score_mod in SCORE_MODS.values():
        s = score_mod(xp, s, h, i, j)
    return s
