import csv
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from browser import browser, page  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import ROOT, make_project, metrics, sets, snapshot, start, train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from attnlab import Experiment, InputError, Optimizer, Training
from attnlab.cli import jobs
from attnlab.cli.arms import expand
from attnlab.cli.config import read_configs
from attnlab.cli.gin_files import read_flag
from attnlab.cli.main import main
from attnlab.progress import console
from attnlab.reports import sweep_plots
from attnlab.reports.comparability import comparable_groups, earlier_schedules
from attnlab.reports.sweep import Outcome, write_report
from attnlab.storage.runs import Run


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
        f"STEPS = 40\nCHECKPOINT_EVERY = 10\nSweep.multiples = [2]\nSweep.sample_tokens = 32\n"
        f"Data.validation_source = '{folder / 'valid.txt'}'\nSweep.overlays = ['{ODD_NAME}.gin', 'diverges.gin']"
    )
    (folder / "valid.txt").write_text("dog cat ant bee " * 6)
    return [*flags, f"--config={folder / 'sweep.gin'}"]


class InThisProcess:
    """In place of `LocalQueue`, to spare starting a process for each job."""

    slots = (None,)

    def __init__(self, logs):
        pass

    def submit(self, job, slot):
        return mock.Mock(**{"results.return_value": [job()]})


