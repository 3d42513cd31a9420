import csv
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from browser import browser, page  # noqa: F401
from runs import make_project, metrics, sets, start
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from attnlab import InputError
from attnlab.cli import jobs
from attnlab.cli.arms import expand
from attnlab.cli.config import read_configs
from attnlab.cli.gin_files import read_flag
from attnlab.cli.main import main
from attnlab.progress import console


def arms_of(*files, flags=()):
    return expand(read_configs(files), list(map(read_flag, flags)))[1]


def test_the_shipped_sweeps_expand_with_their_gpu_overlays():
    arms = arms_of("configs/sweeps/positions.gin", flags=["STEPS=7"])
    assert [(arm.name, arm.seed) for arm in arms] == [
        (name, seed) for name in ("sinusoidal", "learned", "rope", "alibi", "none") for seed in (0, 1)
    ]
    assert {arm.experiment.training.steps for arm in arms} == {7}
    assert len(arms_of("configs/sweeps/positions.gin", "configs/sweeps/positions_gpu.gin")) == 15
    arms = {
        arm.name: arm.experiment for arm in arms_of("configs/sweeps/attention.gin", "configs/sweeps/attention_gpu.gin")
    }
    assert arms["window"].model.attention.size == 1024
    assert {each.objective.scored for each in arms.values()} == {arms["perceiver"].model.attention.latents}


