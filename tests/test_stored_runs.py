"""Run folders that a release wrote. They must open in every later one, so never remake them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from runs import ROOT, evaluate, events, losses, train

from attnlab.storage.runs import FORMAT_VERSION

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
}


@pytest.fixture
def in_a_copy(version, tmp_path, monkeypatch):
    """Works in a copy of that format's folder, which is where the runs' relative paths start."""
    monkeypatch.chdir(shutil.copytree(STORED / f"format_{version}", tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("gated_blocks", None)


def restore_the_path_of_the_base(run):
    """A LoRA run records its base's absolute path, which the stored copy holds as a relative one."""
    manifest_file = Path(run, "model.json")
    manifest = json.loads(manifest_file.read_bytes())
    if manifest["start"] is not None:
        base = str(Path(manifest["start"]["name"]).resolve())
        manifest["start"]["name"] = base
        manifest["training"]["start_from"] = base
        manifest_file.write_text(json.dumps(manifest))


def test_every_format_version_has_a_stored_run():
    assert {version for version, _ in ANSWERS} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.usefixtures("in_a_copy", "without_pictures")
@pytest.mark.parametrize(("version", "run"), ANSWERS)
def test_it_scores_and_resumes_as_it_did(version, run, capsys):
    restore_the_path_of_the_base(run)
    answers = json.loads(Path(ANSWERS[version, run]).read_bytes())
    imports = ["--import=gated_blocks.py"] if run == "own_layer" else []
    scores = evaluate(capsys, run, *imports)
    for name in answers.keys() - {"losses"}:
        np.testing.assert_allclose(scores[name], answers[name], atol=1e-4, err_msg=name)

    assert train([f"--config={run}/config.gin"], run, "STEPS=6") == 0
    assert "Resuming from step 3" in capsys.readouterr().err
    np.testing.assert_allclose(losses(run), answers["losses"], atol=1e-4)
    assert [event.step for event in events(Path(run)).Tensors("train/loss")] == [1, 2, 3, 4, 5, 6]