def sweep(project, workdir, *flags):
    """Gives the exit status and the log. Training draws no pictures, which other tests check."""
    blank = np.zeros((1, 1, 3), np.uint8)
    with (
        mock.patch("attnlab.evaluation.maps.MapDrawer.__call__", return_value=blank),
        mock.patch("attnlab.training.metrics_writer.MetricsWriter.entropy_picture"),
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


def table(folder):
    return list(csv.DictReader((folder / "results.csv").open(encoding="utf-8")))


@pytest.fixture(scope="module")
def good_arm(project):
    """The flags of a sweep without the arm that fails."""
    overlay = project[0].removeprefix("--config=").replace("tiny", ODD_NAME)
    return [*project, f"--set=Sweep.overlays=['{overlay}']"]


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr("attnlab.reports.sweep_plots.curves", mock.Mock())
    monkeypatch.setattr("attnlab.reports.sweep.to_png", lambda figure: b"a picture")


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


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


def test_each_table_states_its_own_tokens_and_context(finished):
    """The validation text has 96 tokens, in three rows of 32. The sample is one row."""
    _, scores, *_ = (finished / "results.md").read_text(encoding="utf-8").split("## ")
    assert "valid.txt" in scores and "Targets: 96 tokens, with 1 to 32 tokens of context" in scores
    assert "Targets of the mean distance: 32 tokens" in scores and "40 steps of 4 rows of 32 tokens" in scores
    assert [result["model"]["revision"] for result in results(finished)] == [40, 40]


@pytest.mark.usefixtures("without_plots")
def test_a_result_is_kept_or_redone_by_what_it_was_computed_from(good_arm, copy, capsys):
    def states(*bindings):
        assert main(["sweep", *good_arm, f"--workdir={copy}", "--dry-run", *sets(*bindings)]) == 0
        return re.findall(r"done|to score|at step \d+", capsys.readouterr().out)

    assert states("LOG_EVERY=7", "Model.backend=xla") == ["done"] * 2
    assert states("Sweep.seeds=[0]", "Sweep.sample_tokens=64") == ["to score"]

    # An earlier version's result says only which config gave it, and its figures need not be today's.
    first, second = sorted(copy.glob("*/seed_*/result.json"))
    expected = json.loads(first.read_bytes())
    old = {name: expected[name] for name in ("config", "curves")} | {"bits_per_byte": 0.5, "device": "an H100"}
    first.write_text(json.dumps(old))
    untouched = snapshot(first.parent / "checkpoints") | snapshot(second.parent)
    status, log = sweep(good_arm, copy)
    assert status == 0 and "[1/1]" in log
    assert snapshot(first.parent / "checkpoints") | snapshot(second.parent) == untouched
    assert results(copy)[0]["bits_per_byte"] == expected["bits_per_byte"] and results(copy)[0]["device"] == "an H100"


@pytest.mark.usefixtures("without_plots")
def test_a_run_whose_scores_are_not_finite_fails_the_sweep(good_arm, copy, monkeypatch):
    sound = Run.weights
    monkeypatch.setattr(Run, "weights", lambda run: jax.tree.map(lambda x: x * np.nan, sound(run)))
    status, log = sweep(good_arm, copy, *sets("Sweep.seeds=[0]", "Sweep.sample_tokens=64"))
    assert status == 1 and "loss is not finite" in log and table(copy)[0]["seeds"] == "0"


def test_a_sweep_says_beforehand_that_raising_steps_parts_its_runs(good_arm, copy, capsys):
    def notice(*bindings):
        assert main(["sweep", *good_arm, f"--workdir={copy}", "--dry-run", *sets("STEPS=80", *bindings)]) == 0
        return capsys.readouterr().out

    assert "do not compare" not in notice()
    assert "differ in the learning-rate schedule" in notice("Sweep.seeds=[0, 2]")


@given(
    st.sampled_from(["cosine", "linear", "constant"]),
    st.lists(st.integers(1, 5), min_size=1, max_size=3, unique=True).map(sorted),
    st.booleans(),
)
@settings(max_examples=15)
def test_earlier_schedules_are_read_from_the_logged_rates(tmp_path_factory, decay, stops, is_recorded):
    """The run trains to 10 times each of `stops`, each time with a STEPS that lies 10 further, and then to 70."""
    stretches = [
        *({"steps": 10 * stop + 10, "until_step": 10 * stop} for stop in stops),
        {"steps": 70, "until_step": 70},
    ]
    run = Run(tmp_path_factory.mktemp("run"))
    with run.metrics_file.open("w") as log:
        for step in range(10, 71, 10):
            total = next(each["steps"] for each in stretches if step <= each["until_step"])
            done = (step - 1) / (total - 1)
            left = {"cosine": (1 + np.cos(np.pi * done)) / 2, "linear": 1 - done, "constant": 1}[decay]
            log.write(json.dumps({"step": step, "learning_rate": 0.1 + 0.9 * left}) + "\n")
    run.manifest = lambda: {"schedule_steps": [each["steps"] for each in stretches] if is_recorded else None}
    experiment = Experiment(optimizer=Optimizer(1, 0, decay), training=Training(steps=70))
    expected = stretches[:-1] if is_recorded else [stretches[-2] | {"steps": None}]
    assert earlier_schedules(run, experiment) == ([] if decay == "constant" else expected)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.booleans()), max_size=6))
@settings(max_examples=40)
def test_runs_in_one_group_agree_on_all_that_they_share(runs):
    groups = comparable_groups(runs)
    assert sorted(index for group in groups for index in group) == [*range(len(runs))]
    for group in groups:
        assert all(len({runs[index][name] for index in group if name in runs[index]}) <= 1 for name in "abc")
    if all(len({run[name] for run in runs if name in run}) <= 1 for name in "abc"):
        assert len(groups) <= 1


@pytest.mark.usefixtures("without_plots")
def test_runs_from_different_bases_get_their_own_tables(good_arm, copy):
    for step, path in enumerate(sorted(copy.glob("*/seed_*/result.json"))):
        base = {"name": "base", "revision": step, "fingerprint": f"weights{step}"}
        edit_json(path, lambda result, base=base: result["training"].update(base=base))
    assert sweep(good_arm, copy)[0] == 0
    rows = [(row["group"], row["seeds"], float(row["bits_per_byte"])) for row in table(copy)]
    assert rows == [(str(number), "1", result["bits_per_byte"]) for number, result in enumerate(results(copy), 1)]
    assert "Started from: base at step 1" in (copy / "results.md").read_text().partition("## Results, group 2")[2]
    assert all("_group_" in path.name for path in (copy / "plots").iterdir())


