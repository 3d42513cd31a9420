"""Import and export, against answers that transformers gave."""

import dataclasses
import functools
import hashlib
import json
import shutil
from unittest import mock

import exported
import jax
import numpy as np
import pytest
import safetensors.numpy
from runs import ROOT
from small_models import small

import attnlab
from attnlab import InputError, Window
from attnlab.cli.config import Config, read_configs
from attnlab.cli.main import main
from attnlab.data.tokenizers import ByteTokenizer, load_tokenizer
from attnlab.generation.decoding import Decoding, generate_ids
from attnlab.models.layers import logits
from attnlab.storage.hugging_face.writing_config import write_config
from attnlab.storage.runs import open_model

ANSWERS = ROOT / "tests/transformers_answers"
FAMILIES = ["gpt2", "llama", "mistral", "qwen2"]


def assert_gives(model, answers):
    output = jax.jit(lambda model: model.read(answers["ids"][None]))(model)
    ours = np.asarray(logits(output.hidden[0], model.vocabulary.output_table))
    np.testing.assert_allclose(np.take_along_axis(ours, answers["columns"], 1), answers["logits"], atol=1e-3, rtol=0)
    entropy = [each.entropy[0].mean(-1) for each in output.stats.values()]
    np.testing.assert_allclose(entropy, answers["entropy"], atol=0.01, rtol=0)


def thorough(*values):
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models_that_transformers_wrote(family):
    assert_gives(open_model(ANSWERS / family).model(), np.load(ANSWERS / f"{family}.npz"))


@pytest.mark.parametrize("family", ["gpt2", "qwen2", *thorough("llama", "mistral")])
def test_random_models_continue_a_prompt_as_in_transformers(family):
    model, answers = open_model(ANSWERS / family).model(), np.load(ANSWERS / f"{family}.npz")
    greedy = np.concatenate(list(generate_ids(model, [answers["prompt"]], 24, Decoding())), axis=1)
    np.testing.assert_array_equal(greedy[0], answers["greedy"])


def from_the_hub(load, name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    try:
        return load(name)
    except InputError as error:
        if "the Hub gave no model" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")


@pytest.mark.parametrize("name", ["openai-community/gpt2", *thorough("HuggingFaceTB/SmolLM2-135M")])
def test_real_models(name, monkeypatch):
    model, tokenizer = from_the_hub(attnlab.load, name, monkeypatch)
    answers = np.load(ANSWERS / f"{name.partition('/')[2]}-hub.npz")
    np.testing.assert_array_equal(tokenizer.encode(str(answers["text"])), answers["ids"])
    assert_gives(model, answers)


@pytest.mark.parametrize("name", thorough("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"))
def test_real_models_continue_a_prompt_as_in_transformers(name, monkeypatch):
    model, tokenizer = from_the_hub(attnlab.load, name, monkeypatch)
    answers = np.load(ANSWERS / f"{name.partition('/')[2]}-hub.npz")
    assert attnlab.generate(model, tokenizer, str(answers["prompt_text"]), 24) == answers["greedy_text"]


def test_the_tokenizer_for_wmt14_loses_no_german(monkeypatch):
    name = Config(read_configs(["configs/wmt14.gin"])).experiment().data.tokenizer
    tokenizer, text = from_the_hub(load_tokenizer, name, monkeypatch), "Die Änderung in Österreich: „Übergröße“, 5 €"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("family", exported.SETTINGS)
def test_transformers_gave_our_logits_from_this_very_export(family, tmp_path):
    model, answers = exported.model(family), np.load(ANSWERS / f"exported-{family}.npz")
    attnlab.export(model, ByteTokenizer(), tmp_path)
    config, file = json.loads((tmp_path / "config.json").read_text()), (tmp_path / "model.safetensors").read_bytes()
    assert config == json.loads(str(answers["config"])) and config["model_type"] == family
    assert hashlib.sha256(file[: 8 + int.from_bytes(file[:8], "little")]).hexdigest() == answers["tensors"]
    assert_gives(model, answers)
    again, tokenizer = attnlab.load(tmp_path)
    assert_gives(again, answers)
    text = str(answers["text"])
    assert [256, *text.encode()] == [tokenizer.start_id, *tokenizer.encode(text)] == answers["ids"].tolist()
    assert tokenizer.decode(answers["ids"]) == text == answers["decoded"] and tokenizer.opens_prompts


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attention": attnlab.Strided(4)}, "not Strided"),
        ({"attention": Window(4, sinks=1)}, "without sinks"),
        ({"attention": (Window(4), Window(5))}, "one size"),
        ({"attention": Window(4), "bias": True}, "no biases"),
        ({"positions": attnlab.Alibi()}, "not Alibi"),
        ({"positions": attnlab.Learned()}, "only GPT-2"),
        ({"norm": "layer"}, "RMSNorm"),
        ({"norm_first": False}, "before each residual"),
        ({"shape": "encoder"}, "decoders"),
    ],
)
def test_an_export_says_why_there_is_no_such_form(settings, reason):
    with pytest.raises(InputError, match=reason):
        write_config(small(**settings))


