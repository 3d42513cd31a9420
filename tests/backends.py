"""Runs `attend` on a backend and holds it against the truth."""

import contextlib
import dataclasses
import functools

import interpreter
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth

import attnlab
from attnlab.attention import devices
from attnlab.kernels import tpu

# For each kernel: what `attend` is given, whether this machine can run it, and what stands in if not.
KERNELS = {
    "hopper": ("pallas", devices.is_hopper, interpreter.on_cpu),
    "tpu": (tpu, devices.is_tpu, interpreter.on_a_tpu),
    "triton": ("triton", devices.is_ampere_or_later, interpreter.on_triton),
}


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    dtype: str

    def __str__(self):
        return f"{self.name}-{self.dtype}"

    def inputs(self, batch=1, queries=200, keys=None, heads=2, kv_heads=None, dim=16, seed=0):
        """q, k, v and the output's gradient."""
        rng, kv = np.random.default_rng(seed), (batch, keys or queries, kv_heads or heads, dim)
        shapes = [(batch, queries, heads, dim), kv, kv, (batch, queries, heads, dim)]
        return [rng.standard_normal(shape).astype(jnp.dtype(self.dtype)) for shape in shapes]

    def run(self, q, k, v, d_out, pattern, *, segment_ids=None, query_offset=None, **options):
        name, is_here, stand_in = KERNELS.get(self.name, (self.name, bool, None))
        if name == "triton":
            pytest.importorskip("jax_triton")

        def both_passes(q, k, v, d_out, traced):
            attend = functools.partial(attnlab.attend, pattern=pattern, backend=name, return_stats=True)
            out, pull, stats = jax.vjp(lambda *qkv: attend(*qkv, **traced, **options), q, k, v, has_aux=True)
            gradients = dict(zip(("dq", "dk", "dv"), pull(d_out), strict=True))
            return {"out": out, "entropy": stats.entropy, "visible": stats.visible, **gradients}

        arrays = [np.asarray(x).astype(jnp.dtype(self.dtype)) for x in (q, k, v, d_out)]
        with contextlib.nullcontext() if is_here(jax.devices()[0]) else stand_in():
            result = jax.jit(both_passes)(*arrays, {"segment_ids": segment_ids, "query_offset": query_offset})
            return {name: np.asarray(value).astype(float) for name, value in result.items()}

    def check(self, inputs, pattern, *, segment_ids=None, score_mod=None, **options):
        """`score_mod` takes an array module first."""
        q, k = inputs[:2]
        seen = truth.mask(pattern, len(q), q.shape[1], k.shape[1], segment_ids, options.get("query_offset"))
        keep = getattr(pattern, "k", None)
        expected = truth.attention(*inputs, seen, keep=keep, score_mod=score_mod, **options)
        score_mod = score_mod and functools.partial(score_mod, jnp)
        actual = self.run(*inputs, pattern, segment_ids=segment_ids, score_mod=score_mod, **options)
        np.testing.assert_array_equal(actual["visible"], np.minimum(seen.sum(-1), keep or np.inf))
        for name in ("out", "entropy", "dq", "dk", "dv"):
            self.assert_close(actual[name], expected[name], name)

    def assert_close(self, actual, expected, name=""):
        if self.dtype == "float32":
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, err_msg=name)
        else:  # the absolute term serves a truth of exactly zero
            assert np.linalg.norm(actual - expected) <= 1e-2 * np.linalg.norm(expected) + 1e-5, name


REFERENCE, XLA, PALLAS = Backend("reference", "float32"), Backend("xla", "float32"), Backend("hopper", "bfloat16")
TPU, TRITON = Backend("tpu", "float32"), Backend("triton", "float32")
BACKENDS = [
    REFERENCE,
    XLA,
    Backend("xla", "bfloat16"),
    PALLAS,
    Backend("tpu", "bfloat16"),
    Backend("triton", "float16"),
]


def random_packing(rng, batch, length):
    """Documents of many sizes. Ids repeat, and padding may lie anywhere."""
    boundaries = rng.random((batch, length)) < rng.choice([0.005, 0.02, 0.2], (batch, 1))
    return np.take(rng.integers(0, 5, length + 1), boundaries.cumsum(1)).astype(np.int32)


SCORE_MODS = {
    "alibi": lambda xp, s, h, i, j: s - xp.exp2(-1.0 - h) * abs(i - j),
    "soft_cap": lambda xp, s, h, i, j: 1.5 * xp.tanh(s / 1.5),
    "minus_infinity": lambda xp, s, h, i, j: xp.where((i + j + h) & 3 == 0, -xp.inf, s),
}
