"""What the benchmark reports and refuses. No test here looks at a speed."""

import json
import os
import sys
from unittest import mock

import cudnn_stand_in
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import make_project, sets

import attnlab
from attnlab.attention import backends
from attnlab.attention.backends import cudnn
from attnlab.bench import attention, pipeline
from attnlab.bench.attention import AttentionTrial, ours
from attnlab.bench.workloads import VARIANTS, Workload
from attnlab.cli.main import main
from attnlab.workers import Limits, run_worker
from benchmarks import gpu
from benchmarks.peers import cases, jax_training, jax_worker
from benchmarks.peers.__main__ import comparison
from benchmarks.peers.jobs import Case


@pytest.fixture(autouse=True)
def one_call_takes_a_second(monkeypatch):
    def median_seconds(work, wait):
        wait(work())
        return 1.0

    for module in (attention, pipeline, jax_training):
        monkeypatch.setattr(module, "median_seconds", median_seconds)


def workload(name, length=600):
    return Workload(name, VARIANTS[name](length), 1, length, 2, 1, 8, "float32")


def test_the_command_writes_tables_json_and_plots(tmp_path, capsys):
    flags = [
        "--variants",
        "window",
        "linformer",
        "perceiver",
        "--lengths",
        "600",
        "--heads=2",
        "--prompts=5",
        "--head-dim=8",
    ]
    assert main(["bench", *make_project(tmp_path), *flags, f"--out={tmp_path / 'out'}"]) == 0
    results = json.loads((tmp_path / "out" / "bench.json").read_text())
    assert [row["variant"] for row in results["attention"]] == ["window", "linformer", "perceiver"]
    window_pairs, latent_pairs = np.minimum(np.arange(1, 601), 256).sum(), np.arange(89, 601).sum()
    for row, pairs in ((0, window_pairs), (2, latent_pairs)):
        assert results["attention"][row]["tflops"] == pytest.approx(3.5 * 4 * 2 * 8 * pairs / 1e12)
    assert results["evaluation"]["tokens_per_second"] == 8 * 4 * 32
    assert results["data"]["text_mb"] * 1e6 == pytest.approx(sum(f.stat().st_size for f in tmp_path.glob("texts/*")))
    assert [(row["prompt"], row["library"]) for row in results["generation"]] == [(5, "attnlab")]
    assert results["training"]["peak_mb"] > 0 and "with backward, ms" in capsys.readouterr().out
    assert all((tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("time", "memory"))


@pytest.mark.parametrize("fault", ["output", "entropy", "dk"])
def test_a_wrong_result_is_not_timed(fault):
    right = ours(workload("window"), backends.XLA)

    def wrong(inputs):
        k = inputs.k
        out, entropy = right(inputs._replace(k=2 * k - jax.lax.stop_gradient(k) if fault == "dk" else k))
        return out.at[:, -1].add(fault == "output"), entropy + 0.01 * (fault == "entropy")

    with pytest.raises(AssertionError, match=f"the {fault} differs"):
        AttentionTrial(workload("window"), wrong).run()


@pytest.mark.thorough
def test_a_scanned_model_is_timed_on_a_mesh(tmp_path):
    settings = sets("Model.layers=2", "Model.scan_layers=True", "MESH={'data': 1, 'fsdp': 2}")
    flags = [*settings, "--only", "training", "evaluation", f"--out={tmp_path / 'out'}"]
    assert main(["bench", *make_project(tmp_path), *flags]) == 0
    results = json.loads((tmp_path / "out" / "bench.json").read_text())
    assert results["evaluation"]["tokens_per_second"] == 8 * 4 * 32 and results["training"]["peak_mb"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--variants", "windw"], "Did you mean window"), (["--lengths", "99999999"], "shorter --lengths")],
)
def test_bad_flags_are_refused(flags, cause, tmp_path, capsys):
    assert main(["bench", *flags, f"--out={tmp_path / 'out'}"]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("pattern", [{"window": 40, "sinks": 2}, {"stride": 16}, {"packed": True}], ids=str)
def test_peers_are_given_the_mask_that_we_are(pattern):
    case = Case("case", 1, 2000 if "packed" in pattern else 200, heads=1, dim=4, dtype="float32", **pattern)
    work, index = jax_worker.workload_of(case), np.arange(case.length)
    ids, x = work.segment_ids(), jnp.zeros((1, case.length, 1, 4))
    weights = attnlab.attention_weights(x, x, work.variant, segment_ids=ids)[0, 0]
    np.testing.assert_array_equal(weights > 0, case.mask(index[:, None], index, ids if ids is None else ids[0]))
    assert jax_worker.prepare(jax_worker.job_of(case, "jax.nn", ""))()["both_ms"] == 1e3


def test_the_ratio_is_to_the_fastest_peer_that_ran():
    times = {cases.OURS: 2.0, cases.WITHOUT_ENTROPY: 1.0, "cudnn": 5.0, "flex": 3.0}
    rows = [{"contestant": name, "both_ms": each} for name, each in times.items()]
    row = comparison(Case("case", 1, 1), [*rows, {"contestant": "tokamax", "failure": "out of time"}])
    assert (row["fastest peer"], row["ratio"]) == ("flex", 1.5)


def tiny_job(workload, contestant, scratch=""):
    [case] = [case for case, name in cases.gpu_entries() if (case.name, name) == (workload, contestant)]
    return jax_worker.job_of(cases.tiny(case), contestant, str(scratch))


@pytest.mark.parametrize("workload", ["documents-32k", "train-window1024-32k"])
def test_the_cudnn_peer_gives_the_right_results(workload, monkeypatch):
    """Without a GPU, a stand-in answers for cuDNN."""
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(cudnn_stand_in.fused, "check_cudnn_version", lambda: 91900)
        monkeypatch.setattr(cudnn_stand_in.fused, "check_compute_capability", lambda capability: True)
    result = jax_worker.prepare(tiny_job(workload, "cudnn"))()
    assert result.get("both_ms", result.get("step_ms")) == 1e3


def test_as_in_training_we_pay_for_cudnns_entropy_on_one_step_in_ten(monkeypatch):
    monkeypatch.setattr(jax_worker, "backend_of", lambda *_, per_query: backends.XLA if per_query else cudnn.CuDnn())
    times = [{"forward_ms": 2, "both_ms": 13}, {"forward_ms": 1, "both_ms": 3}]
    monkeypatch.setattr(jax_worker, "AttentionTrial", lambda *_: mock.Mock(run=lambda: times.pop(0)))
    result = jax_worker.prepare(tiny_job("causal-4k", cases.AS_IN_TRAINING))()
    assert result == {"backend": "cudnn", "forward_ms": 1.1, "both_ms": 4}


def test_our_training_step_is_timed_as_a_peers_is(tmp_path):
    (tmp_path / "text.txt").write_text("a few words " * 999)
    result = jax_worker.prepare(tiny_job("train-causal-4k", cases.OURS, tmp_path))()
    assert result["step_ms"] == pytest.approx(128e3 / result["tokens_per_second"]) and result["backend"]


def test_a_job_that_hangs_gives_the_device_to_the_next(tmp_path):
    def job(measure, seconds):
        command = [sys.executable, "-c", f"import time, attnlab.workers as w; w.serve(lambda job: lambda: {measure})"]
        return run_worker(command, 7, Limits(300, seconds), tmp_path / "lock")

    assert job("time.sleep(1e6)", 0.1).how == "hung" and job("job", 300).result == 7


def test_make_gpu_rehearses_from_end_to_end(project, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(os.environ, "JAX_PLATFORMS", "cpu")
    assert gpu.main(["--rehearse", project[1], f"--out={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("chosen", "bits per byte", "fastest peer"))
    training = json.loads((tmp_path / "training.txt").read_text())
    assert training["steps"] == 2 and 0 < training["bits per byte"] < 9 and training["tokens_per_second"] > 0
    ours_row, cudnn_row = json.loads((tmp_path / "peers.json").read_text())["attention"]
    assert ours_row["both_ms"] > 0 and "cuDNN is not detected" in cudnn_row["failure"]
    assert "Traceback" in (tmp_path / "peers-errors" / "causal-4k-cudnn.txt").read_text()
