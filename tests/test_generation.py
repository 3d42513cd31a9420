import collections
import json

import exported
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from small_models import randomised, small

import attnlab
from attnlab import InputError, Learned, Perceiver
from attnlab.attention.cache.layers import CacheSpec
from attnlab.cli.main import main
from attnlab.data.tokenizers import ByteTokenizer
from attnlab.generation import decoding, text
from attnlab.generation.decoding import Decoding, generate_ids
from attnlab.generation.layout import Layout, pad_left
from attnlab.generation.sampling import Sampling
from attnlab.models import cached
from attnlab.models.weights import weights_of

BYTES = ByteTokenizer()
PROMPTS = [np.arange(length) % 7 + 3 for length in (1, 3, 7)]


def new_ids(model, prompts, tokens, settings=None, **options):
    return np.concatenate(list(generate_ids(model, prompts, tokens, settings or Decoding(), **options)), axis=1)


def greedy_without_a_cache(model, prompt, tokens):
    read, ids = jax.jit(lambda model, x: model(x[None])[0]), np.pad(prompt, (0, 24 - len(prompt)))
    for place in range(len(prompt), len(prompt) + tokens):
        ids[place] = read(model, ids)[place - 1].argmax()
    return ids[len(prompt) :][:tokens]


class Smeared(attnlab.Attention):
    """Each value holds some of the one before, which a cache of keys and values knows nothing of."""

    def mix(self, q, k, v, context):
        before = jnp.where(context.positions[..., None, None] > 0, jnp.roll(v, 1, axis=1), 0)
        return super().mix(q, k, v + 3 * before, context)


class Doubled(attnlab.Attention):
    cacheable = True

    def mix(self, q, k, v, context):
        return self.attend(q, k, 2 * v, attnlab.Strided(3), context)


class AttendsTwice(attnlab.Attention):
    cacheable = True

    def mix(self, q, k, v, context):
        return super().mix(q, k, super().mix(q, k, v, context)[0], context)


@pytest.mark.parametrize("attention", [None, Smeared, Doubled], ids=["dense", "uncached layer", "cached layer"])
def test_a_batch_of_unequal_prompts_gives_each_its_own_greedy_text(attention):
    model = randomised(small(attention=attention, positions=Learned(), layers=1, tie_embeddings=False))
    assert cached.has_cache(model) == (attention is not Smeared)
    expected = [greedy_without_a_cache(model, prompt, 17) for prompt in PROMPTS]
    assert len(np.unique(expected)) > 2
    np.testing.assert_array_equal(new_ids(model, PROMPTS, 17), expected)
    np.testing.assert_array_equal(new_ids(model, PROMPTS, 17, burst=3), expected)


def test_perceiver_reads_its_prompt_again_when_its_latents_are_full():
    model = randomised(small(attention=Perceiver(6), tie_embeddings=False))
    [_, _, generated] = new_ids(model, PROMPTS, 9)
    read, ids = jax.jit(lambda model, x, first: model(x[None], first_latent=first)[0], static_argnums=2), PROMPTS[2]
    ids = np.append(ids, generated)
    for done in (0, 4):  # three latents for the prompt, and three for new tokens
        np.testing.assert_array_equal(
            read(model, ids[: 10 + done], 4 + done)[2:].argmax(-1), generated[done : done + 4]
        )


def test_long_prompts_are_read_in_chunks():
    model, prompt = randomised(small(layers=1)), np.random.default_rng(0).integers(20, size=2100)
    assert Layout.of(model, [2100], 1).prefill_chunks == 3
    assert new_ids(model, [prompt], 1)[0, 0] == jax.jit(lambda model: model(prompt[None]))(model)[0, -1].argmax()


