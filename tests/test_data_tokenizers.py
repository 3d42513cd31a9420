import json
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from exported_bases import BASES
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import small
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import attnlab
from attnlab import Passkey
from attnlab.data import tokenizers as module
from attnlab.data.tokenizers import load_tokenizer
from attnlab.errors import InputError

WORDS = ["the", "whale", "whales", "naïve", "日本語", "。", " ", " ", "  ", "\n", "\n\n", "1234", "it's", "<", "/s>"]
KINDS = ["byte_level", "prefixed", "unigram"]


def prose(words, seed=0):
    return "".join(np.random.default_rng(seed).choice(WORDS, words))


def train(kind, special=("</s>",)):
    """Tiny tokenizers of the kinds of GPT-2, Llama 2 and T5."""
    options = {"vocab_size": 300, "special_tokens": list(special), "show_progress": False}
    backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "byte_level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    backend.train_from_iterator([prose(2000)], trainer(**options))
    if kind == "prefixed":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


def load(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(str(folder))


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.text())
def test_bytes_are_utf8(text):
    tokenizer = load_tokenizer("bytes")
    assert tokenizer.encode(text).tolist() == list(text.encode())
    assert tokenizer.decode([256, *text.encode()]) == text


def test_byte_pieces():
    assert load_tokenizer("bytes").pieces([256, 97, 0xC3]) == ["<|start|>", "a", "<C3>"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_has_the_tokens_of_one_library_call(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "SECTION", 600)
    backend = train(kind)
    tokenizer = load(backend, tmp_path)
    text = (prose(6000, seed=1) + "日本語。" * 600).replace("</s>", "")
    truth = backend.encode(text, add_special_tokens=False).ids
    assert tokenizer.encode(text).tolist() == truth
    chunks = (text[start : start + 777] for start in range(0, len(text), 777))
    assert np.concatenate(list(tokenizer.encode_stream(chunks))).tolist() == truth


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_special_token_stays_text(kind, tmp_path):
    tokenizer = load(train(kind), tmp_path)
    ids = tokenizer.encode("the </s> whale")
    assert tokenizer.start_id not in ids
    assert tokenizer.decode([tokenizer.start_id, *ids]).strip() == "the </s> whale"
    assert "".join(tokenizer.pieces(ids)).strip() == "the </s> whale"


def test_stored_truncation_padding_dropout_and_templates_are_off(tmp_path):
    backend = train("byte_level")
    text = "the whale " * 20
    truth = backend.encode(text).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=500)
    backend.model.dropout = 0.9
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 0)])
    assert load(backend, tmp_path).encode(text).tolist() == truth


@pytest.mark.parametrize(
    ("special", "file", "content", "start"),
    [
        (["[PAD]", "</s>", "<s>"], None, None, "<s>"),
        (["[PAD]", "[CLS]"], None, None, "[CLS]"),
        (["[E]", "[B]"], "tokenizer_config.json", {"eos_token": "[E]", "bos_token": {"content": "[B]"}}, "[B]"),
        (["[P]", "[E]"], "special_tokens_map.json", {"bos_token": None, "eos_token": "[E]"}, "[E]"),
        (["[P]", "[B]"], "config.json", {"bos_token_id": 1}, "[B]"),
        ([], None, None, "<|start|>"),
    ],
)
def test_the_start_token_is_found_and_survives_saving(special, file, content, start, tmp_path):
    if file:
        (tmp_path / file).write_text(json.dumps(content))
    backend = train("byte_level", special)
    tokenizer = load(backend, tmp_path)
    assert tokenizer.start_id == (special.index(start) if special else backend.get_vocab_size())
    assert tokenizer.vocab_size == backend.get_vocab_size() + (not special)
    assert tokenizer.pieces([tokenizer.start_id]) == [start]
    tokenizer.save(tmp_path / "saved")
    for name in ("saved", "saved/tokenizer.json"):
        again = load_tokenizer(str(tmp_path / name))
        assert (again.fingerprint, again.start_id) == (tokenizer.fingerprint, tokenizer.start_id)


def test_a_hub_name_is_downloaded(tmp_path, monkeypatch):
    local = load(train("byte_level"), tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"owner/model": str(tmp_path)}[name])
    assert load_tokenizer("owner/model").fingerprint == local.fingerprint
    with pytest.raises(InputError, match="owner/other does not exist, and the Hub"):
        load_tokenizer("owner/other")


