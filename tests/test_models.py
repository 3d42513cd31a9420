import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from flax import nnx
from grids import grid
from small_models import CAUSAL_VARIANTS, randomised, small

import attnlab
from attnlab import (
    Alibi,
    Causal,
    Full,
    InputError,
    Learned,
    Linformer,
    Model,
    NoPositions,
    Perceiver,
    Rope,
    Sinusoidal,
    Strided,
    Window,
    testing,
)
from attnlab.models.build import abstract_model, count_parameters
from attnlab.models.positions import AlibiScores

TWO_SIDED = [Full(), Window(5, causal=False), Strided(4, causal=False), Linformer(6, causal=False), Perceiver(6)]
ENCODER_VARIANTS = grid(
    TWO_SIDED,
    [Learned(), Rope()],
    chosen=["Full-Learned", "Window-Rope", "Strided-Learned", "Linformer-Learned", "Perceiver-Rope"],
)


@pytest.mark.parametrize(("attention", "positions"), CAUSAL_VARIANTS)
def test_causal_variants_leak_neither_the_future_nor_other_documents(attention, positions):
    layers = 2 if isinstance(attention, Perceiver) else 1
    model = randomised(small(attention=attention, positions=positions, layers=layers))
    testing.check_no_future_leak(model, 24)
    testing.check_no_document_leak(model, 24)


@pytest.mark.parametrize(("attention", "positions"), ENCODER_VARIANTS)
def test_encoders_keep_documents_apart(attention, positions):
    layers = 3 if isinstance(attention, Perceiver) else 1
    testing.check_no_document_leak(
        randomised(small(shape="encoder", attention=attention, positions=positions, layers=layers)), 24
    )


@pytest.mark.parametrize("positions", [pytest.param(Sinusoidal(), marks=pytest.mark.thorough), Alibi()], ids=str)
def test_the_encoder_decoder_leaks_nothing(positions):
    model = randomised(small(shape="encoder_decoder", positions=positions, layers=1))
    testing.check_no_future_leak(model, 24)
    testing.check_no_document_leak(model, 24)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "attention": Linformer(2, chunk=4, window=4, sharing="none"),
            "positions": Alibi(),
            "kv_heads": 1,
            "layers": 1,
        },
        pytest.param(
            {"attention": Linformer(5, causal=False), "shape": "encoder", "layers": 1}, marks=pytest.mark.thorough
        ),
        {"attention": (Window(3), Causal()), "positions": (Rope(), NoPositions()), "remat": True},
    ],
    ids=["linformer", "linformer-encoder", "mixed-remat"],
)
def test_models_match_the_reference_backend(settings):
    testing.check_matches_reference(randomised(small(**settings)), 24)


