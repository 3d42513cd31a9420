"""Training and evaluation on meshes of simulated devices."""

import functools
import itertools
import json

import jax
import numpy as np
import pytest
from runs import evaluate, losses, make_project, metrics, sets, train
from small_models import randomised, small

import attnlab
from attnlab import Alibi, InputError, Learned, Linformer, Perceiver, Strided, TopK, Window
from attnlab.cli.main import main
from attnlab.data.batches import Batch
from attnlab.evaluation.heads import head_means
from attnlab.models.weights import weights_of
from attnlab.sharding import chunks
from attnlab.sharding.mesh import AXES, Work, fitted, make_mesh
from attnlab.sharding.placement import place_batch, place_weights
from attnlab.training import compiling
from attnlab.training.compiling import CompiledStep
from attnlab.training.plan import Plan
from attnlab.training.step import State, Stepper

MESHES = [{axis: 8} for axis in AXES] + [{a: 2, b: 4} for a, b in itertools.combinations(AXES, 2)]
MODELS = {
    "dense": {"dropout": 0.2, "mlp_chunk": 24},
    "window": {"attention": Window(5, sinks=2), "positions": Alibi(), "remat": "full"},
    "strided": {"attention": Strided(4), "positions": attnlab.Sinusoidal(), "remat": True},
    "dilated": {"attention": attnlab.Dilated(3, 2), "positions": Learned(), "bias": True},
    "prefix": {"attention": attnlab.Prefix(5), "tie_embeddings": False},
    "topk": {"attention": TopK(4), "positions": Alibi()},
    "linformer": {"attention": Linformer(2, chunk=4, window=5, sharing="none")},
    "perceiver-ar": {"attention": Perceiver(16), "layers": 2},
    "encoder": {"shape": "encoder", "attention": (Window(5, causal=False), Strided(4, causal=False)), "layers": 2},
    "encoder-linformer": {"shape": "encoder", "attention": Linformer(6, causal=False)},
    "perceiver-io": {"shape": "encoder", "attention": Perceiver(6), "layers": 3},
    "encoder-decoder": {"shape": "encoder_decoder"},
}


def one_step(name, sizes):
    config = small(**{"layers": 1, "heads": 8, "head_dim": 4, "vocab_size": 24, "max_length": 64} | MODELS[name])
    rng, mesh = np.random.default_rng(0), make_mesh({"data": 1} | sizes)
    tokens, targets, source = rng.integers(24, size=(3, 8, 64))
    ids = np.stack([np.searchsorted(np.sort(rng.integers(1, 56, 2)), np.arange(64), "right") + 1 for _ in range(8)])
    ids[:3, -5:] = 0
    batch = Batch(tokens, ids, targets, ids > 0, *((source, ids[:, ::-1]) if "decoder" in name else ()))
    batch = place_batch(mesh, 8, lambda own: jax.tree.map(lambda x: x[own], batch))
    state = State(place_weights(mesh, weights_of(randomised(config))), (), {})
    with jax.set_mesh(mesh):
        loss, gradients, heads, _ = jax.jit(Stepper(attnlab.Experiment(config)).gradients)(
            state, batch, jax.random.key(0)
        )
    return jax.device_get((loss, gradients, head_means(heads)))


on_one_device = functools.cache(lambda name: one_step(name, {}))


@pytest.mark.sampled(9)
@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_mesh_gives_one_devices_loss_gradients_and_entropy(name, mesh, capfd):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), one_step(name, mesh), on_one_device(name)
    )
    assert "Involuntary" not in capfd.readouterr().err  # XLA says so when it must copy an array to every device