def test_decoding_updates_the_cache_in_place():
    model = randomised(small(layers=1))
    cache = jax.eval_shape(lambda: cached.new_cache(model, CacheSpec(pad_left(PROMPTS, 8).padding, 2**16)))
    progress = decoding.Progress(np.zeros((3, 4), np.int32), 1, np.ones(3, bool), True, 0)
    weights = weights_of(model)
    compiled = decoding._decode.lower(nnx.graphdef(model), Decoding(), weights, cache, progress, 2).compile()
    sizes, keys = compiled.memory_analysis(), cache.layers[0].rows.k.size * 4
    assert sizes.alias_size_in_bytes >= 2 * keys and sizes.temp_size_in_bytes < keys


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Sampling(0.5), np.square([0.1, 0.4, 0.05, 0.3, 0.15])),
        (Sampling(top_k=2), [0, 0.4, 0, 0.3, 0]),
        (Sampling(top_p=0.75), [0, 0.4, 0, 0.3, 0.15]),
        (Sampling(top_p=0.01), [0, 1, 0, 0, 0]),
        (Sampling(top_k=3, top_p=0.8), [0, 0.4, 0, 0.3, 0]),
        (Sampling(1e-40), [0, 1, 0, 0, 0]),
        (Sampling(0, top_k=3), [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
def test_sampling_follows_its_distribution(sampling, weights):
    keys, expected = jax.random.split(jax.random.key(0), 20_000), np.divide(weights, np.sum(weights))
    drawn = jax.jit(jax.vmap(sampling, (None, 0)))(np.log([0.1, 0.4, 0.05, 0.3, 0.15]), keys)
    shares = np.bincount(drawn, minlength=5) / len(keys)
    np.testing.assert_allclose(shares, expected, atol=0.012)
    assert not shares[expected == 0].any()


@pytest.fixture(scope="module")
def model():
    return exported.model("mistral")


def test_a_seed_fixes_the_text_and_streaming_gives_the_same(model):
    options = {"tokens": 20, "temperature": 2.0}
    first, twin = attnlab.generate(model, BYTES, ["a", "a"], **options)
    pieces = list(attnlab.stream(model, BYTES, "a", **options))
    assert first != twin and "".join(pieces) == first and len(pieces) > 2
    assert attnlab.generate(model, BYTES, "a", seed=1, **options) != first


def test_a_stop_token_ends_its_own_row_and_all_of_them_the_loop(model):
    prompts, sampled = [np.array([1]), np.array([2])], Decoding(Sampling(2.0))
    free = new_ids(model, prompts, 20, sampled)
    stops = int(free[0, 2]), int(free[1, 6])
    assert collections.Counter(free[:, :7].ravel()).most_common(1)[0][1] == 1
    np.testing.assert_array_equal(new_ids(model, prompts, 20, Decoding(Sampling(2.0), stops)), free[:, :7])
    texts = attnlab.generate(model, BYTES, prompts, 20, temperature=2.0, stop=stops)
    assert texts == [BYTES.decode(free[0, :2]), BYTES.decode(free[1, :6])]


@pytest.mark.parametrize("seed", range(30))
def test_text_is_the_same_however_its_tokens_arrive(seed):
    rng = np.random.default_rng(seed)
    whole, stops = "".join(rng.choice(list("ab日é\n"), 40)), ["a日", "bb\n"][: seed % 3]
    row = text._Detokenizer(BYTES, BYTES.encode("日本"), (256,), stops)
    bursts = np.split(BYTES.encode(whole), np.sort(rng.integers(60, size=30)))
    found = "".join([*(row.add(each.tolist()) for each in bursts), row.add([], last=True)])
    assert found == whole[: min((whole.find(each) for each in stops if each in whole), default=None)]


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"positions": Learned()}, {"tokens": 22}, "leaves room for 21 new ones, not 22"),
        ({}, {"tokens": 2**25}, "generation ends at 16,777,216"),
        ({}, {"tokens": 0}, "1 or more tokens"),
        ({}, {"top_p": 1.5}, "top-p"),
        ({}, {"temperature": float("nan")}, "temperature"),
        ({}, {"cache": "fp9"}, "Did you mean fp8"),
        ({"attention": Smeared}, {"cache": "fp8"}, "needs every layer and position encoding to set cacheable"),
        ({"attention": AttendsTwice}, {}, "must call self.attend once, and it does so 2 times"),
        ({}, {"prompts": [[300]]}, "vocabulary has 257"),
        ({"attention": attnlab.TopK(2)}, {"cache": "host"}, "a block at a time"),
        ({"attention": attnlab.Prefix(9)}, {}, "fill the model's Prefix"),
        ({"shape": "encoder"}, {}, "An encoder"),
    ],
)
def test_what_cannot_be_generated_is_refused(settings, arguments, cause):
    with pytest.raises(InputError, match=cause):
        attnlab.generate(
            randomised(small(vocab_size=257, layers=1, **settings)), BYTES, **{"prompts": "abc"} | arguments
        )


def test_a_nan_among_the_logits_is_refused_and_never_chosen():
    progress = decoding.Progress(np.zeros((1, 4), np.int32), 0, np.ones(1, bool), True, 0)
    choose = jax.jit(decoding._choose_token, static_argnums=0)
    assert [choose(Decoding(), np.array([[1, x, 2]]), progress).is_finite for x in (0, np.nan)] == [True, False]


def test_the_command_takes_a_batch_and_a_file(model, tmp_path, capsys):
    attnlab.export(model, BYTES, tmp_path / "model")
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfb\r\nc")
    flags = ["--prompt=a", f"--prompt-file={tmp_path / 'prompt.txt'}", "--tokens=20", "--temperature=2", "--json"]
    assert main(["generate", f"--model={tmp_path / 'model'}", *flags]) == 0
    texts = attnlab.generate(model, BYTES, ["a", "b\nc"], 20, temperature=2.0)
    assert json.loads(capsys.readouterr().out) == [
        {"prompt": "a", "text": texts[0]},
        {"prompt": "b\nc", "text": texts[1]},
    ]
