"""A tokenizer and a config on their way through import, a run and export, against answers that transformers gave."""

import dataclasses
import json
import shutil

import httpx2
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from exported_bases import BASES, NAMES, ROUTES, digest, model_and_tokenizer
from runs import losses, make_project, train
from small_models import randomised, small

import attnlab
from attnlab import InputError, Rope, Window, YarnScaling
from attnlab.cli.main import main
from attnlab.data.loading import Objective, load_whole
from attnlab.data.tokenizers import load_tokenizer
from attnlab.storage.hugging_face.reading_config import read_config
from attnlab.storage.hugging_face.writing_config import write_config_over
from attnlab.storage.runs import open_model

ANSWERS = json.loads((BASES.parent / "tokenizers.json").read_text())
CONFIGS = json.loads((BASES.parent / "configs.json").read_text())
PROMPTS = ANSWERS["PROMPTS"]
FIRST, SECOND = "a" * 40, "b" * 40  # commits


def read(path):
    return json.loads(path.read_bytes())


def edit(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def hub_cache(folder, monkeypatch):
    """The Hub's own client reads this cache, as it does offline. Gives the folder of the model's branches."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder))
    cache = folder / "models--owner--model"
    shutil.copytree(BASES / "no_bos", cache / "snapshots" / FIRST)
    shutil.copytree(BASES / "older", cache / "snapshots" / SECOND)
    (cache / "refs").mkdir()
    for branch in ("main", "v1.0"):
        (cache / "refs" / branch).write_text(FIRST)
    return cache / "refs"


def request_of(model, tokenizer, monkeypatch):
    """The ids of the prompts and the stop ids with which `generate` would call the decoding loop."""
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr("attnlab.generation.text.generate_ids", lambda *given, **_: seen.extend(given) or [])
        attnlab.generate(model, tokenizer, PROMPTS)
    return [ids.tolist() for ids in seen[1]], set(seen[3].stop_ids)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", NAMES)
def test_transformers_found_the_whole_tokenizer_in_this_very_export(name, route, tmp_path, monkeypatch):
    base, export = ANSWERS[name], ANSWERS[f"{name}-{route}"]
    model, tokenizer = model_and_tokenizer(name, route, tmp_path)
    attnlab.export(model, tokenizer, tmp_path / "out")
    assert read(tmp_path / "out/config.json") == read(BASES / name / "config.json") | {"dtype": "float32"}
    assert digest(tmp_path / "out") == export["digest"]
    assert (export["kept"], export["temperature"]) == (base["kept"], base["temperature"])
    assert tokenizer.pieces([tokenizer.end_id]) == [base["kept"]["special_tokens"]["eos_token"]]

    again = attnlab.load(tmp_path / "out")
    assert again[1].fingerprint == tokenizer.fingerprint
    # attnlab never puts EOS after a prompt, and an export that comes from no run leaves its template as it was.
    prompts = [ids[:-1] if (name, route) == ("adds_eos", "imported") else ids for ids in export["prompts"]]
    expected = prompts, set(export["kept"]["stop_ids"])
    assert request_of(model, tokenizer, monkeypatch) == request_of(*again, monkeypatch) == expected
    if route == "scratch":
        assert all(ids[0] == tokenizer.start_id for ids in prompts)
    elif name != "adds_eos":
        assert prompts == base["prompts"]


@pytest.mark.parametrize(
    "name", [name if name == "older" else pytest.param(name, marks=pytest.mark.thorough) for name in NAMES]
)
def test_a_run_writes_the_text_that_transformers_wrote_from_its_export(name, tmp_path):
    for route in ("tuned", "scratch"):
        texts = attnlab.generate(*model_and_tokenizer(name, route, tmp_path), PROMPTS, 24)
        assert texts == ANSWERS[f"{name}-{route}"]["texts"]


@pytest.mark.usefixtures("without_plots")
def test_a_lora_run_and_its_export_keep_the_ways_of_their_base(tmp_path, monkeypatch):
    """The base is on the Hub, whose `main` moves to another model and tokenizer in the middle of the run."""
    branches = hub_cache(tmp_path / "hub", monkeypatch)
    flags = ["--config=configs/lora.gin", make_project(tmp_path)[1], "--model=owner/model"]
    bindings = "STEPS=2", "CHECKPOINT_EVERY=1", "LOG_EVERY=1", "SEQ_LEN=96", "BATCH_SIZE=1", "MESH={'data': 1}"
    assert train(flags, tmp_path / "run", *bindings) == 0
    uninterrupted = losses(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/2")
    (branches / "main").write_text(SECOND)
    assert train(flags, tmp_path / "run", *bindings) == 0 and losses(tmp_path / "run") == uninterrupted
    assert main(["export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"]) == 0
    for name in ("run", "out"):
        assert request_of(*attnlab.load(tmp_path / name), monkeypatch) == (ANSWERS["no_bos"]["prompts"], {2})
    for name in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (BASES / "no_bos" / name).read_bytes()
    assert read(tmp_path / "out/config.json")["max_position_embeddings"] == 96


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_every_file_of_its_base(name, tmp_path):
    attnlab.export(*attnlab.load(BASES / name), tmp_path)
    for path in (BASES / name).rglob("*.j*"):
        copy = tmp_path / path.relative_to(BASES / name)
        if path.name == "tokenizer_config.json":
            assert read(copy) == read(path) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        elif path.name != "config.json":
            assert copy.read_bytes() == path.read_bytes()


def test_the_tokenizer_of_a_format_1_run_keeps_its_prompts_and_stops(tmp_path, monkeypatch):
    shutil.copy(BASES / "no_bos/tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"bos_token_id": 1, "eos_token_id": [2, 1]}))
    model, tokenizer = attnlab.load(BASES / "no_bos")[0], load_tokenizer(str(tmp_path))
    expected = [[1, *ids] for ids in ANSWERS["no_bos"]["prompts"]], {1, 2}
    assert request_of(model, tokenizer, monkeypatch) == expected
    attnlab.export(model, tokenizer, tmp_path / "out")
    assert request_of(*attnlab.load(tmp_path / "out"), monkeypatch) == expected


def test_a_run_that_ends_documents_with_the_start_token_stops_there_after_export(tmp_path):
    model, base = attnlab.load(BASES / "several_eos")
    base.for_run(True, base.start_id, 32).save(tmp_path / "tokenizer")
    attnlab.export(model, load_tokenizer(str(tmp_path / "tokenizer")), tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json")["eos_token_id"] == [2, 3, 1]


def test_another_model_takes_only_the_token_ids_of_its_tokenizers_model(tmp_path):
    attnlab.export(randomised(small(vocab_size=264)), load_tokenizer(str(BASES / "several_eos")), tmp_path)
    ids = {"bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": 0}
    assert read(tmp_path / "generation_config.json") == ids
    assert read(tmp_path / "config.json").items() >= (ids | {"hidden_size": 16, "max_position_embeddings": 24}).items()


def test_a_longer_context_is_exported(tmp_path):
    yarn = ["--set=Rope.scaling=@YarnScaling()", "--set=YarnScaling.factor=4", "--set=YarnScaling.original_length=64"]
    assert main(["export", f"--model={BASES / 'no_bos'}", *yarn, f"--out={tmp_path / 'yarn'}"]) == 0
    config = read(tmp_path / "yarn/config.json")
    assert config["max_position_embeddings"] == 256 and config["pad_token_id"] == 0
    assert read_config(config).positions == Rope(scaling=YarnScaling(4, 64))
    assert read(tmp_path / "yarn/tokenizer_config.json")["model_max_length"] == 256

    model, base = attnlab.load(BASES / "no_bos")
    attnlab.export(model, base.for_run(False, base.end_id, 100), tmp_path / "tuned")
    assert read(tmp_path / "tuned/config.json")["max_position_embeddings"] == 100


def test_no_code_is_copied_or_named(tmp_path, caplog):
    folder = shutil.copytree(BASES / "no_bos", tmp_path / "base")
    (folder / "theirs.py").write_text("raise SystemExit")
    for name in ("config.json", "tokenizer_config.json"):
        edit(folder / name, auto_map={"AutoModel": "theirs.Model"})
    attnlab.export(*attnlab.load(folder), tmp_path / "out")
    assert "sets auto_map" in caplog.text
    assert not any(b"theirs" in path.name.encode() + path.read_bytes() for path in (tmp_path / "out").iterdir())


def config_of(family):
    return read(BASES.parent / family / "config.json")


@pytest.mark.parametrize("family", CONFIGS["ignored"])
def test_what_transformers_ignored_changes_nothing(family):
    for name, value in CONFIGS["ignored"][family].items():
        assert read_config(config_of(family) | {name: value}) == read_config(config_of(family)), name


def test_every_form_of_rope_has_the_frequencies_that_transformers_gave_it():
    for case in CONFIGS["ropes"]:
        rope = read_config(config_of(case["family"]) | case["changes"]).positions
        np.testing.assert_allclose(rope.frequencies(8), case["frequencies"], rtol=1e-5, err_msg=str(case))
        unrotated = rope.rotate(np.ones((1, 1, 1, 8), np.float32), np.zeros((1, 1), np.int32))
        np.testing.assert_allclose(unrotated, case["gain"], rtol=1e-6, err_msg=str(case))


def test_a_changed_model_is_read_back_from_its_bases_config():
    for case in CONFIGS["ropes"]:
        settings = config_of(case["family"]) | case["changes"]
        base = read_config(settings)
        window = None if base.attention or base.bias == "attention" else Window(5)
        for changes in ({"positions": Rope(99)}, {"attention": window}, {"norm_epsilon": 0.5}):
            changed = dataclasses.replace(base, **changes)
            written = write_config_over(changed, base, settings)
            assert read_config(written) == changed and written["model_type"] == case["family"]


def test_of_two_tied_tensors_either_may_be_stored_and_other_heads_are_left(tmp_path):
    folder = shutil.copytree(BASES.parent / "qwen2", tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    table = tensors.pop("model.embed_tokens.weight")
    tensors |= {"lm_head.weight": table, "v_head.summary.weight": table[:1]}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    np.testing.assert_array_equal(open_model(folder).weights()["vocabulary"]["embedding"], table)


def test_a_hub_model_stays_at_the_commit_that_was_opened(tmp_path, monkeypatch):
    branches = hub_cache(tmp_path, monkeypatch)
    opened = open_model("owner/model")
    (branches / "main").write_text(SECOND)
    fingerprint = load_tokenizer(str(BASES / "no_bos")).fingerprint
    pinned = [open_model(f"owner/model@{FIRST}"), open_model("owner/model@v1.0"), open_model("owner/model@main", FIRST)]
    for stored in (opened, *pinned):
        assert stored.tokenizer().fingerprint == fingerprint
        assert len(stored.weights()["vocabulary"]["embedding"]) == 264
        assert (stored.revision(), stored.tokenizer_name()) == (FIRST, f"owner/model@{FIRST}")
    assert load_tokenizer("owner/model@v1.0").fingerprint == fingerprint
    assert load_tokenizer("owner/model").name == f"owner/model@{SECOND}"


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, "GatedRepo", "is gated.*hf auth login"),
        (401, "RepoNotFound", "private, log in"),
        (404, "RevisionNotFound", "no branch, tag or commit named v2"),
    ],
)
def test_the_hubs_refusals_come_with_their_remedy(status, code, advice, monkeypatch):
    request = httpx2.Request("GET", "https://hub.invalid/owner/model/resolve/v2/config.json")  # it is never sent
    response = httpx2.Response(status, headers={"X-Error-Code": code}, request=request)
    refuse = huggingface_hub.utils.hf_raise_for_status
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: refuse(response))
    for name in ("owner/model", "owner/model@v2")[code == "RevisionNotFound" :]:
        with pytest.raises(InputError, match=advice):
            attnlab.load(name)


@pytest.fixture
def short_table(tmp_path):
    """A model whose tokenizer has one token more than its embedding table."""
    folder = shutil.copytree(BASES / "no_bos", tmp_path / "model")
    definition = read(folder / "tokenizer.json")
    added = definition["added_tokens"][-1] | {"id": 264, "content": "<late>"}
    edit(folder / "tokenizer.json", added_tokens=[*definition["added_tokens"], added])
    return folder


@pytest.mark.parametrize("command", ["eval", "generate", "view"])
def test_a_token_past_the_embedding_table_is_named(command, short_table, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("the end, " * 9 + "<late> the")
    flags = {
        "eval": [f"--data={tmp_path / 'text.txt'}"],
        "generate": ["--prompt=a <late>"],
        "view": ["--text=a <late>", f"--out={tmp_path / 'page.html'}"],
    }
    assert main([command, f"--model={short_table}", *flags[command]]) == 1
    assert "'<late>', whose id is 264" in " ".join(capsys.readouterr().err.split())


def test_a_text_without_that_token_is_read(short_table, tmp_path, monkeypatch):
    model, tokenizer = attnlab.load(short_table)
    (tmp_path / "text.txt").write_text("the end")
    text = load_whole(attnlab.Data(str(tmp_path / "text.txt")), model.config, tokenizer)
    assert len(Objective(8).rows(text, model.config, tokenizer)) == 1
    assert request_of(model, tokenizer, monkeypatch)[0] == ANSWERS["no_bos"]["prompts"]
