import json
import math
import re

import numpy as np
import pytest
from runs import ROOT, train

import attnlab
from attnlab.cli.config import KINDS, Config, read_configs
from attnlab.cli.gin_files import read_flag
from attnlab.data.loading import with_vocabulary
from attnlab.data.tokenizers import load_tokenizer
from attnlab.storage.descriptions import describe, parameters, rebuild
from attnlab.training.plan import trace_model


def build(*files, flags=()):
    config = Config([*read_configs(files), *map(read_flag, flags)])
    experiment = config.experiment()
    config.require_flags_read()
    return experiment, config


def shipped(folder):
    return sorted(str(path.relative_to(ROOT)) for path in (ROOT / "configs" / folder).glob("*.gin"))


@pytest.mark.parametrize(
    "files",
    [
        *([name] for name in shipped("") if "lora" not in name),  # test_tuning.py gives that one its model
        *(
            ["configs/gpu.gin", name]
            for folder in ("attention", "positions", "size", "data", "losses")
            for name in shipped(folder)
        ),
        *(["configs/encoder.gin", name] for name in shipped("attention") if "mixed" not in name),
        *(["configs/wmt14.gin", f"configs/positions/{name}.gin"] for name in ("sinusoidal", "learned")),
    ],
    ids=" ".join,
)
def test_shipped_configs_build_from_any_folder_and_survive_saving(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment, config = build(*files)
    (tmp_path / "saved.gin").write_text(config.text())
    assert build("saved.gin")[0] == experiment
    assert rebuild(describe(experiment.model)) == experiment.model
    assert trace_model(with_vocabulary(experiment.model, load_tokenizer("bytes")), 64, lambda call: None)[0] > 0


def test_values_that_gin_would_drop_are_saved(tmp_path):
    flags = [
        "Optimizer.clip_norm=1e999",
        "Model.dtype=bfloat16",
        "STEPS=1e3",
        "Model.attention=[@a/Window(), @Window()]",
        "Window.size=8",
        "a/Window.size=4",
    ]
    experiment, config = build("configs/quickstart.gin", flags=flags)
    assert experiment.optimizer.clip_norm == math.inf and experiment.model.dtype == "bfloat16"
    assert repr(experiment.training.steps) == "1000" and experiment.model.attention == (
        attnlab.Window(4),
        attnlab.Window(8),
    )
    (tmp_path / "saved.gin").write_text(config.text())
    assert build(tmp_path / "saved.gin")[0] == experiment
    assert build(tmp_path / "saved.gin", flags=["STEPS=7"])[0].training.steps == 7


def test_an_overlay_may_make_a_files_binding_idle():
    assert build("configs/attention/window.gin", "configs/attention/dense.gin")[0].model.attention is None


def test_includes_resolve_against_their_file_and_windows_files_are_fine(tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b" / "inner.gin").write_bytes(b"\xef\xbb\xbfSTEPS = 5\r\n\r\nModel:\r\n  layers = 3")
    (tmp_path / "a b" / "outer.gin").write_text("include 'configs/quickstart.gin'\ninclude 'inner.gin'\n")
    experiment, _ = build(tmp_path / "a b" / "outer.gin")
    assert (experiment.training.steps, experiment.model.layers, experiment.training.batch_size) == (5, 3, 8)


MISTAKES = [
    ("SEQ_LNE = 3", "Did you mean SEQ_LEN"),
    ("Model.layer = 3", "Did you mean layers"),
    ("Modle.layers = 3", "Did you mean Model"),
    ("layers = 3", "Did you mean Model.layers"),
    ("locl/Rope.base = 3", "scope locl"),
    ("Model.layers = %STEP", "Did you mean STEPS"),
    ("Model.positions = @rope()", "Did you mean Rope"),
    ("Model.positions = @Rope", "with the brackets"),
    ("Model.positions = rope", "@Rope()"),
    ("Model.positions = 'rope'", "@Rope()"),
    ("Model.attention = @Window()", "needs Window.size"),
    ("Model.attention = @Window(4)", "takes no arguments"),
    ("Model.attention = @Rope()", "a pattern"),
    ("Model.norm_first = false", "Write False"),
    ("Model.bias = 1", "True or False"),
    ("Model.norm = 'rmsnorm'", "Did you mean rms"),
    ("Model.norm = 'rms", "string is not closed"),
    ("MESH = {'data': 1", "bracket is not closed"),
    ("MESH = {'dta': 1}", "axis 'dta'"),
    ("MESH = {'data': 'all'}", "a dict from"),
    ("STEPS = 'big'", "STEPS must be a whole number"),
    ("STEPS = 1.5", "whole number"),
    ("STEPS = True", "whole number"),
    ("STEPS = 0", "at least 1"),
    ("STEPS = %STEPS", "depends on itself"),
    ("Model.heads = 3", "must divide"),
    ("Optimizer.clip_norm = inf", "1e999"),
]


@pytest.mark.parametrize(
    ("line", "cause"), [*MISTAKES, ("include 'nowhere.gin'", "no config file"), ("import nowhere", "Cannot import")]
)
def test_a_mistake_in_a_file_names_its_line_and_cause(tmp_path, capsys, line, cause):
    (tmp_path / "bad.gin").write_text(f"# a comment\n{line}\n")
    assert train([f"--config={tmp_path / 'bad.gin'}"], tmp_path / "run") == 1
    [message] = capsys.readouterr().err.splitlines()
    assert "bad.gin:2" in message and cause in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "cause"), [*MISTAKES, ("Window.size=8", "nothing in this run reads Window.size"), ("STEPS", "NAME=VALUE")]
)
def test_a_mistake_in_a_flag_names_the_flag_and_cause(tmp_path, capsys, line, cause):
    assert train(["--config=configs/quickstart.gin"], tmp_path / "run", line) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert f"--set {line}" in message and cause in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config=configs/quikstart.gin"], "Did you mean configs/quickstart.gin"),
        (["--data=./nowhere"], "does not exist"),
        (["--set=MESH={'data': 99}"], "99 devices"),
        (["--set=SEQ_LEN=1e9"], "from 1 to 16,777,216"),
        (["--set=Model.vocab_size=10"], "needs 257"),
        (["--set=Model.backend=pallas"], "pallas backend needs"),
        (["--config=configs/attention/perceiver.gin", "--set=SCORED=200"], "1 to 128 targets"),
        (["--config=configs/positions/learned.gin", "--set=Model.max_length=8"], "Learned positions end"),
    ],
)
def test_other_mistakes_are_found_before_anything_is_written(tmp_path, capsys, flags, cause):
    assert train(["--config=configs/quickstart.gin", *flags], tmp_path / "run") == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (attnlab.Model, {"positions": "rope"}, "Model.positions must be @Rope()"),
        (attnlab.Model, {"positions": attnlab.Rope}, "call it: Rope()"),
        (attnlab.Model, {"positions": [attnlab.Rope(), "none"]}, "Model.positions must be"),
        (attnlab.Model, {"positions": {"base": 500}}, "Model.positions must be"),
        (attnlab.Model, {"norm": "rmsnorm"}, "Did you mean rms"),
        (attnlab.Model, {"activation": "relu"}, "'swiglu' or 'gelu'"),
        (attnlab.Model, {"attention": attnlab.Causal}, "call it: Causal()"),
        (attnlab.Model, {"attention": "window"}, "a pattern"),
        (attnlab.Model, {"tie_embeddings": "False"}, "True or False"),
        (attnlab.Model, {"layers": 2.5}, "a whole number"),
        (attnlab.Optimizer, {"decay": "x"}, "Optimizer.decay must be 'cosine'"),
        (attnlab.Optimizer, {"learning_rate": "3e-4"}, "a number"),
        (attnlab.Window, {"size": 8, "causal": "no"}, "True or False"),
        (attnlab.Window, {"size": 8, "sinks": True}, "a whole number"),
        (attnlab.Rope, {"scaling": "yarn"}, "@YarnScaling()"),
        (attnlab.Linformer, {"sharing": "heads"}, "Did you mean headwise"),
        (attnlab.Lora, {"targets": "query"}, "a list"),
        (attnlab.Objective, {"task": attnlab.Recall}, "@Recall()"),
        (attnlab.Experiment, {"optimizer": attnlab.Training()}, "@Optimizer()"),
    ],
)
def test_python_gets_the_checks_that_gin_does(kind, settings, cause):
    with pytest.raises(attnlab.InputError, match=re.escape(cause)):
        kind(**settings)


def test_python_may_give_lists_paths_and_numpy_scalars():
    positions = [attnlab.Rope(), attnlab.NoPositions()]
    model = attnlab.Model(positions=positions, layers=np.int64(4), width=1e3, dropout=np.float32(0.5))
    assert [model.layer(index).positions for index in range(4)] == 2 * positions
    assert json.loads(json.dumps(describe(model))) == describe(attnlab.Model(**vars(model))) and hash(model)
    assert attnlab.Data(source=ROOT).source == str(ROOT)


def test_every_setting_of_every_description_refuses_a_value_of_no_type():
    for kind in KINDS.values():
        required = {name: 64 for name, each in parameters(kind).items() if each.default is each.empty}
        for name in parameters(kind):
            with pytest.raises(attnlab.InputError, match=f"{kind.__name__}.{name} must be"):
                kind(**required | {name: object()})
