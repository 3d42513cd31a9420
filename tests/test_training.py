import functools
import gzip
import os
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from runs import ROOT, evaluate, events, losses, make_project, metrics, sets, snapshot, start, train

import attnlab
from attnlab.data.batches import Batch
from attnlab.evaluation import losses as loss_functions
from attnlab.models.weights import by_path
from attnlab.storage.runs import Run
from attnlab.training.cross_entropy import summed_loss
from attnlab.training.step import StepSpec, initial_state, train_step


def test_a_run_learns_and_leaves_a_whole_folder(finished, capsys):
    steps, values = zip(*losses(finished), strict=True)
    assert steps == (1, 2, 3, 4, 5, 6) and values[-1] < values[0] - 0.3
    np.testing.assert_allclose(
        [line["learning_rate"] for line in metrics(finished)],
        [1 / 300, 2 / 300, 1e-2, 7.75e-3, 3.25e-3, 1e-3],
        rtol=1e-5,
    )
    tags = set(events(finished).Tags()["tensors"])
    assert tags >= {f"train/{name}" for name in ("loss", "learning_rate", "gradient_norm", "tokens_per_second")}
    assert tags >= {
        f"attention_entropy/{name}" for name in ("bits/layer_0/head_1", "share/layer_0/head_1", "layers_by_heads")
    }
    assert tags >= {"config/text_summary", "validation/bits_per_byte", "attention_maps/layers_by_heads"}
    scores = evaluate(capsys, finished)
    assert scores["loss"] == pytest.approx(metrics(finished)[-1]["validation_loss"], abs=1e-4)
    assert np.shape(scores["entropy_bits"]) == (1, 2)


@pytest.mark.usefixtures("without_plots")
def test_the_saved_config_alone_repeats_the_run(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train([f"--config={finished / 'config.gin'}"], "again") == 0
    assert losses("again") == losses(finished)


def wait_for_step(process, folder, step):
    while len(metrics(folder)) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def test_killed_and_stopped_runs_end_with_the_uninterrupted_runs_weights(project, tmp_path):
    whole, broken, bindings = (
        tmp_path / "whole",
        tmp_path / "broken",
        ("STEPS=60", "CHECKPOINT_EVERY=3", "Model.dropout=0.1"),
    )
    command = [ROOT / "train.py", *project, *sets(*bindings)]
    on_cpu = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    assert start(*command, f"--workdir={whole}", **on_cpu).wait() == 0
    for step, number in ((9, signal.SIGKILL), (20, signal.SIGTERM), (29, signal.SIGKILL), (40, signal.SIGINT)):
        process = start(*command, f"--workdir={broken}", **on_cpu)
        wait_for_step(process, broken, step)
        process.send_signal(number)
        message = process.communicate()[1]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "resumes" in message and "Traceback" not in message
            assert Run(broken).latest_step() == metrics(broken)[-1]["step"]
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')
    assert start(*command, f"--workdir={broken}", **on_cpu).wait() == 0
    assert losses(broken) == losses(whole)
    assert [event.step for event in events(broken).Tensors("train/loss")] == list(range(1, 61))
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(attnlab.load(x)[0]) for x in (whole, broken)))


@pytest.mark.usefixtures("without_plots")
def test_raising_steps_continues_and_lowering_them_changes_nothing(project, copy):
    before = snapshot(copy)
    assert train(project, copy, "STEPS=3") == 0 and snapshot(copy) == before
    earlier = losses(copy)
    assert train(project, copy, "STEPS=8") == 0
    assert losses(copy)[:6] == earlier and [step for step, _ in losses(copy)[6:]] == [7, 8]
    assert Run(copy).manifest()["schedule_steps"] == [6, 8]


@pytest.mark.parametrize(
    ("binding", "reason"),
    [
        ("Model.width=32", "Model.width is 16, not 32"),
        ("Model.positions=@Alibi()", "Model.positions is Rope("),
        ("SEED=1", "Training.seed"),
        ("Data.validation_share=0.4", "its data"),
    ],
)
def test_another_run_is_refused_and_untouched(project, copy, capsys, binding, reason):
    before = snapshot(copy)
    assert train(project, copy, "STEPS=9", binding) == 1
    assert reason in capsys.readouterr().err and snapshot(copy) == before