def plain_decoder(config, w, tokens):
    """One document through the decoder, in NumPy."""
    length, dim = len(tokens), config.head_width

    def linear(x, p):
        return x @ p["kernel"] + p.get("bias", 0)

    def norm(x, p):
        x = x - x.mean(-1, keepdims=True) * (config.norm == "layer")
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * p["scale"] + p.get("bias", 0)

    def rotate(x, positions):
        if not isinstance(config.positions, Rope):
            return x
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * np.exp(
            1j * positions[:, None, None] * 1e4 ** (-np.arange(0, dim, 2) / dim)
        )
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(x, p):
        q, k, v = (linear(x, p[name]).reshape(length, -1, dim) for name in ("query", "key", "value"))
        at, seen = np.arange(length), np.tri(length, dtype=bool)
        if isinstance(config.attention, Window):  # with its sinks at their true distances
            seen = truth.mask(config.attention, 1, length, length)[0]
        key_at = at
        if isinstance(spec := config.attention, Linformer):
            ends = np.arange(spec.chunk - 1, length, spec.chunk)
            summaries = [
                [np.einsum("tr,thd->rhd", p[name][:, 0], x[end + 1 - spec.chunk : end + 1]) for end in ends]
                for name, x in (("e", k), ("f", v))
            ]
            k, v, key_at = (
                np.concatenate([k, *summaries[0]]),
                np.concatenate([v, *summaries[1]]),
                np.concatenate([at, ends.repeat(spec.rows)]),
            )
            seen = np.concatenate(
                [seen & ~np.tri(length, k=-spec.window, dtype=bool), ends.repeat(spec.rows) <= at[:, None]], 1
            )
        bias = -np.array([2**-4, 2**-8])[:, None, None] * (at[:, None] - key_at) * isinstance(config.positions, Alibi)
        out = truth.attention(rotate(q, at)[None], rotate(k, key_at)[None], v[None], q[None], seen[None], bias=bias)[
            "out"
        ]
        return linear(out.reshape(length, -1), p["output"])

    def mlp(x, p):
        up = linear(x, p["up"])
        if config.activation == "gelu":
            return linear(0.5 * up * (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3))), p["down"])
        gate = linear(x, p["gate"])
        return linear(gate / (1 + np.exp(-gate)) * up, p["down"])

    x = w["vocabulary"]["embedding"][tokens]
    if isinstance(config.positions, Learned):
        x = x + w["add_positions"]["table"][:length]
    if isinstance(config.positions, Sinusoidal):
        channel = np.arange(config.width)
        angle = np.arange(length)[:, None] / 1e4 ** (channel // 2 * 2 / config.width)
        x = x + np.where(channel % 2, np.cos(angle), np.sin(angle)) * 0.55 * math.sqrt(2 / config.width)
    for block in w["stack"]["blocks"].values():
        for layer, p, gains in (
            (attention, block["attention"], block["norms"][0]),
            (mlp, block["mlp"], block["norms"][1]),
        ):
            x = x + layer(norm(x, gains), p) if config.norm_first else norm(x + layer(x, p), gains)
    x = norm(x, w["stack"]["final_norm"]) if config.norm_first else x
    return x @ w["vocabulary"]["embedding" if config.tie_embeddings else "unembedding"].T


def logits_of(model, *arguments, **options):
    return np.asarray(nnx.jit(lambda model, *arguments: model(*arguments, **options))(model, *arguments))


TOKENS = np.random.default_rng(0).integers(0, 20, (1, 19))


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_heads": 1},
        {"positions": Learned(), "norm": "layer", "activation": "gelu", "bias": True},
        {"positions": Sinusoidal(), "norm": "layer", "norm_first": False, "tie_embeddings": False},
        {"positions": Alibi(), "head_dim": 6, "attention": Linformer(2, chunk=4, window=5)},
        {"attention": Linformer(2, chunk=4, window=4)},
        {"attention": Window(4, sinks=2), "sink_positions": "text", "layers": 1},
    ],
    ids=["llama", "gpt2", "post-norm", "linformer-alibi", "linformer-rope", "sinks-in-the-text"],
)
def test_the_decoder_equals_a_plain_one(settings):
    model = randomised(small(**settings))
    weights = jax.tree.map(lambda x: np.asarray(x, float), nnx.to_pure_dict(nnx.state(model)))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(
            logits_of(model, TOKENS)[0], plain_decoder(model.config, weights, TOKENS[0]), atol=1e-4
        )


class RotatesByItself(attnlab.Attention):
    def mix(self, q, k, v, context):
        q, k = self.rotate(q, context.query_positions), self.rotate(k, context.positions)
        return self.attend(q, k, v, Window(4, sinks=2), context)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention": Window(4, sinks=2)},
        {"attention": Window(4, sinks=2), "positions": Alibi()},
        {"attention": RotatesByItself},
    ],
    ids=["rope", "alibi", "subclass"],
)
def test_a_window_with_sinks_gives_what_its_cache_would_as_a_text_of_its_own(settings):
    model = randomised(small(layers=1, **settings))
    weights = jax.tree.map(lambda x: np.asarray(x, float), nnx.to_pure_dict(nnx.state(model)))
    cache, expected = [], []
    for token in TOKENS[0]:
        cache.append(token)
        del cache[2:-4]
        expected.append(plain_decoder(model.config, weights, cache)[-1])
    np.testing.assert_allclose(logits_of(model, TOKENS)[0], expected, atol=1e-4)


def with_settings(model, **settings):
    return nnx.merge(nnx.graphdef(abstract_model(dataclasses.replace(model.config, **settings))), nnx.state(model))


def test_perceiver_ar_with_one_layer_is_the_decoders_tail():
    model = randomised(small(layers=1))
    perceiver, expected = with_settings(model, attention=Perceiver(7)), logits_of(model, TOKENS)
    np.testing.assert_allclose(logits_of(perceiver, TOKENS), expected[:, -7:], atol=1e-5)
    np.testing.assert_allclose(logits_of(perceiver, TOKENS, first_latent=15), expected[:, 15:], atol=1e-5)
    with pytest.raises(InputError, match="first_latent"):
        perceiver(TOKENS, first_latent=2)


