"""`flax_attention_fn` inside Flax's modules, against Flax's own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import attnlab
from attnlab import Causal, Full, InputError, Window

LENGTH = 8
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, LENGTH, 8), np.float32)  # two batch axes
IS_REAL = np.arange(LENGTH) < np.array([LENGTH, 6])[:, None, None]
WINDOW = Window(2, sinks=1)
IN_WINDOW = np.tri(LENGTH, dtype=bool) & (~np.tri(LENGTH, k=-2, dtype=bool) | (np.arange(LENGTH) == 0))


def nnx_layer(attention_fn=nnx.dot_product_attention, **settings):
    """Its weights come from NumPy, since drawing them in JAX would take longer than the test."""

    def normal(_, shape, dtype):
        return jnp.asarray(0.4 * np.random.default_rng(shape).standard_normal(shape), dtype)

    settings = {"num_kv_heads": 2, "decode": False, "kernel_init": normal, "attention_fn": attention_fn} | settings
    return nnx.MultiHeadAttention(4, 8, 16, rngs=nnx.Rngs(0), **settings)


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), actual, expected)


def test_nnx_with_grouped_heads_two_batch_axes_and_a_float_mask():
    @jax.jit
    def both(x, is_real):
        padding = nnx.make_attention_mask(jnp.ones(x.shape[:-1]), is_real)
        in_flax = nnx_layer()(x, mask=padding * IN_WINDOW)
        ours = nnx_layer(attnlab.flax_attention_fn(Window(2, sinks=1, causal=False)))
        return ours(x, mask=padding[:, :1], is_causal=True), in_flax

    assert_close(*both(X, IS_REAL))


@pytest.mark.thorough
@pytest.mark.parametrize("batch_axes", [0, 1, 2])
@pytest.mark.parametrize("keys", [LENGTH, 5])
def test_linen_has_the_same_gradients_and_sown_weights(batch_axes, keys):
    x = X[(0,) * (2 - batch_axes)]
    mask = (RNG.random((*x.shape[:-2], 2, LENGTH, keys)) < 0.6) | (np.arange(keys) == 0)

    @jax.jit(static_argnums=0)
    def run(attention_fn):
        layer = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
        weights = layer.init(jax.random.key(0), x)

        def loss(weights):
            out, sown = layer.apply(weights, x, x[..., :keys, :], mask=mask, sow_weights=True, mutable="intermediates")
            return (out**2).sum(), (out, sown)

        return jax.grad(loss, has_aux=True)(weights)

    assert_close(run(attnlab.flax_attention_fn(Full())), run(linen.dot_product_attention))


@pytest.mark.parametrize("library", ["nnx", pytest.param("linen", marks=pytest.mark.thorough)])
def test_decoding_applies_the_pattern_at_the_true_position(library):
    """The second mask hides each query's own key, so it does not say where the query is."""
    x = X[0]
    attention_fn = attnlab.flax_attention_fn(WINDOW)
    masks = np.stack([np.ones((LENGTH, LENGTH), bool), np.tri(LENGTH, k=-1, dtype=bool) | (np.arange(LENGTH) == 0)])

    def in_nnx(mask):
        layer = nnx_layer(attention_fn, decode=True)
        layer.init_cache(x.shape)

        @nnx.scan(in_axes=(nnx.Carry, 1, 0), out_axes=(nnx.Carry, 1))
        def decode(layer, token, row):
            return layer, layer(token[:, None], mask=row[None, None, None])[:, 0]

        return decode(layer, x, mask)[1], nnx_layer()(x, mask=(mask & IN_WINDOW)[None, None])

    def in_linen(mask):
        layer = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn, decode=True)
        state = layer.init(jax.random.key(0), x)

        def decode(cache, step):
            token, row = step
            out, cache = layer.apply(state | cache, token[:, None], mask=row[None, None, None], mutable="cache")
            return cache, out[:, 0]

        _, decoded = jax.lax.scan(decode, {"cache": state["cache"]}, (x.swapaxes(0, 1), mask))
        return decoded.swapaxes(0, 1), linen.MultiHeadDotProductAttention(2).apply(state, x, mask=mask & IN_WINDOW)

    run = jax.jit(in_nnx if library == "nnx" else in_linen)
    for mask in masks:
        assert_close(*run(mask))


@pytest.mark.parametrize("broadcast", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_dropout_follows_the_modules_settings(broadcast):
    """With equal scores and one-hot values, the output is the weights."""
    q = np.zeros((3, LENGTH, 2, 4), np.float32)
    v = np.broadcast_to(np.eye(LENGTH, dtype=np.float32)[:, None], (3, LENGTH, 2, LENGTH))
    attention_fn = functools.partial(attnlab.flax_attention_fn(Full()), q, q, v, dropout_rate=0.5)
    run = jax.jit(lambda key: attention_fn(dropout_rng=key, broadcast_dropout=broadcast))
    first, second = (np.asarray(run(np.uint32([0, seed]))) * LENGTH for seed in range(2))
    assert set(first.round(4).flat) == {0, 2} and 0.7 < first.mean() < 1.3
    assert (first != second).any()
    assert (first == first[:1, :, :1]).all() == broadcast

    evaluating = jax.make_jaxpr(lambda: attention_fn(deterministic=True, dtype=jnp.bfloat16))()
    assert "random" not in str(evaluating) and evaluating.out_avals[0].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({"dropout_rate": 0.1}, {}, "from the Flax module"),
        ({"scael": 0.1}, {}, "Did you mean scale"),
        ({}, {"qk_attn_weights_einsum": jnp.einsum}, "own einsums"),
        ({}, {"input_positions": np.arange(3)}, "no RoPE"),
        ({}, {"mask": np.ones((5, 1, 3, 3))}, "does not broadcast"),
    ],
)
def test_what_it_cannot_honour_is_refused(options, keywords, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda x: attnlab.flax_attention_fn(Causal(), **options)(x, x, x, **keywords), X)
