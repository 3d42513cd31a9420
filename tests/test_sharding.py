"""Training and evaluation on meshes of simulated devices."""

import dataclasses
import functools
import itertools
import json
import re
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from runs import evaluate, losses, make_project, metrics, sets, train
from small_models import randomised, small

import attnlab
from attnlab import Alibi, InputError, Learned, Linformer, Perceiver, Strided, TopK, Window
from attnlab.cli.config import Config, read_configs
from attnlab.cli.main import main
from attnlab.data.batches import Batch
from attnlab.evaluation.heads import head_means
from attnlab.evaluation.losses import token_losses
from attnlab.models.weights import weights_of
from attnlab.sharding import chunks
from attnlab.sharding.mesh import AXES, MeshConstraints, _arranged, as_setting, fitted, make_mesh
from attnlab.sharding.placement import place_batch, place_weights
from attnlab.training import compiling
from attnlab.training.compiling import CompiledStep
from attnlab.training.cross_entropy import summed_loss
from attnlab.training.plan import Plan
from attnlab.training.step import State, StepSpec, loss_and_gradients

MESHES = [{axis: 8} for axis in AXES] + [{a: 2, b: 4} for a, b in itertools.combinations(AXES, 2)]
MODELS = {
    "dense": {"dropout": 0.2, "mlp_chunk": 24, "bias": True},
    "window": {"attention": Window(5, sinks=2), "positions": Alibi(), "remat": "full", "mlp_chunk": 24},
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
        step = jax.jit(functools.partial(loss_and_gradients, StepSpec.of(attnlab.Experiment(config))))
        loss, gradients, sums = step(state, batch, jax.random.key(0), 0)
    return jax.device_get((loss, gradients, head_means(sums.heads)))


on_one_device = functools.cache(lambda name: one_step(name, {}))


# Every model, and every mesh of two axes. Each way of fetching keys meets `context`.
CHOSEN = {
    "dense": {"context": 2, "tensor": 4},
    "window": {"fsdp": 2, "context": 4},
    "strided": {"data": 2, "context": 4},
    "dilated": {"fsdp": 2, "tensor": 4},
    "prefix": {"data": 2, "fsdp": 4},
    "topk": {"context": 2, "tensor": 4},
    "linformer": {"context": 8},
    "perceiver-ar": {"data": 2, "context": 4},
    "encoder": {"data": 2, "tensor": 4},
    "encoder-linformer": {"fsdp": 2, "context": 4},
    "perceiver-io": {"fsdp": 8},
    "encoder-decoder": {"context": 2, "tensor": 4},
}


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(name, mesh, marks=() if CHOSEN[name] == mesh else pytest.mark.thorough)
        for name, mesh in itertools.product(MODELS, MESHES)
    ],
    ids=str,
)
def test_a_mesh_gives_one_devices_loss_gradients_and_entropy(name, mesh, capfd):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), one_step(name, mesh), on_one_device(name)
    )
    assert "Involuntary" not in capfd.readouterr().err  # XLA says so when it must copy an array to every device


@pytest.mark.parametrize(
    "first_mesh", [{"data": 1}, pytest.param({"data": 2, "context": 4}, marks=pytest.mark.thorough)], ids=str
)
def test_a_run_trains_resumes_and_is_scored_on_any_mesh(first_mesh, project, tmp_path, capsys):
    common = ["Optimizer.decay=constant", "Training.accumulation=2"]
    assert train(project, tmp_path / "one", *common, "STEPS=4") == 0
    for steps, mesh in ((2, first_mesh), (4, {"fsdp": 2, "context": 2, "tensor": 2})):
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
        ({"fsdp": 16}, MeshConstraints(16, 64, 4), "16 devices, and there are 8", {"data": 1, "fsdp": 8}),
        ({"tensor": 8}, MeshConstraints(8, 64, 4), "4 key/value heads", {"data": 2, "tensor": 4}),
        ({"context": 8}, MeshConstraints(2, 100, 4), "100 tokens", {"data": 2, "context": 4}),
        ({"data": 8}, MeshConstraints(6, 64, 4), "6 sequences", {"data": 6}),
        ({"fsdp": 2, "context": 2}, MeshConstraints(1, 64, 4), "1 sequences", {"data": 1, "context": 8}),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest_that_does(sizes, work, cause, nearest):
    with pytest.raises(InputError, match=cause) as refusal:
        fitted(sizes, work, 8)
    assert str(refusal.value).endswith(f"MESH={nearest}.") and fitted(nearest, work, 8)