def test_the_papers_linformer_with_identity_projections_is_dense():
    model = randomised(
        small(shape="encoder", layers=1, max_length=19, attention=Linformer(19, causal=False, sharing="key_value"))
    )
    model.stack.blocks[0].attention.e[...] = jnp.eye(19)[:, None]
    weights = nnx.to_pure_dict(nnx.state(model))
    del weights["stack"]["blocks"][0]["attention"]["e"]
    dense = nnx.merge(nnx.graphdef(abstract_model(dataclasses.replace(model.config, attention=None))), weights)
    np.testing.assert_allclose(logits_of(model, TOKENS), logits_of(dense, TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    ("sharing", "projections"), [("none", 3 * 2 * 2), ("headwise", 3 * 2), ("key_value", 3), ("layerwise", 1)]
)
def test_linformer_sharing(sharing, projections):
    dense, shared = (
        abstract_model(small(shape="encoder", layers=3, attention=x))
        for x in (None, Linformer(5, False, sharing=sharing))
    )
    assert count_parameters(shared) - count_parameters(dense) == projections * 24 * 5


def test_perceiver_io_encodes_a_million_inputs_in_linear_memory():
    config = Model(shape="encoder", attention=Perceiver(512), positions=Sinusoidal(), vocab_size=258, max_length=10**6)
    encode = jax.jit(lambda model, tokens: model.encode(tokens))
    compiled = encode.lower(abstract_model(config), jax.ShapeDtypeStruct((1, 10**6), jnp.int32)).compile()
    assert compiled.out_info.shape == (1, 512, 128) and compiled.memory_analysis().temp_size_in_bytes < 4e9


def test_bf16_computes_on_float32_weights():
    model = randomised(small())
    narrow = with_settings(model, dtype="bfloat16")
    assert jax.eval_shape(narrow.read, TOKENS).hidden.dtype == jnp.bfloat16
    assert {x.dtype for x in jax.tree.leaves(abstract_model(narrow.config))} == {jnp.dtype("float32")}
    expected = logits_of(model, TOKENS)
    assert np.linalg.norm(logits_of(narrow, TOKENS) - expected) < 0.03 * np.linalg.norm(expected)


def test_dropout_needs_a_key():
    model = randomised(small(layers=1, dropout=0.5))
    plain = logits_of(with_settings(model, dropout=0.0), TOKENS)
    np.testing.assert_array_equal(logits_of(model, TOKENS), plain)
    assert not np.allclose(logits_of(model, TOKENS, key=jax.random.key(0)), plain)


def test_remat_saves_memory():
    def temporary_bytes(remat):
        gradient = jax.jit(jax.grad(lambda model, tokens: model.read(tokens).hidden.sum()))
        lowered = gradient.lower(abstract_model(small(layers=6, mlp_width=256, remat=remat)), np.zeros((1, 4096), int))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(True) < 0.6 * temporary_bytes(False)


def test_variants_start_from_the_same_other_weights():
    base, other = (
        attnlab.build_model(small(layers=2, **x)) for x in ({}, {"attention": Linformer(), "positions": Learned()})
    )
    np.testing.assert_array_equal(base.stack.blocks[1].mlp.up.kernel[...], other.stack.blocks[1].mlp.up.kernel[...])


def test_weights_in_q_k_and_v():
    layer = abstract_model(small(width=768, heads=12)).stack.blocks[0].attention
    assert sum(map(count_parameters, (layer.query, layer.key, layer.value))) == 1_769_472


def test_layers_repeat_the_list():
    blocks = abstract_model(small(layers=7, attention=(*[Window(4)] * 5, Causal()))).stack.blocks
    assert [block.attention.pattern for block in blocks] == [*[Window(4)] * 5, Causal(), Window(4)]


def test_positions_are_not_held_in_bf16():
    rotated = Rope().rotate(jnp.array([1, 0], jnp.bfloat16).reshape(1, 1, 1, 2), jnp.array([[15_962]]))
    assert float(rotated[0, 0, 0, 0]) == pytest.approx(-0.908, abs=0.004)
    assert Sinusoidal().table(jnp.array(15_962), 2)[1] == pytest.approx(-0.908, abs=1e-3)


def test_alibi_slopes_are_the_papers():
    slopes = -AlibiScores(12)(0.0, np.arange(12), 5, 4)
    np.testing.assert_allclose(slopes, 2.0 ** -np.array([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]), rtol=1e-6)


def test_rope_scalings_keep_fast_channels_and_slow_the_slow_ones():
    plain = Rope().frequencies(128)
    turns = 4096 * plain / (2 * np.pi)
    np.testing.assert_allclose(Rope(scaling=attnlab.LinearScaling(4)).frequencies(128), plain / 4)
    llama = Rope(scaling=attnlab.Llama3Scaling(4, 4096)).frequencies(128) / plain
    np.testing.assert_allclose(llama, np.interp(turns, [1, 4], [0.25, 1]))
    yarn = Rope(scaling=attnlab.YarnScaling(4, 4096))
    last_fast, first_slow = (turns > 32).sum() - 1, (turns > 1).sum()
    np.testing.assert_allclose(
        yarn.frequencies(128) / plain, np.interp(np.arange(64), [last_fast, first_slow], [1, 0.25])
    )
    assert yarn.rotate(jnp.ones((1, 1, 1, 128)), jnp.zeros((1, 1), int))[0, 0, 0, 0] == pytest.approx(1.1386, abs=1e-4)


def test_indices_out_of_range_are_errors_and_never_clamped():
    model = randomised(small(positions=Learned(), layers=1))
    with pytest.raises(InputError, match="length of 25 is unsupported"):
        logits_of(model, np.zeros((1, 25), int))
    for bad in (20, -1):
        with pytest.raises(InputError, match="vocabulary has 20"):
            model(np.array([[1, bad]]))
        assert np.isnan(logits_of(model, np.array([[1, bad]]))[0, 1]).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"attention": Linformer(2, chunk=4, window=4)},
        pytest.param({"shape": "encoder", "attention": Linformer(3, causal=False)}, marks=pytest.mark.thorough),
        pytest.param({"shape": "encoder", "attention": Perceiver(3), "layers": 3}, marks=pytest.mark.thorough),
    ],
    ids=["linformer", "linformer-encoder", "perceiver-io"],
)
def test_what_padding_holds_changes_no_output(settings):
    model, ids = randomised(small(**{"layers": 1} | settings)), np.repeat([[1, 2, 0]], [9, 5, 5], axis=1)
    read = jax.jit(lambda x: model.transform(x, attnlab.Context.of(19, ids), None).hidden[:, :14])
    x = np.random.default_rng(0).standard_normal((1, 19, 16), np.float32)
    np.testing.assert_array_equal(read(np.where(ids[..., None] == 0, np.nan, x)), read(x))
    embed = model.vocabulary.embed
    for each in (embed, jax.jit(embed)):
        np.testing.assert_array_equal(each(np.where(ids == 0, -100, TOKENS), ids), embed(TOKENS, ids))


