"""Which file a user's import gives, and how a run notices that its code has changed."""

import dataclasses
import functools
import json
import sys

import pytest

import attnlab
from attnlab.cli.config import Config, read_configs
from attnlab.cli.importing import import_module
from attnlab.storage.runs import Run
from attnlab.training.plan import Plan
from attnlab.training.resuming import require_same_run

LAYER = """
import attnlab
from layer_helper import scaled

GAIN = 2.0
UNUSED = 1


class Mine(attnlab.Attention):
    '''A docstring.'''

    def __init__(self, config, power: int = 1, limit: int = None, *, rngs):
        super().__init__(config, rngs=rngs)

    def mix(self, q, k, v, context):
        return super().mix(scaled(q) * GAIN, k, v, context)  # a comment


if __name__ == "__main__":
    q = 1
"""
HELPER = """
def scaled(x):
    return 3 * x


def other():
    return 4
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes layer.py, the helper that it imports and an overlay into a folder, with one replacement made."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)

    def write(name, old="", new=""):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        assert old in LAYER + HELPER
        (folder / "layer.py").write_text(LAYER.replace(old, new))
        (folder / "layer_helper.py").write_text(HELPER.replace(old, new))
        (folder / "overlay.gin").write_text("import layer\nModel.attention = @Mine\n")
        return folder

    yield write
    for name in ("layer", "layer_helper"):
        sys.modules.pop(name, None)


def globals_of(*configs):
    return Config(read_configs(configs)).experiment().model.attention.func.mix.__globals__


def test_overlays_each_get_the_files_of_their_own_folder(write):
    folders = {3: write("a"), 5: write("b", "3 * x", "5 * x")}
    write(".", "3 * x", "7 * x")
    for gain in (3, 5, 3):
        names = globals_of(folders[gain] / "overlay.gin")
        assert names["__file__"] == str(folders[gain] / "layer.py") and names["scaled"](1) == gain
    assert globals_of(folders[3] / "overlay.gin", folders[5] / "overlay.gin")["scaled"](1) == 5


def test_a_path_names_that_very_file_also_for_a_saved_config(write, tmp_path, monkeypatch):
    old = write("old", "GAIN = 2.0", "GAIN = 9.0")
    monkeypatch.syspath_prepend(write("."))
    assert import_module("old/layer.py").GAIN == 9
    (tmp_path / "run").mkdir()
    assert globals_of((old / "overlay.gin").rename(tmp_path / "run" / "config.gin"))["GAIN"] == 9
    with pytest.raises(attnlab.InputError, match="no such file"):
        import_module("missing/layer.py")


def test_names_that_clash_are_refused(write, tmp_path):
    with pytest.raises(attnlab.InputError, match="cannot use both"):
        globals_of(write("a", "Mine", "Other") / "overlay.gin", write("b") / "overlay.gin")
    (tmp_path / "json.py").write_text("")
    with pytest.raises(attnlab.InputError, match="another module has the name json"):
        import_module("json.py")


def plan_with(layer):
    model = attnlab.Model(attention=layer, layers=1, width=16, heads=2)
    return Plan.of(attnlab.Experiment(model, objective=attnlab.Objective(32, task=attnlab.Copy(4))))


@pytest.fixture
def begun(write, tmp_path):
    """A run that has logged a step with the layer as it first was."""
    plan = plan_with(import_module(str(write("first") / "layer.py")).Mine)
    run = Run(tmp_path / "run")
    with run.locked():
        run.write(plan.manifest() | {"start": None}, None, plan.tokenizer)
    run.metrics_file.write_text('{"step": 1}\n')
    return run, plan


def with_layer(plan, layer):
    model = dataclasses.replace(plan.experiment.model, attention=layer)
    return dataclasses.replace(plan, experiment=dataclasses.replace(plan.experiment, model=model))


def test_a_change_to_any_code_that_a_layer_uses_is_named(write, begun, monkeypatch):
    run, plan = begun
    changes = [
        ("q) * GAIN", "q) / GAIN", "layer.py"),
        ("GAIN = 2.0", "GAIN = 2.5", "layer.py"),
        ("3 * x", "4 * x", "layer_helper.py"),
    ]
    for index, (old, new, file) in enumerate(changes):
        layer = import_module(str(write(f"changed_{index}", old, new) / "layer.py")).Mine
        for use in (run.model_config, functools.partial(require_same_run, with_layer(plan, layer), run)):
            with pytest.raises(attnlab.InputError, match=rf"layer\.Mine, in \S*changed_{index}/{file}, is not"):
                use()
    monkeypatch.setenv("ATTNLAB_ALLOW_CHANGED_CODE", "1")
    assert run.model_config().attention.func is layer


def test_comments_and_other_definitions_may_change(write, begun):
    run, plan = begun
    changes = [("a comment", "another"), ("A docstring", "Two"), ("UNUSED = 1", ""), ("q = 1", "q = 2"), ("n 4", "n 5")]
    for index, (old, new) in enumerate(changes):
        layer = import_module(str(write(f"same_{index}", old, new) / "layer.py")).Mine
        require_same_run(with_layer(plan, layer), run)
        assert run.model_config().attention.func is layer


def test_a_default_is_the_same_whether_it_is_spelt_out_or_was_added_later(begun):
    run, plan = begun
    layer = plan.experiment.model.attention
    manifest = run.manifest()
    del manifest["model"]["attention"]["power"], manifest["optimizer"]["beta1"]
    run.manifest_file.write_text(json.dumps(manifest))
    for same in (layer, functools.partial(layer), functools.partial(layer, power=1, limit=None)):
        require_same_run(with_layer(plan, same), run)
    with pytest.raises(attnlab.InputError, match=r"is layer\.Mine\(power=1, limit=None\), not layer\.Mine\(power=2"):
        require_same_run(with_layer(plan, functools.partial(layer, power=2)), run)
