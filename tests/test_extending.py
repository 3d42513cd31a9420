"""A user's own pattern and layer, as docs/extending.md shows them."""

import dataclasses
import importlib
import json
import re
import sys

import jax.numpy as jnp
import pytest
from flax import nnx
from runs import ROOT, evaluate, make_project, train
from small_models import randomised, small

import attnlab
from attnlab import Part, testing
from attnlab.cli.main import main
from attnlab.models.build import abstract_model

MODULE, GIN, CHECKS = re.findall(r"```(?:python|gin)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "mine.gin").write_text(GIN)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("mine", None)


def test_the_documented_checks_pass_and_a_wrong_mask_fails(folder):
    sys.path.append(str(folder))
    exec(CHECKS, {})
    with pytest.raises(AssertionError, match="differ at query 32 and key 0"):
        testing.check_pattern(importlib.import_module("mine").Blocks(32), lambda i, j: (j <= i) & (j // 32 == i // 32))


@pytest.mark.usefixtures("without_plots")
def test_it_trains_from_gin_and_its_run_never_imports_it(folder, capsys):
    run = folder / "run"
    assert train([*make_project(folder), f"--config={folder / 'mine.gin'}"], run, "Blocks.size=8") == 0
    del sys.modules["mine"]
    assert main(["eval", f"--model={run}"]) == 1
    assert "--import" in capsys.readouterr().err and "mine" not in sys.modules
    assert evaluate(capsys, run, f"--import={folder / 'mine.py'}")["bits_per_byte"] < 8
    assert attnlab.load(run)[0].stack.blocks[0].attention.pattern.size == 8

    manifest = json.loads((run / "model.json").read_text())
    manifest["model"]["attention"] = {"@": "pathlib.Path"}
    (run / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(attnlab.InputError, match="never makes attnlab run code"):
        attnlab.load(run)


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