def subclass(base):
    """It has the same settings as its base, but attnlab cannot know that it computes the same."""
    return type(f"My{base.__name__}", (base,), {})


@dataclasses.dataclass(frozen=True)
class MyBuckets(attnlab.PositionSpec):
    edges: list  # a list makes it unhashable


GPT2_BLOCK = {"norm": "layer", "activation": "gelu", "bias": True}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"attention": subclass(attnlab.Attention)}, "MyAttention"),
        ({"attention": (attnlab.Causal(), functools.partial(subclass(attnlab.Mixer)))}, "MyMixer"),
        ({"attention": subclass(attnlab.Causal)()}, "MyCausal"),
        ({"attention": subclass(Window)(4)}, "MyWindow"),
        ({"positions": subclass(attnlab.PositionEncoding)}, "MyPositionEncoding"),
        ({"positions": MyBuckets([1, 2])}, "MyBuckets"),
        ({"positions": subclass(attnlab.Rope)()}, "MyRope"),
        ({"positions": (attnlab.Rope(), subclass(attnlab.Rope)())}, "MyRope"),
        ({"positions": subclass(attnlab.Learned)(), **GPT2_BLOCK}, "MyLearned"),
        ({"positions": attnlab.Rope(scaling=subclass(attnlab.RopeScaling)(2))}, "MyRopeScaling"),
        ({"positions": attnlab.Rope(scaling=subclass(attnlab.YarnScaling)(2, 16))}, "MyYarnScaling"),
    ],
)
def test_an_export_refuses_a_users_class_by_name_and_writes_nothing(settings, name, tmp_path):
    model = mock.Mock(config=small(**settings))  # the refusal comes before any weight is read
    with pytest.raises(InputError, match=f"transformers has no .* not .*{name}"):
        attnlab.export(model, ByteTokenizer(), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def changed_copy(family, folder, **changes):
    folder = shutil.copytree(ANSWERS / family, folder / "my model")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt2", {"activation_function": "relu"}, "activation_function is relu"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"tie_word_embeddings": True}, "its own lm_head"),
        ("gpt2", {"n_layer": 1}, "leaves no place"),
        ("gpt2", {"n_layer": 3}, "lacks the tensor h.2"),
        ("gpt2", {"n_inner": 21}, r"calls for floats \[21\]"),
        ("gpt2", {"n_layer": "two"}, "n_layer must be a whole number"),
        ("llama", {"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"attention_chunk_size": 4}, "attention_chunk_size"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_an_error(family, changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_model(changed_copy(family, tmp_path, **changes)).weights()


def test_missing_damaged_and_pickled_weights(tmp_path):
    folder = changed_copy("llama", tmp_path)
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"Cannot read .*{shard.name}"):
        open_model(folder).weights()
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled weights are not read"):
        open_model(folder).weights()


def test_every_command_takes_a_pretrained_model_with_another_pattern(tmp_path, capsys):
    attnlab.export(exported.model("llama"), ByteTokenizer(), tmp_path / "model")
    (tmp_path / "text.txt").write_text("abcdefgh" * 6)
    model, data = f"--model={tmp_path / 'model'}", f"--data={tmp_path / 'text.txt'}"
    window = ["--set=Model.attention=@Window()", "--set=Window.size=2"]
    assert main(["eval", model, data, *window, "--json", "--batch-size=1"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["tokens"] == 48 and np.max(scores["entropy_bits"]) <= 1
    assert main(["view", model, "--text=abc", *window, f"--out={tmp_path / 'page.html'}"]) == 0
    assert main(["generate", model, "--prompt=abc", "--tokens=5", *window]) == 0
    narrow = attnlab.load(tmp_path / "model", attention=Window(2))
    assert capsys.readouterr().out == f"abc{attnlab.generate(*narrow, 'abc', 5)}\n"

    command = ["export", model, *window, "--set=Rope.base=77", f"--out={tmp_path / 'again'}"]
    assert main(command) == 1 and "no biases" in capsys.readouterr().err and not (tmp_path / "again").exists()
    assert main([each for each in command if each not in window]) == 0
    assert open_model(tmp_path / "again").model_config().positions.base == 77
    tensors = [safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("model", "again")]
    jax.tree.map(np.testing.assert_array_equal, *tensors)
    assert load_tokenizer(str(tmp_path / "again")).stop_ids == (256,)
    assert main(["export", model, f"--out={tmp_path}"]) == 1 and "already holds" in capsys.readouterr().err