@pytest.mark.usefixtures("without_plots")
def test_moved_data_is_the_same_data_and_edited_data_is_not(project, copy, tmp_path, capsys):
    moved = shutil.copytree(project[1].removeprefix("--data="), tmp_path / "moved")
    assert train([project[0], f"--data={moved}"], copy, "STEPS=8") == 0
    (moved / "new.txt").write_text("something else")
    assert train([project[0], f"--data={moved}"], copy, "STEPS=9") == 1
    assert "its data" in capsys.readouterr().err
    assert attnlab.cli.main.main(["eval", f"--model={copy}"]) == 1
    assert "data has changed" in capsys.readouterr().err


def test_folders_that_are_not_ours_or_are_in_use_are_refused(project, copy, tmp_path, capsys):
    (tmp_path / "config.gin").write_text("mine")
    assert train(project, tmp_path) == 1 and (tmp_path / "config.gin").read_text() == "mine"
    with Run(copy).locked():
        assert train(project, copy, "STEPS=9") == 1
    assert "Another process" in capsys.readouterr().err
    (copy / "model.json").write_text('{"format_version": 99}')
    assert train(project, copy) == 1 and "format version 99" in capsys.readouterr().err


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.usefixtures("without_plots")
def test_a_checkpoint_from_four_devices_continues_on_one_two_and_eight(project, tmp_path):
    common = ("BATCH_SIZE=8", "Optimizer.decay=constant")
    assert train(project, tmp_path / "one", *common, "STEPS=8") == 0
    for steps, mesh in ((2, {"data": 4}), (4, {"data": 1}), (6, {"data": 2}), (8, {})):
        assert train(project, tmp_path / "many", *common, f"STEPS={steps}", f"MESH={mesh}") == 0
    for name in ("loss", "entropy_bits"):
        np.testing.assert_allclose(
            *([line[name] for line in metrics(tmp_path / x)] for x in ("one", "many")), atol=1e-4
        )


@pytest.mark.usefixtures("without_plots")
def test_a_failed_background_save_is_an_error_and_keeps_the_last_checkpoint(project, copy, monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.StandardCheckpointHandler, "finalize", full_disk)
        assert train(project, copy, "STEPS=8", "Training.keep_checkpoints=1") == 1
    assert "No space left" in capsys.readouterr().err
    assert evaluate(capsys, copy)["step"] == 6


def test_divergence_stops_the_run_and_saves_nothing_bad(project, tmp_path, capsys):
    assert train(project, tmp_path, "LEARNING_RATE=1e30", "CHECKPOINT_EVERY=1") == 1
    assert "diverged at step 1" in capsys.readouterr().err and Run(tmp_path).latest_step() is None


class WithTables(attnlab.Attention):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.gains = nnx.Variable(jnp.ones((2, 8)))
        self.order = jnp.arange(8)[::-1]

    def mix(self, q, k, v, context):
        return super().mix(q * self.gains[...], k[..., self.order], v, context)


class CountsItsCalls(WithTables):
    def mix(self, q, k, v, context):
        self.gains[...] += 1
        return super().mix(q, k, v, context)


def test_only_params_are_trained():
    model = attnlab.Model(attention=WithTables, layers=1, width=16, heads=2, vocab_size=9)
    spec = StepSpec.of(attnlab.Experiment(model))
    tokens = np.random.default_rng(0).integers(0, 9, (2, 2, 12))
    batch = Batch(tokens[0], np.ones((2, 12), int), tokens[1], tokens[1] >= 0)
    state = jax.jit(functools.partial(initial_state, spec))(0, {})
    trained, _ = jax.jit(functools.partial(train_step, spec))(state, batch, 0, 0)
    before, after = by_path(state.weights), by_path(trained.weights)
    assert {path[-1] for path in before if np.array_equal(before[path], after[path])} == {"gains", "order"}


def test_a_layer_that_changes_its_variables_is_refused(tmp_path):
    model = attnlab.Model(attention=CountsItsCalls, layers=1, width=16, heads=2)
    with pytest.raises(attnlab.InputError, match=r"changes stack\.blocks\.0\.attention\.gains"):
        attnlab.train(attnlab.Experiment(model), tmp_path)


