"""Run folders that a release wrote. They must open in every later one, so never remake them."""

import json
import shutil

import numpy as np
import pytest
from runs import ROOT, evaluate, events, losses, train

from attnlab.storage.runs import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def answers(request, tmp_path, monkeypatch):
    """What that release scored, and its losses had the run gone on."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored_runs" / f"format_{request.param}", tmp_path / "copy"))
    return json.loads((tmp_path / "copy" / "answers.json").read_bytes())


def test_it_scores_and_resumes_as_it_did(answers, capsys, tmp_path):
    scores = evaluate(capsys, "run")
    for name in ("bits_per_byte", "entropy_bits"):
        np.testing.assert_allclose(scores[name], answers[name], atol=1e-4)
    assert train(["--config=run/config.gin"], "run", "STEPS=6") == 0
    assert "Resuming from step 3" in capsys.readouterr().err
    np.testing.assert_allclose(losses("run"), answers["losses"], atol=1e-4)
    assert [event.step for event in events(tmp_path / "copy" / "run").Tensors("train/loss")] == [1, 2, 3, 4, 5, 6]
