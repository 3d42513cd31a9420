"""Training that starts from a stored model, with and without adapters."""

import dataclasses
import itertools
import json
import shutil
from unittest import mock

import exported
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from runs import evaluate, losses, make_project, metrics, sets, snapshot, train
from small_models import small

import attnlab
from attnlab import InputError, Window
from attnlab.cli.config import Config, read_configs
from attnlab.cli.gin_files import read_flag
from attnlab.data.tokenizers import ByteTokenizer
from attnlab.models.build import abstract_model, count_parameters
from attnlab.models.weights import by_path, weights_of
from attnlab.storage.hugging_face.pretrained import Pretrained
from attnlab.storage.runs import Run
from attnlab.training.base import locate_base

SHORT = "STEPS=4", "SEQ_LEN=32", "LOG_EVERY=1", "MESH={'data': 1}", "Optimizer.warmup_steps=0", "LEARNING_RATE=0.02"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    attnlab.export(exported.model("qwen2"), ByteTokenizer(), folder / "base")
    return folder, [make_project(folder)[1], f"--model={folder / 'base'}"]


@pytest.fixture(scope="module")
def adapted(project):
    folder, flags = project
    before = snapshot(folder / "base")
    assert train(["--config=configs/lora.gin", *flags], folder / "run", *SHORT, "CHECKPOINT_EVERY=2") == 0
    assert snapshot(folder / "base") == before
    return folder / "run"


def test_an_adapter_of_rank_8_on_768_by_64():
    sizes = {"layers": 1, "width": 768, "heads": 12, "kv_heads": 1}
    plain, adapted = (abstract_model(small(lora=each, **sizes)) for each in (None, attnlab.Lora(8, targets=("value",))))
    assert count_parameters(adapted) - count_parameters(plain) == 6656


def test_only_adapters_are_trained_and_saved(project, adapted, capsys):
    base, tuned = (by_path(weights_of(attnlab.load(each)[0])) for each in (project[0] / "base", adapted))
    assert all(np.array_equal(tuned[path], values) for path, values in base.items())
    assert {path[-2:] for path in tuned.keys() - base.keys()} == {
        (p, f"lora_{x}") for p in ("query", "value") for x in "ab"
    }
    for item, copies in (("weights", 1), ("optimizer", 2)):
        saved = ocp.StandardCheckpointer().metadata(adapted / "checkpoints/4" / item).item_metadata
        assert sum(np.prod(each.shape) for each in jax.tree.leaves(saved) if each.shape) == copies * 2 * 2 * 8 * 32
    data = [project[1][0], "--seq-len=32"]
    assert evaluate(capsys, adapted, *data)["loss"] < evaluate(capsys, project[0] / "base", *data)["loss"]