@pytest.mark.parametrize(
    ("sizes", "work", "several_hosts", "chosen"),
    [
        ({}, MeshConstraints(16, 32768, 4), False, {"data": 8}),
        ({}, MeshConstraints(1, 32768, 4), False, {"data": 1, "context": 8}),
        ({}, MeshConstraints(6, 32768, 4), False, {"data": 2, "context": 4}),
        ({}, MeshConstraints(1, 2048, 4), False, {"data": 1, "context": 2}),
        ({}, MeshConstraints(6, 256, 4), False, {"data": 6}),
        ({}, MeshConstraints(1, 32769, 4), False, {"data": 1, "context": 3}),
        ({"tensor": 2}, MeshConstraints(1, 32768, 4), False, {"data": 1, "context": 4, "tensor": 2}),
        ({"context": 2}, MeshConstraints(1, 32768, 4), False, {"data": 1, "context": 2}),
        ({"data": 1}, MeshConstraints(1, 32768, 4), False, {"data": 1}),
        ({}, MeshConstraints(6, 256, 4), True, {"data": 2, "context": 4}),
    ],
)
def test_devices_that_the_batch_cannot_use_split_long_sequences_or_stay_idle(sizes, work, several_hosts, chosen):
    assert as_setting(fitted(sizes, work, 8, use_all=several_hosts)) == chosen


@pytest.mark.parametrize("config", ["gpu", "million", "7b"])
def test_the_gpu_configs_use_a_whole_host_and_say_how(config, monkeypatch):
    log = mock.Mock()
    monkeypatch.setattr("attnlab.sharding.mesh.logger.info", log)
    experiment = Config(read_configs([f"configs/{config}.gin"])).experiment()
    assert make_mesh(experiment.training.mesh, experiment.work).shape["context"] == 8
    message, *values = log.call_args.args
    assert message % tuple(values) == "MESH={'data': 1, 'context': 8}, on 8 of 8 devices."


@dataclasses.dataclass(frozen=True)
class TpuChip:
    id: int
    device_kind: str
    coords: tuple[int, int, int]
    slice_index: int
    core_on_chip = 0
    process_index = 0
    platform = "tpu"


def tpu_pod(kind, topology, slices=1):
    places = itertools.product(range(slices), np.ndindex(*topology))
    return [TpuChip(index, kind, coords, slice_index) for index, (slice_index, coords) in enumerate(places)]


@pytest.mark.parametrize(
    ("chips", "shape"),
    [
        pytest.param(tpu_pod("TPU v4", (4, 4, 4)), [8, 1, 8, 1], id="v4"),
        pytest.param(tpu_pod("TPU v5p", (2, 4, 4)), [2, 1, 8, 2], id="v5p"),
        pytest.param(tpu_pod("TPU v6 lite", (4, 4, 1)), [2, 1, 8, 1], id="v6e"),
        pytest.param(tpu_pod("TPU v6 lite", (2, 4, 1)), [3, 1, 2, 1], id="part of a host"),
        pytest.param(tpu_pod("TPU v6 lite", (4, 4, 1), slices=4), [2, 4, 8, 1], id="four slices"),
    ],
)
def test_a_mesh_may_cut_across_a_tpus_physical_axes(chips, shape):
    arranged = _arranged(chips, shape)
    assert list(arranged.shape) == shape and len(set(arranged.flat)) == arranged.size
    assert all(len({chip.slice_index for chip in ring}) == 1 for ring in arranged.reshape(shape[0] * shape[1], -1))


@pytest.mark.parametrize(("length", "count"), [(24, 1), (24, 4), (24, 6), (25, 7)])
def test_chunks_join_to_what_was_cut(length, count):
    x = np.random.default_rng(0).integers(1, 99, (2, length, 3))
    pieces = chunks.cut(x, count)
    np.testing.assert_array_equal(chunks.join(pieces, length), x)
    assert len(pieces) == count and pieces.sum() == x.sum()