def test_arms_without_attention_get_empty_cells_and_no_lines(finished, tmp_path, monkeypatch):
    def arm(entropy, distance, curve):
        result = results(finished)[0]
        result |= {"entropy_bits": entropy, "entropy_share": entropy}
        result["heads"] |= {"mean_distance": distance, "distance_profile": [[[1, 0]]] if distance else []}
        result["curves"]["entropy_bits"] = [curve] * len(result["curves"]["step"])
        result["extrapolation"] = [result | {"context": 64, "multiple": 2, "entropy_bits": curve}]
        return result

    arms = {"recurrent": arm([], [], None), "hybrid": arm([[1, 2], [6]], [[None, None], [5]], 3)}
    drawn = []
    monkeypatch.setattr("attnlab.reports.sweep.to_png", lambda figure: drawn.append(figure) or b"a picture")
    text = write_report(tmp_path, [Outcome(name, {}, 0, Path(name), result, {}, None) for name, result in arms.items()])
    columns = ("entropy_bits", "mean_distance", "entropy_bits_at_2x")
    assert [[row[name] for name in columns] for row in table(tmp_path)] == [["", "", ""], ["3.0", "5.0", "3.0"]]
    assert (
        "nan" not in text and "unsupported" not in text and " ".join(text.split()).endswith("recurrent - hybrid 3.00")
    )
    assert [len(figure.legends[0].texts) for figure in drawn] == [2, 1, 2, 1, 2]
    tags = EventAccumulator(str(tmp_path / "hparams/recurrent")).Reload().Tags()["tensors"]
    assert "hparams/bits_per_byte" in tags and "hparams/entropy_bits" not in tags

    monkeypatch.setattr(sweep_plots, "curves", mock.Mock())
    alone = sweep_plots.figures({"recurrent": [arms["recurrent"]]})
    assert list(alone) == ["training_loss", "loss_by_position", "extrapolation"]