def test_the_chunked_loss_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(loss_functions, "CHUNK_LOGITS", 200)
    rng = np.random.default_rng(0)
    hidden, table, weights = (rng.standard_normal(shape, np.float32) for shape in ((2, 23, 8), (17, 8), (2, 23)))
    targets = rng.integers(0, 17, (2, 23))

    def plain(hidden, table):
        return 3 * (optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets) * weights).sum()

    def chunked(hidden, table):
        return 3 * summed_loss(hidden, table, targets, weights).total

    results = [jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, table) for loss in (plain, chunked)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.asarray(a), np.asarray(b), atol=1e-4), *results)
    np.testing.assert_allclose(jax.jit(chunked)(hidden, table), results[0][0], atol=1e-4)


def test_full_logits_never_exist():
    shapes = [
        ((1, 65_536, 64), jnp.float32),
        ((50_000, 64), jnp.float32),
        ((1, 65_536), jnp.int32),
        ((1, 65_536), jnp.float32),
    ]
    compiled = (
        jax.jit(jax.grad(lambda *arrays: summed_loss(*arrays).total, (0, 1)))
        .lower(*(jax.ShapeDtypeStruct(*x) for x in shapes))
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 65_536 * 50_000 * 4 / 10


@pytest.mark.parametrize("overlay", ["linformer", pytest.param("perceiver", marks=pytest.mark.thorough)])
def test_encoders_train_and_are_scored(project, tmp_path, capsys, overlay):
    flags = ["--config=configs/encoder.gin", *project, f"--config=configs/attention/{overlay}.gin"]
    assert train(flags, tmp_path, "Model.layers=2", "STEPS=12", "CHECKPOINT_EVERY=12") == 0
    scores = evaluate(capsys, tmp_path, project[1], "--heads")
    assert scores["loss"] < losses(tmp_path)[0][1] - 1 and scores["heads"]["mean_distance"][0] == [None, None]


def test_an_encoder_decoder_learns_pairs_that_need_the_source(project, tmp_path, capsys):
    words = ["a b c d", "e f g h", "d c b a", "h g f e"]
    rows = "".join(f"{source},{words[index - 1]}\n" for index, source in enumerate(words))
    (tmp_path / "pairs.csv").write_text("source,target\n" + rows)
    bindings = (
        "Model.shape=encoder_decoder",
        "Model.width=32",
        "STEPS=150",
        "CHECKPOINT_EVERY=150",
        "LOG_EVERY=50",
        "SEQ_LEN=16",
    )
    flags = [project[0], f"--data={tmp_path / 'pairs.csv'}", f"--set=Data.validation_source={tmp_path / 'pairs.csv'}"]
    assert train(flags, tmp_path / "run", *bindings) == 0
    scores = evaluate(capsys, tmp_path / "run")
    assert scores["bleu"] == pytest.approx(100) and scores["layers"] == ["encoder_0", "decoder_0", "cross_0"]


@pytest.mark.parametrize(("attention", "pairs"), [("None", 32 * 33 // 2), ("@Window()", 1 + 2 + 3 + 29 * 4)])
@pytest.mark.usefixtures("without_plots")
def test_mfu_counts_weights_and_visible_pairs(attention, pairs, tmp_path, monkeypatch):
    # The last step validates, and a trace of every Python call in compiling that takes longer than the whole run.
    without_python_calls = jax.profiler.ProfileOptions()
    without_python_calls.python_tracer_level = 0
    monkeypatch.setattr(
        "jax.profiler.trace", functools.partial(jax.profiler.trace, profiler_options=without_python_calls)
    )
    project = make_project(tmp_path)[:1]
    window = ["Window.size=4"] * (attention != "None")
    bindings = [
        "Objective.task=@Copy()",
        "Copy.length=4",
        "STEPS=2",
        "Training.peak_tflops=0.5",
        "Model.remat=True",
        "Model.mlp_chunk=32",
    ]
    flags = [*project, *["--profile"] * (attention == "None")]
    assert train(flags, tmp_path / "run", f"Model.attention={attention}", *window, *bindings) == 0
    line, weights = metrics(tmp_path / "run")[-1], 4 * 16 * 16 + 3 * 16 * 64 + 257 * 16
    a_token = line["model_tflops"] * 1e12 / line["tokens_per_second"]
    assert a_token == pytest.approx(6 * weights + 12 * 16 * pairs / 32) and line["mfu"] == 2 * line["model_tflops"]
    assert [step for step, _ in losses(tmp_path / "run")] == [1, 2]
    traces = list((tmp_path / "run").rglob("perfetto_trace.json.gz"))
    assert len(traces) == ("--profile" in flags) and all(
        b'"train"' in gzip.decompress(each.read_bytes()) for each in traces
    )
