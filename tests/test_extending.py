"""A user's own code at each seam, as docs/extending.md shows them."""

import dataclasses
import importlib
import json
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from examples import BLOCKS, FILES
from flax import nnx
from runs import evaluate, events, make_project, metrics, train
from small_models import randomised, small

import attnlab
from attnlab import Part, testing
from attnlab.cli.main import main
from attnlab.models.build import abstract_model

CHECKS = next(block for block in BLOCKS if block.startswith("import attnlab.testing"))


def forget_examples():
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    forget_examples()


def test_each_example_is_short():
    assert {name for name, text in FILES.items() if len(text.splitlines()) > 30} == set()


def test_the_documented_checks_pass_and_a_wrong_mask_fails(folder):
    sys.path.append(str(folder))
    exec(CHECKS, {})
    with pytest.raises(AssertionError, match="differ at query 32 and key 0"):
        testing.check_pattern(importlib.import_module("mine").Blocks(32), lambda i, j: (j <= i) & (j // 32 == i // 32))


@pytest.mark.usefixtures("without_plots")
def test_the_examples_train_and_resume_together_and_their_run_never_imports_them(folder, capsys):
    run = folder / "run"
    overlays = [f"--config={folder / name}.gin" for name in ("mine", "my_optimizer", "my_loss", "my_callback")]
    sizes = "Blocks.size=8", "Factored.min_size=8", "Cooldown.steps=4", "HiddenSize.ramp_steps=4"
    assert train([*make_project(folder), *overlays], run, *sizes, "MESH={'data': 1, 'fsdp': 2}") == 0
    check_logs(run)
    check_resuming(run, capsys)

    forget_examples()
    assert main(["eval", f"--model={run}"]) == 1
    assert "--import" in capsys.readouterr().err and "mine" not in sys.modules
    assert evaluate(capsys, run, f"--import={folder / 'mine.py'}")["bits_per_byte"] < 8
    assert attnlab.load(run)[0].stack.blocks[0].attention.pattern.size == 8
    assert not {"my_optimizer", "my_loss", "my_callback"} & sys.modules.keys()

    (folder / "my_loss.py").write_text(FILES["my_loss.py"].replace("** 2", "** 4"))
    assert train([f"--config={run / 'config.gin'}"], run, "STEPS=7") == 1
    assert "The code of my_loss.HiddenSize" in capsys.readouterr().err

    manifest = json.loads((run / "model.json").read_text())
    manifest["model"]["attention"] = {"@": "pathlib.Path"}
    (run / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(attnlab.InputError, match="never makes attnlab run code"):
        attnlab.load(run)


def check_logs(run):
    lines = metrics(run)
    rates = [line["learning_rate"] for line in lines]
    np.testing.assert_allclose(rates, [0.01, 0.01, 0.01, 0.0075, 0.005, 0.0025], 1e-6)
    for line in lines:
        extra = 0.01 * min(line["step"] / 4, 1) * line["loss_terms/HiddenSize"] + 1e-4 * line["loss_terms/ZLoss"]
        assert line["total_loss"] - line["loss"] == pytest.approx(extra, abs=2e-6)
    logged = events(run).Tensors("attention_entropy/bits/layer_0/head_1")
    by_callback = np.loadtxt(run / "column.csv", delimiter=",")
    np.testing.assert_allclose(by_callback, [(each.step, each.tensor_proto.float_val[0]) for each in logged], 1e-6)
    digests = json.loads((run / "model.json").read_text())["sources"]
    assert all(digests[name] for name in ("my_optimizer.Factored", "my_optimizer.Cooldown", "my_callback.Column"))


def check_resuming(run, capsys):
    """From the saved config alone. Only the callbacks may change."""
    uninterrupted = [line["weight_norm"] for line in metrics(run)]
    shutil.rmtree(run / "checkpoints/6")
    saved = [f"--config={run / 'config.gin'}"]
    assert train(saved, run, "HiddenSize.weight=1") == 1 and "its Training.loss_terms is" in capsys.readouterr().err
    assert train([*saved, "--dry-run"], run, "Cooldown.steps=3") == 1 and "lr_schedule" in capsys.readouterr().err
    assert train(saved, run, "Training.callbacks=[]") == 0
    assert [line["weight_norm"] for line in metrics(run)] == uninterrupted


@dataclasses.dataclass(frozen=True)
class Overlapping:
    def parts(self, queries):
        return [Part(queries.position - 3, queries.position + 1), Part(0, queries.position + 1, step=2)]


@dataclasses.dataclass(frozen=True)
class OneAhead:
    def parts(self, queries):
        return [Part(0, queries.position + 2)]


class PeeksAhead(attnlab.Attention):
    def mix(self, q, k, v, context):
        return self.attend(q, k, v, OneAhead(), context)


class IgnoresDocuments(attnlab.Attention):
    def mix(self, q, k, v, context):
        return attnlab.attend(q, k, v, attnlab.Causal(), return_stats=True)


class CountsFromTheRow(attnlab.Attention):
    def mix(self, q, k, v, context):
        return super().mix(q, k, v * jnp.arange(v.shape[1])[:, None, None], context)


class WronglyCacheable(attnlab.Attention):
    """Each value takes in some of the one before, through a gate that starts closed."""

    cacheable = True

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.gate = nnx.Param(jnp.zeros(config.head_width))

    def mix(self, q, k, v, context):
        before = jnp.where(context.positions[..., None, None] > 0, jnp.roll(v, 1, axis=1), 0)
        return super().mix(q, k, v + self.gate[...] * before, context)


class NeverRotates(attnlab.Attention):
    def mix(self, q, k, v, context):
        return self.attend(q, k, v, attnlab.Window(4, sinks=1), context)


def test_overlapping_parts_are_caught():
    with pytest.raises(AssertionError, match="two parts"):
        testing.check_pattern(Overlapping())
    with pytest.raises(attnlab.InputError, match="two parts"):
        abstract_model(attnlab.Model(attention=Overlapping(), vocab_size=9))


def test_a_layer_that_wrongly_says_that_it_is_cacheable_is_caught():
    with pytest.raises(AssertionError, match="must not set cacheable"):
        testing.check_attention(WronglyCacheable, length=24, layers=1, backend="reference")


@pytest.mark.parametrize(
    ("layer", "check", "message"),
    [
        (PeeksAhead, testing.check_no_future_leak, "at or before 0 depends on the later input 1"),
        (IgnoresDocuments, testing.check_no_document_leak, "another document"),
        (CountsFromTheRow, testing.check_no_document_leak, "changes when it is packed"),
        (NeverRotates, testing.check_sinks_stream, "as rotate="),
    ],
)
def test_leaks_are_caught(layer, check, message):
    with pytest.raises(AssertionError, match=message):
        check(randomised(small(attention=layer, layers=1)), 24)


def test_a_pattern_that_sees_ahead_is_refused_in_a_decoder():
    with pytest.raises(attnlab.InputError, match="must predict"):
        attnlab.Model(attention=OneAhead())