@pytest.mark.usefixtures("without_plots")
def test_a_sweep_loses_nothing_of_the_users_and_leaves_nothing_stale(good_arm, copy, tmp_path, capsys):
    for name in ("results.md", "report.html", "results.csv", "plots/extrapolation.png", "logs"):
        folder = tmp_path / name.replace("/", "_")
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("mine")
        assert sweep(good_arm, folder)[0] == 1 and f"has its own {name}" in capsys.readouterr().err
        assert snapshot(folder) == {folder / name: b"mine"}

    kept = [copy / "plots/mine.png", copy / "logs/notes", next(copy.glob("hparams/*/seed_0")) / "notes"]
    for path in (*kept, copy / "results.md"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert sweep(good_arm, copy, "--set=Sweep.seeds=[0]")[0] == 0
    assert all(path.read_text() == "mine" for path in kept)
    assert list(snapshot(next(copy.glob("replaced-*"))).values()) == [b"mine"]
    assert "## Results" in (copy / "results.md").read_text()
    assert [path.parent.name for path in copy.glob("hparams/*/*/events*")] == ["seed_0"]


def test_new_arms_follow_an_older_sweeps_open_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/stored_runs/format_1")
    shutil.copytree("window_with_sinks", tmp_path / "base/seed_0")
    with mock.patch("attnlab.cli.sweep.run_jobs", side_effect=KeyboardInterrupt) as run_jobs:
        main(["sweep", "--config=window_with_sinks/config.gin", f"--workdir={tmp_path}", "--set=Sweep.seeds=[0, 1]"])
    with mock.patch("attnlab.training.loop.train", side_effect=InputError("stop")) as trained:
        assert run_jobs.call_args.args[0][1]() == "stop"
    new = trained.call_args.args[0]
    assert (new.model.sink_positions, new.data.splitting, new.objective.document_end) == ("text", "documents", "start")


@pytest.mark.thorough
@pytest.mark.usefixtures("without_plots")
def test_raising_steps_with_some_arms_finished_parts_the_table(good_arm, copy):
    assert sweep(good_arm, copy, *sets("STEPS=60", "Sweep.seeds=[0, 1, 2]"))[0] == 0
    assert [(row["group"], row["seeds"]) for row in table(copy)] == [("1", "2"), ("2", "1")]
    assert "Up to step 40, the learning rate followed the schedule of STEPS=40" in (copy / "results.md").read_text()


@pytest.mark.thorough
@pytest.mark.usefixtures("without_plots", "without_plots")
def test_training_the_base_further_parts_the_table(tmp_path):
    flags = make_project(tmp_path)
    tuning = [*flags, f"--model={tmp_path / 'base'}", "--set=Sweep.multiples=[]"]
    for base_steps, seeds in ((2, [0]), (12, [0, 1])):
        assert train(flags, tmp_path / "base", f"STEPS={base_steps}") == 0
        status, log = sweep(tuning, tmp_path / "sweep", f"--set=Sweep.seeds={seeds}")
        assert status == 0
    assert "differ in the weights of" in log
    assert [(row["group"], row["seeds"]) for row in table(tmp_path / "sweep")] == [("1", "1"), ("2", "1")]


@pytest.mark.thorough
@pytest.mark.usefixtures("without_plots")
def test_arms_of_different_lengths_score_the_same_targets(good_arm, tmp_path):
    axes = sets("Sweep.bindings={'SEQ_LEN': [8, 32]}", "Sweep.multiples=[1, 2]", "Sweep.seeds=[0]")
    assert sweep(good_arm, tmp_path, *axes, *sets("Model.positions=@Rope()", "STEPS=2"))[0] == 0
    short, long = table(tmp_path)
    assert (short["group"], short["tokens"], short["tokens_at_2x"]) == (long["group"], "96", long["tokens_at_1x"])
    report = (tmp_path / "results.md").read_text()
    assert "mean context" in report and "column by column: 5 to 8; 13 to 16; 29 to 32; 61 to 64" in report


USERS_PATTERN = """
import dataclasses
import attnlab

@dataclasses.dataclass(frozen=True)
class Near:
    def parts(self, queries):
        return attnlab.Window({}).parts(queries)
"""


@pytest.fixture
def users_sweep(tmp_path, monkeypatch):
    """Two overlays, each with a pattern from its own `near.py`."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for size in (2, 8):
        (tmp_path / str(size)).mkdir()
        (tmp_path / f"{size}/near.py").write_text(USERS_PATTERN.format(size))
        (tmp_path / f"{size}/near_{size}.gin").write_text("import near\nModel.attention = @Near()")
    overlays = [str(tmp_path / f"{size}/near_{size}.gin") for size in (2, 8)]
    yield [*make_project(tmp_path), *sets(f"Sweep.overlays={overlays}", "Sweep.seeds=[0]", "Sweep.multiples=[]")]
    sys.modules.pop("near", None)


def test_arms_that_differ_only_in_the_users_code_are_distinct(users_sweep, tmp_path):
    assert sweep(users_sweep, tmp_path / "sweep", "--dry-run")[0] == 0


USERS_SEAMS = """
import dataclasses
import optax
import attnlab

class Sgd(attnlab.Algorithm):
    def build(self, settings, schedule, decay_mask):
        return optax.sgd(0.1)  # it reads no schedule, so no rate is logged

@dataclasses.dataclass(frozen=True, kw_only=True)
class Small(attnlab.LossTerm):
    def __call__(self, inputs):
        return (inputs.output.hidden**2).mean(axis=-1)

class Marker(attnlab.Callback):
    def __init__(self, name: str = "called"):
        self.file = name  # so its settings cannot be saved

    def on_start(self, folder, step, manifest):
        (folder / self.file).touch()
"""


@pytest.fixture
def varied_sweep(tmp_path, monkeypatch):
    """An ordinary arm, and one for each seam. Their modules are named by --import."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "seams.py").write_text(USERS_SEAMS)
    overlays = {
        "dense": "",
        "recurrent": "Model.attention = @Recurrent",
        "sgd": "Optimizer.algorithm = @Sgd()",
        "regularised": "Training.loss_terms = [@Small(), @ZLoss()]",
        "watched": "Training.callbacks = [@Marker()]",
    }
    for name, binding in overlays.items():
        (tmp_path / f"{name}.gin").write_text(binding)
    paths = [str(tmp_path / f"{name}.gin") for name in overlays]
    imports = [f"--import={path}" for path in (tmp_path / "seams.py", ROOT / "tests/unusual_mixers.py")]
    grid = sets(f"Sweep.overlays={paths}", "Sweep.seeds=[0]", "Sweep.multiples=[1]")
    yield [*make_project(tmp_path), *imports, *grid]
    sys.modules.pop("seams", None)


def test_arms_may_differ_in_any_seam_and_their_jobs_get_the_users_modules(varied_sweep, tmp_path):
    with mock.patch("attnlab.cli.sweep.run_jobs", side_effect=KeyboardInterrupt) as run_jobs:
        sweep(varied_sweep, tmp_path / "sweep")
    started = run_jobs.call_args.args[0]
    assert [job.folder.parent.name for job in started] == ["dense", "recurrent", "sgd", "regularised", "watched"]
    assert all(str(tmp_path / "seams.py") in job.modules for job in started)


@pytest.mark.thorough
def test_arms_that_differ_in_any_seam_run_in_their_own_processes_and_share_a_table(varied_sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert main(["sweep", *varied_sweep, f"--workdir={tmp_path / 'sweep'}"]) == 0
    rows = {row["arm"]: row for row in table(tmp_path / "sweep")}
    assert {row["group"] for row in rows.values()} == {"1"} and (tmp_path / "sweep/watched/seed_0/called").exists()
    assert [name for name, row in rows.items() if not row["entropy_bits"]] == ["recurrent"]
    assert [name for name, row in rows.items() if row["bits_per_byte"] == rows["dense"]["bits_per_byte"]] == [
        "dense",
        "watched",
    ]


@pytest.mark.thorough
@pytest.mark.usefixtures("without_plots")
def test_an_edited_pattern_is_named_and_its_old_score_is_not_kept(users_sweep, tmp_path, capsys, monkeypatch):
    assert sweep(users_sweep, tmp_path / "sweep")[0] == 0
    narrow, wide = table(tmp_path / "sweep")
    assert narrow["group"] == wide["group"] and float(narrow["entropy_bits"]) <= 1 < float(wide["entropy_bits"])
    (tmp_path / "8/near.py").write_text(USERS_PATTERN.format("1 + 1"))
    assert sweep(users_sweep, tmp_path / "sweep")[0] == 1 and "8/near.py" in capsys.readouterr().err
    monkeypatch.setenv("ATTNLAB_ALLOW_CHANGED_CODE", "1")
    assert "[1/1]" in sweep(users_sweep, tmp_path / "sweep")[1]
    assert float(table(tmp_path / "sweep")[1]["entropy_bits"]) <= 1


@pytest.mark.usefixtures("without_plots")
def test_a_sweep_killed_half_way_gives_the_same_scores(good_arm, finished, tmp_path):
    first_run = next(finished.glob("*/seed_0/result.json")).parent
    shutil.copytree(first_run, tmp_path / first_run.relative_to(finished))
    command = ["-m", "attnlab", "sweep", *good_arm, f"--workdir={tmp_path}"]
    process = start(*command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, start_new_session=True)
    while not any(len(metrics(run)) >= 21 for run in tmp_path.glob("*/seed_1")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert len(results(tmp_path)) == 1
    status, log = sweep(good_arm, tmp_path)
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