def test_a_model_tells_segment_ids_apart_by_all_their_bits():
    model, ids = randomised(small(shape="encoder_decoder", layers=1)), np.repeat([[2**32, 2**33, 0]], [9, 5, 5], axis=1)
    options = {"source": TOKENS[:, :5], "source_segment_ids": np.array([[2**33, 2**33, 2**32, 2**32, 2**32]])}
    visible = jax.jit(lambda: model.read(TOKENS, ids, **options).stats["cross_0"].visible)()
    np.testing.assert_array_equal(visible, np.repeat([[3, 2, 0]], [9, 5, 5], axis=1))


@pytest.mark.parametrize(
    ("shape", "arguments", "options", "message"),
    [
        ("decoder", [TOKENS], {"attention_mask": TOKENS}, "no option 'attention_mask'. Give padding"),
        ("decoder", [TOKENS], {"source": TOKENS}, "no option 'source'"),
        ("decoder", [TOKENS / 2], {}, "tokens must be integers"),
        ("decoder", [TOKENS, TOKENS[0]], {}, "segment_ids must be integers of shape"),
        ("encoder_decoder", [TOKENS], {}, "needs source="),
        ("encoder_decoder", [TOKENS], {"source": TOKENS.T}, "a row for each"),
    ],
)
def test_bad_calls_of_a_model_are_refused(shape, arguments, options, message):
    with pytest.raises(InputError, match=message):
        abstract_model(small(shape=shape, layers=1))(*arguments, **options)


def test_too_many_documents_for_the_latents_is_never_silent():
    model = randomised(small(shape="encoder", attention=Perceiver(2), max_documents=2))
    with pytest.raises(InputError, match="holds 3 documents"):
        model(np.array([[1, 2, 3]]), np.array([[1, 2, 3]]))
    assert np.isnan(logits_of(model, np.array([[1, 2, 3]]), np.array([[1, 2, 3]]))).all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attention": Full()}, "see the tokens that it must predict"),
        ({"attention": Strided(4, causal=False)}, "see the tokens"),
        ({"attention": Linformer(causal=False)}, "see the tokens"),
        ({"shape": "encoder", "attention": Window(4)}, "causal=False"),
        ({"shape": "encoder", "attention": Perceiver(4), "positions": Alibi()}, "ALiBi needs distances"),
        ({"shape": "encoder", "attention": Perceiver(4), "layers": 1}, "2 or more"),
        ({"shape": "encoder_decoder", "attention": Perceiver(4)}, "not an encoder-decoder"),
        ({"shape": "encoder_decoder", "encoder_attention": Causal()}, "an encoder needs"),
        ({"attention": (Causal(),) * 3}, "lists 3 layers"),
        ({"attention": (Causal(), Perceiver(4))}, "Model.attention must be"),
        ({"positions": (Rope(), Learned())}, "cannot differ by layer"),
        ({"heads": 3}, "must divide"),
        ({"head_dim": 5}, "must be even"),
        ({"layers": 0}, "at least 1"),
    ],
)
def test_combinations_that_cannot_work_are_refused(settings, reason):
    with pytest.raises(InputError, match=reason):
        small(**settings)
