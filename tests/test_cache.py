"""Reading through a cache gives what reading the whole sequence gives."""

import functools

import interpreter
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import PALLAS
from small_models import CAUSAL_VARIANTS, randomised, small

import attnlab
from attnlab import Alibi, Causal, Dilated, Linformer, Perceiver, Prefix, Rope, Strided, Window
from attnlab.attention.cache import layers
from attnlab.attention.cache.buffer import KVBuffer
from attnlab.attention.cache.layers import CacheSpec
from attnlab.generation.layout import pad_left
from attnlab.models import cached
from attnlab.models.build import abstract_model

RNG = np.random.default_rng(0)
TOKENS, SOURCES = RNG.integers(20, size=(4, 24)), [RNG.integers(20, size=length) for length in (2, 9, 5, 1)]


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


def cached_logits(model, lengths, steps, kind="plain", chunks=2, room=None):
    """Row i reads `lengths[i]` tokens as its prompt, and then one at a time. [batch, steps + 1, vocabulary]"""
    prompts = pad_left([row[:length] for row, length in zip(TOKENS, lengths, strict=False)], 12)
    following = np.stack([row[length : length + steps] for row, length in zip(TOKENS, lengths, strict=False)])
    source = pad_left(SOURCES[: len(lengths)], 10) if model.config.shape == "encoder_decoder" else None

    def read(model):
        def step(cache, token):
            cache, hidden = cached.extend(model, cache, token[:, None])
            return cache, cached.last_logits(model, hidden)

        cache, first = cached.prefill(
            model, prompts, CacheSpec(prompts.padding, room or 12 + steps, kind), chunks, source
        )
        return jnp.concatenate([first[None], jax.lax.scan(step, cache, following.T)[1]]).swapaxes(0, 1)

    return np.asarray(jax.jit(read)(model))


def uncached_logits(model, lengths, steps):
    """Each row from its start, with no padding before it."""
    options = {}
    if model.config.shape == "encoder_decoder":
        source = np.stack([np.pad(each, (0, 9 - len(each)), constant_values=-1) for each in SOURCES])
        options = {"source": source.clip(0), "source_segment_ids": 1 * (source >= 0), "segment_ids": TOKENS * 0 + 1}
    if isinstance(model.config.attention, Perceiver):  # its first latent stays where the prompt put it
        firsts = [max(length - model.prompt_outputs, 0) for length in lengths]
        read = jax.jit(lambda model, row, first: model(row[None], first_latent=first)[0], static_argnums=2)
        rows = zip(TOKENS, lengths, firsts, strict=False)
        return np.stack(
            [read(model, row[: 11 + steps], first)[length - 1 - first :][: steps + 1] for row, length, first in rows]
        )
    whole = np.asarray(jax.jit(lambda model: model(TOKENS, **options))(model))
    return np.stack([row[length - 1 : length + steps] for row, length in zip(whole, lengths, strict=False)])


def assert_cache_agrees(model, lengths=(3, 4, 5, 11), steps=12, atol=1e-4, **options):
    if isinstance(model.config.attention, Perceiver | Prefix):
        options["chunks"] = 1
    if isinstance(model.config.attention, Perceiver):
        lengths, steps = (3, 11), 9
    actual = cached_logits(model, lengths, steps, **options)
    np.testing.assert_allclose(actual, uncached_logits(model, lengths, steps), atol=atol, rtol=0)


@pytest.mark.parametrize(("attention", "positions"), CAUSAL_VARIANTS)
def test_every_variant_and_position_encoding(attention, positions):
    layers = 2 if isinstance(attention, Perceiver | Prefix) else 1
    assert_cache_agrees(randomised(small(attention=attention, positions=positions, layers=layers, kv_heads=1)))


@pytest.mark.parametrize("chunks", [thorough(1), 4, thorough(12)])
def test_prompts_that_wrap_a_ring_in_layers_that_differ(chunks):
    attention = (Window(4), Window(1, sinks=5), Linformer(1, chunk=3, window=3))
    assert_cache_agrees(randomised(small(attention=attention, layers=3, remat=True)), (1, 3, 4, 11), chunks=chunks)


@pytest.mark.parametrize(
    ("positions", "kind"), [thorough(attnlab.Learned(), "plain"), (Rope(), "host"), thorough(Alibi(), "plain")]
)
def test_the_encoder_decoder(positions, kind):
    assert_cache_agrees(randomised(small(shape="encoder_decoder", positions=positions, layers=1)), kind=kind)


