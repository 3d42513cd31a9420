"""Run folders that a release wrote. They must open in every later one, so never remake them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from runs import ROOT, evaluate, events, losses, train

from attnlab.storage.runs import FORMAT_VERSION, Run

STORED = ROOT / "tests" / "stored_runs"
# For each format version and run, the file with what that release scored, and its losses had the run gone on.
ANSWERS = {
    (1, "run"): "answers.json",
    (1, "linformer"): "answers_linformer.json",
    (1, "perceiver_ar"): "answers_perceiver_ar.json",
    (1, "perceiver_io"): "answers_perceiver_io.json",
    (1, "window_with_sinks"): "answers_window_with_sinks.json",
    (1, "encoder_decoder"): "answers_encoder_decoder.json",
    (1, "lora"): "answers_lora.json",
    (1, "own_layer"): "answers_own_layer.json",
    (2, "lora"): "answers_lora.json",
}


@pytest.fixture
def in_a_copy(version, tmp_path, monkeypatch):
    """Works in a copy of that format's folder, which is where the runs' relative paths start."""
    monkeypatch.chdir(shutil.copytree(STORED / f"format_{version}", tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("gated_blocks", None)


def test_every_format_version_has_a_stored_run():
    assert {version for version, _ in ANSWERS} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.usefixtures("in_a_copy", "without_plots")
@pytest.mark.parametrize(("version", "run"), ANSWERS)
def test_it_scores_and_resumes_as_it_did(version, run, capsys):
    answers = json.loads(Path(ANSWERS[version, run]).read_bytes())
    imports = ["--import=gated_blocks.py"] if (version, run) in ((1, "own_layer"), (2, "lora")) else []
    scores = evaluate(capsys, run, *imports)
    for name in answers.keys() - {"losses"}:
        np.testing.assert_allclose(scores[name], answers[name], atol=1e-4, err_msg=name)

    assert train([f"--config={run}/config.gin"], run, "STEPS=6") == 0
    assert "Resuming from step 3" in capsys.readouterr().err
    np.testing.assert_allclose(losses(run), answers["losses"], atol=1e-4)
    assert [event.step for event in events(Path(run)).Tensors("train/loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.usefixtures("in_a_copy", "without_plots")
@pytest.mark.parametrize("version", [1])
def test_training_a_format_1_base_further_keeps_the_checkpoint_that_its_adapters_need(version):
    before = Run(Path("lora")).weights()
    bindings = "STEPS=5", "CHECKPOINT_EVERY=1", "Training.keep_checkpoints=1"
    assert train(["--config=lora_base/config.gin"], "lora_base", *bindings) == 0
    assert Run(Path("lora_base")).saved_steps() == [5, 3]
    np.testing.assert_equal(Run(Path("lora")).weights(), before)