@pytest.mark.usefixtures("without_plots")
def test_it_resumes_exactly_from_its_saved_config_and_reads_its_base_once(adapted, tmp_path):
    run = shutil.copytree(adapted, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    with mock.patch.object(Pretrained, "weights", autospec=True, side_effect=Pretrained.weights) as read:
        assert train([f"--config={run / 'config.gin'}"], run) == 0 and read.call_count == 1
    assert losses(run) == losses(adapted) and Run(run).manifest() == Run(adapted).manifest()


@pytest.mark.usefixtures("without_plots")
def test_a_base_is_known_by_its_weights_wherever_it_lies(project, adapted, tmp_path, capsys):
    run = shutil.copytree(adapted, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    flags = [f"--config={run / 'config.gin'}"]
    base, moved = project[0] / "base", tmp_path / "moved"
    base.rename(moved)
    try:
        assert train(flags, run) == 1 and "If it has moved" in capsys.readouterr().err
        assert train([*flags, f"--model={moved}"], run) == 0 and losses(run) == losses(adapted)
        moved = moved.rename(tmp_path / "moved again")
        assert train([*flags, f"--model={moved}"], run) == 0  # it has finished, and only records the new place
        weights = by_path(Run(run).weights())
    finally:
        shutil.copytree(moved, base)
    np.testing.assert_equal(weights, by_path(Run(adapted).weights()))

    tensors = safetensors.numpy.load_file(moved / "model.safetensors")
    safetensors.numpy.save_file({name: 2 * values for name, values in tensors.items()}, moved / "model.safetensors")
    assert train(flags, run) == 1 and "does not hold those weights" in capsys.readouterr().err
    assert train([*flags, f"--model={base}"], run) == 0


def test_a_hub_base_is_pinned_in_the_saved_config_and_known_by_either_name(project, adapted, tmp_path, monkeypatch):
    commit = "a" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(project[0] / "base", tmp_path / "models--owner--model/snapshots" / commit)
    main_branch = tmp_path / "models--owner--model/refs/main"
    main_branch.parent.mkdir()
    main_branch.write_text(commit)
    config = Config([*read_configs(["configs/lora.gin"]), read_flag("Training.start_from='owner/model'")])
    config.experiment()
    assert f"Training.start_from = 'owner/model@{commit}'" in config.text()

    main_branch.write_text("b" * 40)
    run = Run(shutil.copytree(adapted, tmp_path / "run"))
    manifest = run.manifest()
    for recorded, given in itertools.permutations(["owner/model", f"owner/model@{commit}"]):
        start = manifest["start"] | {"name": recorded, "revision": commit}
        run.manifest_file.write_text(json.dumps(manifest | {"start": start}))
        assert locate_base(given, run, keep_weights=True).revision() == commit


def test_a_changed_or_missing_base_is_an_error(adapted, tmp_path):
    run = Run(shutil.copytree(adapted, tmp_path / "run"))
    for change, cause in (({"fingerprint": "other"}, "have since changed"), ({"name": "/gone"}, "needs /gone")):
        manifest = run.manifest()
        run.manifest_file.write_text(json.dumps(manifest | {"start": manifest["start"] | change}))
        with pytest.raises(InputError, match=cause):
            attnlab.load(run.folder)


@pytest.mark.usefixtures("without_plots")
def test_full_tuning_starts_from_merged_adapters_and_may_add_weights(project, adapted, tmp_path):
    flags = ["--config=configs/finetune.gin", project[1][0], f"--model={adapted}"]
    assert train(flags, tmp_path / "still", *SHORT, "STEPS=1", "LEARNING_RATE=0") == 0
    assert metrics(tmp_path / "still")[0]["validation_loss"] == pytest.approx(
        metrics(adapted)[-1]["validation_loss"], 1e-5
    )
    assert train([*flags, "--config=configs/attention/linformer.gin"], tmp_path / "new", *SHORT, "STEPS=1") == 0
    before, after = (attnlab.load(tmp_path / name)[0] for name in ("still", "new"))
    change = np.abs(after.vocabulary.embedding[...] - before.vocabulary.embedding[...]).max()
    assert change == pytest.approx(0.02, 1e-3) and after.stack.blocks[0].attention.e.shape[0] == 32


def test_a_config_builds_on_the_stored_models_settings(project, monkeypatch):
    def model(*flags):
        statements = [
            *read_configs(["configs/finetune.gin"]),
            *map(read_flag, [f"Training.start_from='{base}'", *flags]),
        ]
        return Config(statements).experiment().model

    base = project[0] / "base"
    stored = dataclasses.replace(attnlab.load(base)[0].config, dtype="auto")  # a run leaves that to its device
    assert model() == stored and model("Window.size=3").attention[0] == Window(3)
    assert model("Llama3Scaling.factor=9").positions.scaling == attnlab.Llama3Scaling(9, 32)
    unlike = small(attention=(Window(2), Window(3), Window(2)), layers=3)
    monkeypatch.setattr("attnlab.storage.stored.StoredModel.merged_config", lambda _: unlike)
    assert model() == unlike


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config=configs/quickstart.gin"], "does not fit the weights"),
        (["--config=configs/finetune.gin", *sets("Model.heads=1", "Model.kv_heads=1", "Model.head_dim=16")], "wide"),
        (["--config=configs/finetune.gin", "--set=Data.tokenizer=bytes"], "its own tokenizer"),
        (["--config=configs/lora.gin", "--set=Training.start_from=None"], "Name one with --model"),
        (["--config=configs/lora.gin", "--set=Lora.targets=['qury']"], "Lora.targets"),
    ],
)
def test_a_start_that_cannot_work_is_refused(project, flags, cause, tmp_path, capsys):
    assert train([*project[1], *flags], tmp_path / "run", *SHORT) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()