def test_bad_tokenizers_are_named(tmp_path):
    with pytest.raises(InputError, match="byte does not exist"):
        load_tokenizer("byte")
    with pytest.raises(InputError, match=r"tokenizer\.json.*No such file"):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(InputError, match=r"Cannot read .*tokenizer\.json"):
        load_tokenizer(str(tmp_path))


def test_saving_replaces_the_tokenizer_that_a_folder_held(tmp_path):
    load_tokenizer(str(BASES / "several_eos")).save(tmp_path / "saved")
    (tmp_path / "config.json").write_text('{"password": "another program\'s"}')
    bare = load(train("byte_level"), tmp_path)
    bare.save(tmp_path / "saved")
    again = load_tokenizer(str(tmp_path / "saved"))
    assert (again.fingerprint, again.stop_ids) == (bare.fingerprint, (0,))
    assert not any(b"password" in path.read_bytes() or ".jinja" in path.name for path in tmp_path.glob("saved/**/*.*"))


@pytest.mark.parametrize("name", ["bytes", BASES / "no_bos", BASES / "older"], ids=["bytes", "byte_level", "fallback"])
def test_a_lossless_tokenizer_accounts_for_every_byte(name):
    tokenizer = load_tokenizer(str(name))
    added_space = name == BASES / "older"
    for seed in range(20):
        text = prose(30, seed) + "鬱 Ö"
        assert tokenizer.lost_share(text) == 0
        assert tokenizer.byte_lengths[tokenizer.encode(text)].sum() == len(text.encode()) + added_space
    assert tokenizer.byte_lengths[[tokenizer.start_id, tokenizer.end_id]].tolist() == [0, 0]


def test_lost_text_is_measured_in_bytes(tmp_path):
    tokenizer = load(train("prefixed"), tmp_path)
    assert tokenizer.lost_share(" the whale") == tokenizer.lost_share("") == 0
    assert tokenizer.lost_share("the Ä whale") == 2 / 12
    with pytest.raises(InputError, match="digits of a pass key"):
        Passkey().example(np.random.default_rng(0), tokenizer)


def streamed(tokenizer, prompt, bursts, monkeypatch):
    """The pieces of text when the model writes these bursts of tokens."""
    monkeypatch.setattr("attnlab.generation.text.generate_ids", lambda *_, **__: (each[None] for each in bursts))
    return list(attnlab.stream(SimpleNamespace(config=small(vocab_size=300)), tokenizer, prompt))


@pytest.mark.parametrize("prompt", ["the", "日本語"])
@pytest.mark.parametrize("burst", [1, 2, 4, 5])
def test_characters_that_fall_back_to_bytes_are_streamed_whole(prompt, burst, monkeypatch):
    tokenizer = load_tokenizer(str(BASES / "older"))
    ids = tokenizer.encode(f"{prompt}鬱蒼한あ the 鬱")[len(tokenizer.encode(prompt)) :]
    pieces = streamed(tokenizer, prompt, np.split(ids, range(burst, len(ids), burst)), monkeypatch)
    assert "".join(pieces) == "鬱蒼한あ the 鬱"


@pytest.mark.parametrize("name", ["no_bos", "older"])
def test_any_tokens_stream_as_the_library_decodes_them(name, monkeypatch):
    tokenizer, library = load_tokenizer(str(BASES / name)), Tokenizer.from_file(str(BASES / name / "tokenizer.json"))
    usual = [library.encode(text, add_special_tokens=False).ids for text in ("the", " ", "鬱蒼", "é", "<|eot|>", "😀")]
    for seed in range(200):
        rng = np.random.default_rng(seed)
        ids = np.concatenate([usual[index] for index in rng.integers(len(usual), size=8)])
        ids = np.where(rng.random(len(ids)) < 0.1, rng.integers(3, 260, len(ids)), ids)[: rng.integers(1, 30)]
        prompt = ["", "the"][seed % 2]
        found = "".join(streamed(tokenizer, prompt, np.split(ids, np.sort(rng.integers(30, size=9))), monkeypatch))
        assert prompt + found == library.decode([*tokenizer.encode(prompt), *ids])
