"""Scanning over stacked layers computes what applying them one by one does, and compiles each only once."""

import functools
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from runs import evaluate, metrics, train
from small_models import randomised, small

import attnlab
from attnlab import Causal, InputError, Linformer, Perceiver, TopK, Window
from attnlab.data.batches import Batch
from attnlab.data.tokenizers import load_tokenizer
from attnlab.models.build import abstract_model
from attnlab.models.stacking import LayerStacking
from attnlab.models.weights import weights_of
from attnlab.training.step import StepSpec, initial_state, train_step

TOKENS = np.random.default_rng(0).integers(20, size=(2, 12))
IDS = np.array([[1] * 5 + [2] * 4 + [0] * 3, [1] * 12])
TIED = Linformer(2, chunk=4, window=5, sharing="layerwise")


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


class Counting(attnlab.Attention):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.calls = nnx.Variable(0.0 * self.query.kernel[0, 0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"layers": 5}, [(0, 1, 5)]),
        ({"layers": 8, "attention": (Window(4), Window(4), Causal())}, [(0, 3, 2), (6, 1, 2)]),
        ({"layers": 4, "attention": (Causal(), Window(4), Window(4), Window(4))}, [(1, 1, 3)]),
        ({"layers": 2, "positions": (attnlab.Rope(), attnlab.NoPositions())}, []),
        ({"layers": 4, "attention": Perceiver(4), "shape": "encoder"}, [(1, 1, 2)]),
        ({"layers": 2, "attention": Counting}, []),
    ],
)
def test_only_like_layers_are_scanned_over(settings, expected):
    stack = attnlab.stack_layers(abstract_model(small(**settings))).stack
    assert [(repeat.first, repeat.period, repeat.count) for repeat in stack.repeats] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": 2, "attention": TIED, "backend": "reference"},
        thorough({"layers": 5, "attention": (TopK(3), Causal())}),
        thorough({"layers": 4, "attention": (Window(4, sinks=1), Causal()), "remat": True, "mlp_chunk": 8}),
        thorough({"layers": 3, "attention": Perceiver(6), "remat": "full"}),
        thorough({"layers": 4, "attention": Perceiver(3), "shape": "encoder"}),
        thorough({"layers": 2, "shape": "encoder_decoder", "positions": attnlab.Learned(), "norm_first": False}),
    ],
)
def test_outputs_statistics_and_gradients_are_those_of_the_unstacked_model(settings):
    model = randomised(small(dropout=0.1, **settings))
    source = {"source": TOKENS, "source_segment_ids": IDS} if model.config.shape == "encoder_decoder" else {}

    def results(stacking):
        def loss(weights):
            output = nnx.merge(stacking.graphdef, weights).read(TOKENS, IDS, key=jax.random.key(0), **source)
            entropies = {name: stats.entropy for name, stats in output.stats.items()}
            return (output.hidden**2).mean() + optax.tree.sum(entropies) / 100, (output.hidden, entropies)

        gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(stacking.stack(weights_of(model)))
        return stacking.unstack(gradients), outputs

    assert LayerStacking.of(model).groups
    expected = results(LayerStacking.of(model, enabled=False))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), results(LayerStacking.of(model)), expected)


def compiled_size(layers, **optimizer):
    """The number of operations that are left for the compiler's backend, which its time follows."""
    model = small(layers=layers, backend="reference", scan_layers=True)
    spec = StepSpec.of(attnlab.Experiment(model, optimizer=attnlab.Optimizer(**optimizer)))
    state = spec.stacking.stack(jax.eval_shape(functools.partial(initial_state, spec), 0, {}))
    step = jax.jit(functools.partial(train_step, spec))
    return step.lower(state, Batch(TOKENS, IDS, TOKENS, IDS > 0), 0, 0).compile().as_text().count("\n")


def test_a_compiled_step_does_not_grow_with_depth():
    assert compiled_size(12) < 1.05 * compiled_size(3)


def test_an_optimiser_that_works_on_whole_matrices_never_sees_stacked_ones():
    muon = attnlab.Optimizer(algorithm="contrib.muon")
    assert StepSpec.of(attnlab.Experiment(small(scan_layers=True))).stacking.groups
    assert not StepSpec.of(attnlab.Experiment(small(scan_layers=True), optimizer=muon)).stacking.groups


def test_what_needs_each_layers_weights_refuses_a_stacked_model(tmp_path):
    model, tokenizer = attnlab.stack_layers(abstract_model(small(vocab_size=257))), load_tokenizer("bytes")
    with pytest.raises(InputError, match="stack_layers"):
        attnlab.generate(model, tokenizer, "a")
    with pytest.raises(InputError, match="stack_layers"):
        attnlab.export(model, tokenizer, tmp_path)


@pytest.mark.usefixtures("without_plots")
@pytest.mark.parametrize("mesh", ["{'data': 1}", thorough("{'data': 1, 'fsdp': 2, 'context': 2, 'tensor': 2}")])
def test_a_scanned_run_resumes_unscanned_and_both_log_the_same(mesh, project, tmp_path, capsys):
    sizes = "Model.layers=2", "Model.backend=reference", "STEPS=4", f"MESH={mesh}"
    scanned, unscanned = tmp_path / "scanned", tmp_path / "unscanned"
    assert train(project, scanned, *sizes, "Model.scan_layers=True") == 0
    shutil.copytree(scanned, unscanned)
    shutil.rmtree(unscanned / "checkpoints/4")
    assert train(project, unscanned, *sizes) == 0
    for name in ("loss", "gradient_norm", "weight_norm", "entropy_bits", "validation_loss"):
        assert metrics(scanned)[-1][name] == pytest.approx(metrics(unscanned)[-1][name], rel=1e-5)
    if "fsdp" in mesh:
        ours, theirs = (evaluate(capsys, run, "--batch-size=4") for run in (scanned, unscanned))
        np.testing.assert_allclose(ours["entropy_bits"], theirs["entropy_bits"], rtol=1e-4)