def test_a_run_trains_resumes_and_is_scored_on_any_mesh(tmp_path, capsys):
    project, common = make_project(tmp_path), ["Optimizer.decay=constant", "Training.accumulation=2"]
    assert train(project, tmp_path / "one", *common, "STEPS=4") == 0
    for steps, mesh in ((2, {"fsdp": 2, "context": 2, "tensor": 2}), (4, {"data": 2, "context": 4})):
        assert train(project, tmp_path / "many", *common, f"STEPS={steps}", f"MESH={mesh}") == 0
    for name in ("loss", "entropy_bits"):
        np.testing.assert_allclose(
            *([line[name] for line in metrics(tmp_path / n)] for n in ("many", "one")), atol=1e-4
        )
    flags = ["--batch-size=2", "--heads"]
    sharded = evaluate(capsys, tmp_path / "many", *flags, "--set=MESH={'fsdp': 2, 'context': 2, 'tensor': 2}")
    alone = evaluate(capsys, tmp_path / "one", *flags, "--set=MESH={'data': 1}")
    assert sharded["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    np.testing.assert_allclose(sharded["heads"]["mean_distance"], alone["heads"]["mean_distance"], atol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "work", "cause", "nearest"),
    [
        ({"fsdp": 16}, Work(16, 64, 4), "16 devices, and there are 8", {"data": 1, "fsdp": 8}),
        ({"tensor": 8}, Work(8, 64, 4), "4 key/value heads", {"data": 2, "tensor": 4}),
        ({"context": 8}, Work(2, 100, 4), "100 tokens", {"data": 2, "context": 4}),
        ({}, Work(6, 64, 4), "6 sequences", {"data": 6}),
        ({"context": 2}, Work(1, 64, 4), "1 sequences", {"data": 1, "context": 8}),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest_that_does(sizes, work, cause, nearest):
    with pytest.raises(InputError, match=cause) as refusal:
        fitted(sizes, work, 8)
    assert str(refusal.value).endswith(f"MESH={nearest}.") and fitted(nearest, work, 8)


@pytest.mark.parametrize(("length", "count"), [(24, 1), (24, 4), (24, 6), (25, 7)])
def test_chunks_join_to_what_was_cut(length, count):
    x = np.random.default_rng(0).integers(1, 99, (2, length, 3))
    with jax.sharding.use_abstract_mesh(make_mesh({"context": 4}).abstract_mesh):
        pieces = chunks.cut(x, count)
        np.testing.assert_array_equal(chunks.join(pieces, length), x)
    assert len(pieces) == count and pieces.sum() == x.sum()


def compiled_step(mesh, length, **settings):
    model = attnlab.Model(attention=Window(16), layers=2, **settings)
    experiment = attnlab.Experiment(
        model, objective=attnlab.Objective(length, task=attnlab.Copy(2)), training=attnlab.Training(batch_size=8)
    )
    return CompiledStep(Plan.of(experiment), make_mesh({"data": 1} | mesh))


@pytest.mark.parametrize(("axis", "length", "width"), [("fsdp", 256, 512), ("context", 16384, 64)])
def test_memory_on_each_device_falls_in_proportion(axis, length, width):
    two, eight = (compiled_step({axis: size}, length, width=width).advance.memory_analysis() for size in (2, 8))
    assert eight.output_size_in_bytes == pytest.approx(two.output_size_in_bytes / 4, rel=0.03)
    assert (
        eight.temp_size_in_bytes < (0.3 if axis == "context" else 0.5) * two.temp_size_in_bytes
    )  # FSDP gathers weights


def test_a_dry_run_reports_and_writes_nothing(tmp_path, capsys):
    flags = [make_project(tmp_path)[0], *sets("Objective.task=@Copy()", "Copy.length=4", "SEQ_LEN=2048")]
    assert main(["train", *flags, "--dry-run", f"--workdir={tmp_path / 'run'}", "--set=BATCH_SIZE=1000"]) == 0
    rows = dict(line.rsplit("  ", 1) for line in capsys.readouterr().out.splitlines()[3:])
    values = {name.strip(): value.strip() for name, value in rows.items()}
    weights = 4 * 16 * 16 + 3 * 16 * 64 + 257 * 16
    assert values["parameters"] == f"{weights + 48:,}" and not (tmp_path / "run").exists()
    assert values["TFLOP a step"] == f"{1000 * 2048 * (6 * weights + 6 * 16 * 2049) / 1e12:.3f}"
    assert float(values["GB on each device"]) > 1000 * 2048 * 16 * 4 / 1e9


def test_running_out_of_memory_names_what_helps():
    with pytest.raises(InputError, match=r"Out of memory.*Model\.remat"), compiling.advice_on_memory():
        jax.block_until_ready(jax.jit(lambda x: jax.numpy.tile(x, (2**23, 2**23)))(np.ones((1, 2))))


def test_checkpoints_kept_elsewhere_resume_in_a_new_folder_and_serve_one_run(tmp_path, capsys):
    project, elsewhere = make_project(tmp_path), f"Training.checkpoint_folder='{tmp_path / 'bucket'}'"
    for folder, steps in (("first", 2), ("second", 4)):
        assert train(project, tmp_path / folder, elsewhere, f"STEPS={steps}") == 0
    assert [step for step, _ in losses(tmp_path / "second")] == [3, 4] and not (tmp_path / "first/checkpoints").exists()
    assert evaluate(capsys, tmp_path / "first")["step"] == 4
    assert train(project, tmp_path / "third", elsewhere, "SEED=1") == 1
    assert "bucket holds another run" in capsys.readouterr().err
    assert json.loads((tmp_path / "bucket/model.json").read_text())["training"]["seed"] == 0


def test_a_chunked_mlp_gives_the_whole_ones_gradients():
    tokens = np.random.default_rng(0).integers(20, size=(2, 23))
    gradient = jax.jit(jax.value_and_grad(lambda model: (model(tokens) ** 2).mean()))
    whole, chunked = (jax.tree.leaves(gradient(randomised(small(layers=1, mlp_chunk=size)))) for size in (None, 10))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), chunked, whole)