def collectives(compiled):
    """Each collective's kind, its result's shapes, and whether it lies in a loop."""
    found = []
    for computation in compiled.as_text().split("\n\n"):
        for result, kind in re.findall(r"= (.*?) (all-[\w-]+|reduce-scatter|collective-permute)\(", computation):
            shapes = [tuple(map(int, re.findall(r"\d+", shape))) for shape in re.findall(r"\[(.*?)\]", result)]
            found += [(kind, shape, not computation.lstrip().startswith("ENTRY")) for shape in shapes]
    return found


@pytest.mark.parametrize(
    ("sizes", "batch", "dtype"),
    [
        ({"data": 2, "fsdp": 2, "context": 2}, 4, "float32"),
        ({"fsdp": 2, "context": 2, "tensor": 2}, 1, "bfloat16"),  # a batch that `fsdp` cannot split
        ({"data": 2, "context": 2, "tensor": 2}, 2, "float32"),
    ],
    ids=str,
)
def test_chunked_layers_gather_and_scatter_each_weight_once(sizes, batch, dtype, monkeypatch):
    monkeypatch.setattr("attnlab.evaluation.losses.CHUNK_LOGITS", 20 * 5)
    model = randomised(small(layers=1, mlp_chunk=5, dtype=dtype))
    structure, state = nnx.split(model.stack.blocks[0].mlp)
    weights = {"mlp": nnx.to_pure_dict(state), "unembedding": model.vocabulary.output_table}
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch, 26, 16)).astype(jax.numpy.dtype(dtype))
    targets = rng.integers(20, size=(batch, 26))

    def loss(weights, x):
        hidden = nnx.merge(structure, weights["mlp"])(x)
        per_target = np.full(targets.shape, 1 / targets.size, np.float32)
        return summed_loss(hidden, weights["unembedding"], targets, per_target).total

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    expected = jax.device_get(step(weights, x))
    mesh = make_mesh(sizes)
    with jax.set_mesh(mesh):
        weights = place_weights(mesh, weights)
        compiled = step.lower(weights, x).compile()
        actual = compiled(weights, x)
    tolerance = 1e-5 if dtype == "float32" else 3e-2
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), atol=tolerance), actual, expected
    )
    # Under `tensor`, each chunk's activations are summed. They have the chunk's leading axes, and a weight does not.
    found = collectives(compiled)
    own_batch = max(batch // (mesh.shape["data"] * mesh.shape["fsdp"]), 1)
    assert all("tensor" in sizes and shape[0] == own_batch for _, shape, in_loop in found if in_loop)
    for wanted in ("all-gather", "reduce-scatter"):
        assert sum(kind == wanted and len(shape) == 2 for kind, shape, _ in found) == len(jax.tree.leaves(weights))


def test_the_loss_needs_no_jit_under_a_mesh():
    hidden, table, targets = np.zeros((2, 4, 8), np.float32), np.ones((20, 8), np.float32), np.zeros((2, 4), int)
    with jax.set_mesh(make_mesh({"context": 2, "tensor": 2})):
        np.testing.assert_allclose(token_losses(hidden, table, targets)[0], np.full((2, 4), np.log(20)), rtol=1e-6)


def compiled_step(mesh, length, **settings):
    model = attnlab.Model(attention=Window(16), layers=1, **settings)
    experiment = attnlab.Experiment(
        model, objective=attnlab.Objective(length, task=attnlab.Copy(2)), training=attnlab.Training(batch_size=8)
    )
    return CompiledStep(Plan.of(experiment), make_mesh({"data": 1} | mesh))


@pytest.mark.parametrize(("axis", "length", "width"), [("fsdp", 256, 512), ("context", 16384, 64)])
def test_memory_on_each_device_falls_in_proportion(axis, length, width):
    two, eight = (compiled_step({axis: size}, length, width=width).logged.memory_analysis() for size in (2, 8))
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


@pytest.mark.usefixtures("without_plots")
def test_checkpoints_kept_elsewhere_resume_in_a_new_folder_and_serve_one_run(project, tmp_path, capsys):
    elsewhere = f"Training.checkpoint_folder='{tmp_path / 'bucket'}'"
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
