import math

import jax
import numpy as np
import pytest
import truth
from backends import XLA, random_packing
from flax import nnx
from runs import evaluate, make_project, train
from scipy.special import log_softmax

import attnlab
from attnlab import Causal, Data, Learned, Model, Objective, Prefix, Strided, TopK, Window
from attnlab.attention import backends
from attnlab.attention.attend import evaluate as run_call
from attnlab.attention.call import prepare
from attnlab.cli.main import main
from attnlab.data.corpus import load_corpus
from attnlab.data.tokenizers import load_tokenizer
from attnlab.evaluation import reach
from attnlab.evaluation.evaluator import Evaluator

BYTES = load_tokenizer("bytes")
TEXTS = [
    "the first document, with a café in it",
    "two",
    "and a third one that is a good deal longer than both of those",
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for index, text in enumerate(TEXTS):
        (folder / f"{index}.txt").write_text(text, encoding="utf-8")
    return load_corpus(Data(str(folder)), BYTES)


def small(**settings):
    return attnlab.build_model(
        Model(**{"layers": 1, "width": 16, "heads": 2, "vocab_size": 257, "max_length": 16} | settings)
    )


@pytest.fixture(scope="module")
def bigram():
    """Each token sees itself alone. Gives the model, and each target's loss from its table of logits."""
    model = small(attention=Window(1))
    table = log_softmax(np.asarray(nnx.jit(lambda m: m(np.arange(257)[:, None]))(model)[:, 0], float), axis=-1)
    streams = [[256, *text.encode()] for text in TEXTS]
    return model, np.concatenate([-table[stream[:-1], stream[1:]] for stream in streams])


@pytest.mark.parametrize(("length", "stride"), [(16, None), (16, 5), (7, 1), (200, None)])
def test_a_bigram_model_scores_the_same_at_every_length_and_stride(bigram, corpus, length, stride):
    model, losses = bigram
    scores = Evaluator(model, BYTES, Objective(length, stride), batch_size=3).score(corpus)
    assert scores["tokens"] == len(losses) == sum(x["tokens"] for x in scores["loss_by_position"])
    assert scores["bits_per_byte"] == pytest.approx(losses.mean() / math.log(2), rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    if length == 200:
        positions = np.concatenate([np.arange(len(text.encode())) for text in TEXTS])
        for x in scores["loss_by_position"]:
            assert x["loss"] == pytest.approx(
                losses[(positions >= x["first"]) & (positions <= x["last"])].mean(), rel=1e-5
            )


def test_longer_contexts_score_the_same_targets(bigram, corpus):
    results = Evaluator(bigram[0], BYTES, Objective(8), batch_size=3).extrapolation(corpus, 40, (1, 4))
    assert [each["context"] for each in results] == [8, 32] and results[0]["tokens"] == results[1]["tokens"] < 45
    assert results[0]["loss"] == pytest.approx(results[1]["loss"], rel=1e-5)


def test_a_learned_table_past_its_end_is_unsupported(corpus):
    short, long = Evaluator(small(positions=Learned()), BYTES, Objective(16), batch_size=3).extrapolation(
        corpus, 40, (1, 2)
    )
    assert short["bits_per_byte"] > 0 and "bits_per_byte" not in long and "Learned positions end" in long["unsupported"]


def test_targets_inside_a_prefix_are_not_scored(corpus):
    scores = Evaluator(small(attention=Prefix(5)), BYTES, Objective(200), batch_size=1).score(corpus)
    assert scores["tokens"] == sum(max(len(text.encode()) - 4, 0) for text in TEXTS)


@pytest.mark.parametrize("pattern", [Causal(), Window(9, sinks=2), Strided(4, causal=False), TopK(5)], ids=str)
def test_reach_equals_sums_over_the_full_weights(pattern):
    q, k, v, _ = XLA.inputs(2, 150, heads=4, kv_heads=2)
    ids = random_packing(np.random.default_rng(3), 2, 150)
    seen, index = truth.mask(pattern, 2, 150, 150, ids), np.arange(150)
    p = truth.attention(q, k, v, q, seen, keep=getattr(pattern, "k", None))["weights"]
    distance, start = abs(index[:, None] - index), truth.mask(Causal(), 2, 150, 150, ids).argmax(-1)[:, None, :, None]
    uniform = 1 / np.maximum((p > 0).sum(-1, keepdims=True), 1)
    expected = {
        "mean_distance": (p * distance).sum(-1),
        "mass_on_first_1": (p * (index == start)).sum(-1),
        "mass_on_first_16": (p * (index < start + 16)).sum(-1),
        "kl_from_uniform_bits": (p * np.log2(np.where(p > 0, p / uniform, 1))).sum(-1),
        "distance_profile": np.stack(
            [(p * ((distance >= 2**n // 2) & (distance < 2**n))).sum(-1) for n in range(9)], -1
        ),
    }
    call = prepare(q, k, v, pattern, segment_ids=ids)
    actual = jax.jit(reach.measure_reach)(call, run_call(call, backends.XLA, True)[1])
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, rtol=1e-5, err_msg=name)


def test_reach_takes_linear_memory():
    def measure(x):
        call = prepare(x, x, x, Causal())
        return reach.measure_reach(call, run_call(call, backends.XLA, True)[1])

    compiled = jax.jit(measure).lower(jax.ShapeDtypeStruct((1, 65_536, 2, 16), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 65_536**2 / 20


def test_profile_divergence():
    ours, theirs = np.array([[[0.5, 0.5], [1.0, 0.0]]]), np.array([[[0.25, 0.75], [0.25, 0.75]]])
    found = reach.profile_divergence(ours, theirs)
    np.testing.assert_allclose(found["kl_bits_by_head"], [[0.5 + 0.5 * math.log2(2 / 3), 2]], atol=1e-4)
    assert found["kl_bits"] == pytest.approx(0.5 * math.log2(3), abs=1e-4)
    assert reach.profile_divergence(ours, theirs.repeat(2, axis=0))["kl_bits_by_layer"] is None


def test_the_command_prints_tables_and_writes_plots(finished, tmp_path, capsys):
    flags = [
        "--heads",
        "--extrapolate",
        "--rope-scaling=yarn",
        f"--compare={finished}",
        f"--plots={tmp_path}",
        "--batch-size=3",
    ]
    assert main(["eval", f"--model={finished}", *flags]) == 0
    printed = capsys.readouterr().out
    assert all(
        title in printed
        for title in ("bits per byte", "Loss by position", "mean distance", "more context", "KL divergence")
    )
    assert {path.stem for path in tmp_path.iterdir()} == {
        "heads",
        "loss_by_position",
        "attention_by_distance",
        "extrapolation",
    }


def test_flags_change_the_attention_but_never_the_weights(finished, capsys):
    narrow = evaluate(capsys, finished, "--set=Model.attention=@Window()", "--set=Window.size=2")
    assert np.max(narrow["entropy_bits"]) <= 1 < np.min(evaluate(capsys, finished)["entropy_bits"])
    for flag, cause in (
        ("--set=Model.width=32", "other weights"),
        ("--set=STEPS=3", "nothing in this run reads"),
        ("--stride=99", "1 to 32"),
    ):
        assert main(["eval", f"--model={finished}", flag]) == 1 and cause in capsys.readouterr().err


@pytest.mark.usefixtures("without_pictures")
def test_a_task_is_a_training_source_and_a_test(tmp_path, capsys):
    """One pair can be recalled by position, so that a tiny model learns it at once, unless its window is too short."""
    flags = [make_project(tmp_path)[0], "--config=configs/data/recall.gin"]
    bindings = (
        "Recall.pairs=1",
        "SEQ_LEN=12",
        "BATCH_SIZE=32",
        "STEPS=200",
        "CHECKPOINT_EVERY=200",
        "LOG_EVERY=200",
        "Model.width=32",
    )
    assert train(flags, tmp_path / "run", *bindings) == 0
    assert evaluate(capsys, tmp_path / "run")["accuracy"] > 0.95
    assert (
        evaluate(capsys, tmp_path / "run", "--set=Model.attention=@Window()", "--set=Window.size=8")["accuracy"] < 0.08
    )
    tasks = Evaluator(*attnlab.load(tmp_path / "run"), Objective(12, task=attnlab.Recall(1)), 3).tasks(32, (1,))
    assert tasks["recall"]["lengths"][0]["accuracy"] > 0.9 and tasks["recall"]["chance"] == 1 / 26
    assert "needs a sequence of 46" in tasks["passkey"]["lengths"][0]["unsupported"]