def test_a_grid_crosses_overlays_and_bindings():
    flags = [
        "Sweep.bindings={'Model.attention': [None, @Window()], 'LEARNING_RATE': [0.1, 0.2]}",
        "Window.size=8",
        "Sweep.seeds=[5]",
    ]
    arms = arms_of("configs/sweeps/positions.gin", flags=flags)
    assert len(arms) == 20 and arms[3].name == "sinusoidal, Model.attention=@Window(), LEARNING_RATE=0.2"
    assert (
        arms[3].experiment.model.attention.size,
        arms[3].experiment.optimizer.learning_rate,
        arms[3].experiment.training.seed,
    ) == (8, 0.2, 5)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("Model.positions=@Rope()", "are identical"),
        ("SEED=3", "are identical"),
        ("Window.size=8", "nothing in this run reads Window.size"),
        ("Sweep.bindings={'Window.size': [8, 16]}", "nothing in them reads Window.size"),
        ("Sweep.bindings={'SEQ_LNE': [8, 16]}", "Did you mean SEQ_LEN"),
        ("Sweep.bindings={'STEPS': [8, 'big']}", "Arm sinusoidal, STEPS=big"),
        ("Sweep.bindings={'STEPS': 8}", "names to lists"),
        ("Sweep.bindings={'Data.validation_share': [0.1, 0.2]}", "same tokens"),
        ("Sweep.overlays=['configs/positions/roep.gin']", "Did you mean configs/positions/rope.gin"),
        ("Sweep.seed=[1]", "Did you mean seeds"),
        (f"Sweep.seeds={list(range(201))}", "1,005 runs"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_sweep_is_refused(flag, cause):
    with pytest.raises(InputError, match=cause):
        arms_of("configs/sweeps/positions.gin", flags=[flag])


ODD_NAME = "=SUM(1)<img src=x onerror=alert(1)>$^$|"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    flags = make_project(folder)
    (folder / f"{ODD_NAME}.gin").write_text("Model.positions = @Learned()")
    (folder / "diverges.gin").write_text("LEARNING_RATE = 1e30")
    (folder / "sweep.gin").write_text(
        f"STEPS = 40\nSweep.multiples = [2]\nSweep.overlays = ['{ODD_NAME}.gin', 'diverges.gin']"
    )
    return [*flags, f"--config={folder / 'sweep.gin'}"]


class InThisProcess:
    """In place of `LocalQueue`, to spare starting a process for each job."""

    slots = (None,)

    def __init__(self, logs):
        pass

    def submit(self, job, slot):
        return mock.Mock(**{"results.return_value": [job()]})


def sweep(project, workdir, *flags):
    """Gives the exit status and the log."""
    with (
        mock.patch.object(jobs, "LocalQueue", InThisProcess),
        mock.patch.object(console, "print") as log,
    ):
        status = main(["sweep", *project, f"--workdir={workdir}", *flags])
    return status, "\n".join(str(call.args) for call in log.call_args_list)


@pytest.fixture(scope="module")
def finished(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    status, log = sweep(project, folder)
    assert "diverges, seed 1: FAILED: Training diverged" in log and status == 1
    return folder


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/seed_*/result.json"))]


def test_every_arm_is_checked_before_any_starts(project, tmp_path, capsys):
    assert main(["sweep", *project, f"--workdir={tmp_path / 'a'}", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("diverges ") == 2
    assert (
        main(["sweep", *project, f"--workdir={tmp_path / 'a'}", *sets("Sweep.bindings={'Model.max_length': [32, 8]}")])
        == 1
    )
    assert "Learned positions end" in capsys.readouterr().err and not (tmp_path / "a").exists()


def test_the_others_finish_when_an_arm_fails_and_the_csv_holds_their_statistics(finished):
    good, bad = csv.DictReader((finished / "results.csv").open(encoding="utf-8"))
    scores = [result["bits_per_byte"] for result in results(finished)]
    assert (good["arm"], good["seeds"], bad["seeds"], bad["bits_per_byte"]) == (f"'{ODD_NAME}", "2", "0", "")
    assert float(good["bits_per_byte"]) == pytest.approx(np.mean(scores))
    assert float(good["bits_per_byte_std"]) == pytest.approx(abs(scores[0] - scores[1]) / 2**0.5)
    assert (
        good["bits_per_byte_at_2x"] == ""
        and min(float(good[x]) for x in ("tokens_per_second", "memory_mb", "parameters")) > 0
    )
    assert r"\<img src=x onerror=alert(1)\>\$^\$\|" in (finished / "results.md").read_text(encoding="utf-8")
    hparams = EventAccumulator(str(next(finished.glob("hparams/*/seed_0")))).Reload()
    assert "_hparams_/session_start_info" in hparams.PluginTagToContent("hparams")
    assert hparams.Tensors("hparams/bits_per_byte")[0].tensor_proto.float_val[0] == pytest.approx(scores[0])


def test_the_report_shows_names_as_text_and_needs_no_network(finished, page):  # noqa: F811
    page.goto((finished / "report.html").as_uri())
    assert page.locator("td").first.inner_text().strip() == ODD_NAME
    assert "unsupported" in page.inner_text("body") and "Training diverged at step 1" in page.inner_text("body")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5


def test_a_sweep_killed_half_way_gives_the_same_scores(project, finished, tmp_path):
    only_good = f"--set=Sweep.overlays=['{project[0].removeprefix('--config=').replace('tiny', ODD_NAME)}']"
    first_run = next(finished.glob("*/seed_0/result.json")).parent
    shutil.copytree(first_run, tmp_path / first_run.relative_to(finished))
    command = ["-m", "attnlab", "sweep", *project, f"--workdir={tmp_path}", only_good]
    process = start(*command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, start_new_session=True)
    while not any(len(metrics(run)) >= 11 for run in tmp_path.glob("*/seed_1")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert len(results(tmp_path)) == 1
    status, log = sweep(project, tmp_path, only_good)
    assert "[1/1]" in log and status == 0
    for name in ("bits_per_byte", "entropy_bits", "curves"):
        assert [result[name] for result in results(tmp_path)] == [result[name] for result in results(finished)]


def test_each_gpu_runs_one_job_at_a_time(tmp_path, monkeypatch):
    def job():
        claim = tmp_path / os.environ["CUDA_VISIBLE_DEVICES"]
        claim.mkdir()
        time.sleep(0.3)
        claim.rmdir()
        return claim.name

    monkeypatch.setattr(jobs, "_gpus", lambda: [2, 5])
    ended = dict(jobs.run_jobs([job, job, job, lambda: 1 / 0], tmp_path / "logs", None))
    assert (ended[0], ended[1]) == ("2", "5") and ended[2] in "25" and "ZeroDivisionError" in ended[3]


def test_a_job_that_fails_in_tracing_shows_the_cause_and_saves_the_whole_error(tmp_path, monkeypatch):
    def job():
        import jax

        jax.jit(lambda x: x @ x.reshape(1, 3))(np.ones(3))

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    [(_, reason)] = jobs.run_jobs([job], tmp_path / "logs", None)
    cause, log = re.fullmatch(r"(.*) \(see (.*)\)", reason).groups()
    assert cause.startswith("TypeError: dot_general requires contracting dimensions")
    assert all(text in Path(log).read_text() for text in ("in <lambda>", cause, "JAX has removed its internal frames"))


def test_a_machine_whose_devices_cannot_be_listed_gives_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "abacus")
    with pytest.raises(InputError, match="Unable to initialize backend 'abacus'"):
        list(jobs.run_jobs([], tmp_path / "logs", None))