@pytest.mark.parametrize("attention", [thorough(Causal()), Strided(4), thorough(Dilated(3, 2)), Perceiver(20)], ids=str)
def test_the_host_cache_streams_blocks_to_the_same_result(attention, monkeypatch):
    monkeypatch.setattr(layers, "HOST_BLOCK", 5)
    assert_cache_agrees(randomised(small(attention=attention, positions=Alibi())), kind="host")


@pytest.mark.parametrize("kind", [thorough("fp8"), "host-fp8"])
def test_fp8_is_close_and_is_the_same_by_token_as_by_chunk(kind):
    model = randomised(small(attention=(Causal(), Window(4, sinks=1))))
    by_chunk, plain = cached_logits(model, (12,), 1, kind)[0, 0], uncached_logits(model, (12,), 1)[0, 0]
    np.testing.assert_allclose(cached_logits(model, (2,), 10, kind)[0, -1], by_chunk, atol=1e-4)
    assert 0 < np.abs(by_chunk - plain).max() < 0.05 * np.abs(plain).max()


class KeepsEveryToken(attnlab.Attention):
    """Only the layer's own class gets a ring. This one's keys and values are NaN where a prompt is padded."""

    cacheable = True

    def mix(self, q, k, v, context):
        if context.cache is not None:
            is_padding = context.cache.length + jnp.arange(k.shape[1]) < context.cache.padding
            q, k, v = (jnp.where(is_padding[..., None, None], jnp.nan, x) for x in (q, k, v))
        return super().mix(q, k, v, context)


@pytest.mark.parametrize(
    ("positions", "kind"), [(Rope(), "host"), (Alibi(), "plain"), thorough(Rope(), "plain"), thorough(Alibi(), "host")]
)
def test_a_cache_of_every_token_streams_and_ignores_its_padding(positions, kind, monkeypatch):
    monkeypatch.setattr(layers, "HOST_BLOCK", 5)
    attention = functools.partial(KeepsEveryToken, pattern=Window(3, sinks=2))
    assert_cache_agrees(randomised(small(attention=attention, positions=positions, layers=1)), kind=kind)


class Widened(Window):
    def parts(self, queries):
        return Window(2 * self.size).parts(queries)


def test_fp8_keeps_three_bits_at_any_scale():
    x = RNG.uniform(0.1, 1, (1, 5, 1, 64)) * np.array([0, 1e-20, 1, 1e4, 1e30])[:, None, None]
    stored = KVBuffer.of(jnp.asarray(x, jnp.float32), jnp.asarray(-x, jnp.float32), fp8=True).values(jnp.float32)
    np.testing.assert_allclose(np.stack(stored).swapaxes(2, 3), np.stack([x, -x]), rtol=2**-4 + 1e-6)


def cache_bytes(kind="plain", **settings):
    config = small(**{"heads": 14, "kv_heads": 14, "head_dim": 64, "dtype": "bfloat16"} | settings)
    cache = jax.eval_shape(
        lambda m: cached.new_cache(m, CacheSpec(jnp.zeros((1, 1), int), 4096, kind)), abstract_model(config)
    )
    return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(cache) if each.ndim == 4)


def test_a_cache_holds_no_more_than_it_must():
    a_token = 2 * 2 * 14 * 64 * 2
    assert cache_bytes() == 4096 * a_token == 7 * cache_bytes(kv_heads=2)
    assert cache_bytes(attention=Window(100, sinks=4)) == 104 * a_token
    assert cache_bytes(attention=Widened(100)) == 200 * a_token  # the ring follows its parts, and not its `size`
    assert cache_bytes("fp8") <= 0.54 * cache_bytes()


def test_a_full_cache_gives_nan_and_not_a_wrong_answer():
    logits = cached_logits(randomised(small(layers=1)), (5,), 3, room=14)
    assert np.isfinite(logits[:, :3]).all() and np.isnan(logits[:, 3]).all()


def test_prefill_runs_on_the_pallas_kernel():
    settings = {"attention": (Causal(), Window(4, sinks=1)), "positions": Alibi(), "dtype": "bfloat16", "kv_heads": 1}
    with interpreter.on_cpu():
        actual = cached_logits(randomised(small(backend="pallas", **settings)), (11,), 1)
    PALLAS.assert_close(actual, cached_logits(randomised(small(backend="reference", **settings)), (11,), 1))
