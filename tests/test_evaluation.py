import json
import math
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import tokenizers
import truth
from backends import XLA, random_packing
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import evaluate, make_project, sets, snapshot, train
from scipy.special import log_softmax
from unusual_mixers import HYBRID, LOGIT, Recurrent

import attnlab
from attnlab import Causal, Data, InputError, Learned, Model, Objective, Prefix, Rope, Strided, TopK, Window
from attnlab.attention import backends
from attnlab.attention.inputs import prepare
from attnlab.attention.running import run_attention
from attnlab.cli.main import main
from attnlab.data.batches import Batch, evaluation_batches, rows_for_targets
from attnlab.data.corpus import Corpus, load_corpus
from attnlab.data.full_windows import FullWindows
from attnlab.data.objectives import MaskedTokens
from attnlab.data.tokenizers import load_tokenizer
from attnlab.data.writer import RECORD
from attnlab.evaluation import heads, reach
from attnlab.evaluation.evaluator import Evaluator
from attnlab.evaluation.provenance import trained_length
from attnlab.evaluation.rope_scaling import stretched
from attnlab.evaluation.scores import Scores, real_contexts
from attnlab.models.positions import LinearScaling, Llama3Scaling, YarnScaling
from attnlab.reports import evaluation as report
from attnlab.reports.captions import text_caption
from attnlab.reports.output import replace_output
from attnlab.reports.tables import to_json
from attnlab.storage.runs import Run

BYTES = load_tokenizer("bytes")
ONE_DEVICE = {"data": 1}  # a program for one device compiles faster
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


@pytest.fixture(scope="module")
def evaluator(bigram):
    """The tests share it, and so its compiled programs. Its model counts as trained on 16 tokens."""
    return Evaluator(bigram[0], BYTES, Objective(16), batch_size=3, mesh=ONE_DEVICE)


@pytest.mark.parametrize(
    ("length", "stride"), [(16, None), (16, 5), pytest.param(7, 1, marks=pytest.mark.thorough), (200, None)]
)
def test_a_bigram_model_scores_the_same_at_every_length_and_stride(bigram, evaluator, corpus, length, stride):
    losses = bigram[1]
    with mock.patch.object(evaluator, "objective", Objective(length, stride)):
        scores = evaluator.score(corpus)
    assert scores["text"]["fingerprint"] == corpus.fingerprint
    assert scores["tokens"] == len(losses) == sum(x["tokens"] for x in scores["loss_by_position"])
    assert scores["bits_per_byte"] == pytest.approx(losses.mean() / math.log(2), rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    if length == 200:
        positions = np.concatenate([np.arange(len(text.encode())) for text in TEXTS])
        assert scores["real_context"] == {
            "least": 1,
            "mean": pytest.approx(positions.mean() + 1),
            "most": len(TEXTS[2]),
        }
        for x in scores["loss_by_position"]:
            assert x["loss"] == pytest.approx(
                losses[(positions >= x["first"]) & (positions <= x["last"])].mean(), rel=1e-5
            )


def test_longer_contexts_score_the_same_targets_and_only_those_that_have_the_context(bigram, evaluator, corpus):
    """Only the last document, of 61 tokens, fills a context of 48. Its windows end at its tokens 48 and 56."""
    short, long, too_long = evaluator.extrapolation(corpus, 40, (16, 48, 64))
    expected = bigram[1][-len(TEXTS[2]) :][40:56]
    for result, length in ((short, 16), (long, 48)):
        assert (result["context"], result["multiple"], result["tokens"]) == (length, length // 16, 16)
        assert result["loss"] == pytest.approx(expected.mean(), rel=1e-5)
        assert result["real_context"] == {"least": length - 7, "mean": length - 3.5, "most": length}
    assert "loss" not in too_long and "61 tokens" in too_long["unsupported"]

    for result in evaluator.extrapolation(corpus, 4, (16, 48)):  # a small sample is not the start of the text
        assert result["loss"] == pytest.approx(expected[4:8].mean(), rel=1e-5)
    [beside_another_model] = evaluator.extrapolation(corpus, 40, (16,), other_lengths=(48, 64))
    assert beside_another_model["loss"] == short["loss"]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.lists(st.integers(1, 20), min_size=3, max_size=3))
@settings(max_examples=40)
def test_a_full_window_lies_in_one_document(sizes, numbers):
    stride, length, history = sorted(numbers)
    documents = [[*range(100 * index, 100 * index + size + 1)] for index, size in enumerate(sizes)]
    corpus = Corpus(np.concatenate(documents).astype(np.uint16), np.array([(n + 1, n, 0) for n in sizes], RECORD))
    rows = FullWindows(corpus, length, stride, history)
    ends = [(document, end) for document in documents for end in range(history, len(document), stride)]
    batch = rows.take(np.arange(len(rows)), np.zeros(len(rows), int))
    assert batch.tokens.tolist() == [document[end - length : end] for document, end in ends]
    assert batch.targets[batch.scored].tolist() == [x for each, end in ends for x in each[end - stride + 1 : end + 1]]


def test_a_learned_table_past_its_end_is_unsupported(corpus):
    evaluator = Evaluator(small(positions=Learned()), BYTES, Objective(16), batch_size=3, mesh=ONE_DEVICE)
    short, long = evaluator.extrapolation(corpus, 40, (16, 32))
    assert short["bits_per_byte"] > 0 and "bits_per_byte" not in long and "Learned positions end" in long["unsupported"]


def test_the_real_context_of_an_encoder_has_both_sides_and_that_of_a_translation_its_source():
    ids = np.array([[1, 1, 2, 2, 2]])
    source_ids = np.array([[1, 1, 1, 2, 0]])
    contexts = jax.jit(real_contexts, static_argnums=0)
    assert contexts("encoder", Batch(ids, ids, ids, ids > 0)).tolist() == [[2, 2, 3, 3, 3]]
    assert contexts("encoder_decoder", Batch(ids, ids, ids, ids > 0, ids, source_ids)).tolist() == [[4, 5, 2, 3, 4]]


def test_a_number_of_tokens_counts_an_encoders_masked_ones(corpus):
    rows = MaskedTokens(corpus, BYTES, 8, 4, 0.25)
    sample = evaluation_batches(rows, 1, rows_for_targets(rows, 16))
    assert 12 <= sum(batch.scored.sum() for batch in sample) <= 20


def test_bits_per_byte_of_a_sample_divides_by_the_bytes_of_its_own_targets(bigram, tmp_path):
    """The sample is the first window. Its 16 tokens have 4 bytes each, and those of the rest have 1."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({"a": 0, "b": 1, "aa": 2, "aaaa": 3}, [("a", "a"), ("aa", "aa")])
    )
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("a" * 64 + "b" * 64)
    tokenizer = load_tokenizer(str(tmp_path))
    text = load_corpus(Data(str(tmp_path / "text.txt")), tokenizer)
    scores = Evaluator(bigram[0], tokenizer, Objective(16), batch_size=3, mesh=ONE_DEVICE).score(text, 16)
    assert scores["tokens"] == 16
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] * 16 / math.log(2) / 64)


def test_a_score_that_is_not_finite_is_an_error_at_any_length(evaluator, corpus):
    with mock.patch.object(evaluator, "weights", jax.tree.map(lambda x: np.asarray(x) * np.nan, evaluator.weights)):
        with pytest.raises(InputError, match="loss is not finite"):
            evaluator.score(corpus)
        with pytest.raises(InputError, match="context of 48 tokens, the model's loss is not finite"):
            evaluator.extrapolation(corpus, 40, (48,))
        with pytest.raises(InputError, match="loss is not finite"):
            evaluator.tasks(3, (48,))


def test_targets_inside_a_prefix_are_not_scored(corpus):
    scores = Evaluator(small(attention=Prefix(5)), BYTES, Objective(200), batch_size=1).score(corpus)
    assert scores["tokens"] == sum(max(len(text.encode()) - 4, 0) for text in TEXTS)


@pytest.mark.parametrize(
    "pattern",
    [pytest.param(Causal(), marks=pytest.mark.thorough), Window(9, sinks=2), Strided(4, causal=False), TopK(5)],
    ids=str,
)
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
    actual = jax.jit(reach.measure_reach)(call, run_attention(call, backends.XLA, True)[1])
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, rtol=1e-5, err_msg=name)


def test_reach_takes_linear_memory():
    def measure(x):
        call = prepare(x, x, x, Causal())
        return reach.measure_reach(call, run_attention(call, backends.XLA, True)[1])

    compiled = jax.jit(measure).lower(jax.ShapeDtypeStruct((1, 65_536, 2, 16), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 65_536**2 / 20


def test_profile_divergence():
    ours, theirs = np.array([[0.5, 0.5], [1.0, 0.0]]), np.array([[0.25, 0.75], [0.25, 0.75]])
    found = reach.profile_divergence({"layer_0": ours}, {"layer_0": theirs})
    np.testing.assert_allclose(found["kl_bits_by_head"], [[0.5 + 0.5 * math.log2(2 / 3), 2]], atol=1e-4)
    assert found["kl_bits"] == pytest.approx(0.5 * math.log2(3), abs=1e-4)

    fewer_heads = reach.profile_divergence({"layer_0": ours}, {"layer_0": theirs[:1]})
    assert fewer_heads["kl_bits_by_layer"] == [found["kl_bits"]] and fewer_heads["kl_bits_by_head"] is None
    other_layers = reach.profile_divergence({"layer_0": ours}, {"layer_0": theirs * np.nan, "layer_1": theirs})
    assert other_layers == {"kl_bits": found["kl_bits"], "kl_bits_by_layer": None, "kl_bits_by_head": None}
    assert reach.profile_divergence({"layer_0": ours}, {"layer_1": theirs})["kl_bits_by_layer"] is None
    assert np.isnan(reach.profile_divergence({"layer_0": ours}, {})["kl_bits"])


def test_head_statistics_ignore_padding_and_join_by_their_maximum():
    """The first query is padding, and the last is not scored."""

    def sums(logits):
        entropy = np.array([[[np.nan, 1, 3, 9]]], np.float32)
        stats = attnlab.Stats(entropy, entropy, np.array([[0, 2, 8, 8]]), max_logit=np.array([[logits]], np.float32))
        layers = {"with": stats, "without": stats._replace(max_logit=None)}
        return heads.sum_heads(Model(), layers, np.array([[True, True, True, False]]))

    first, second = jax.jit(lambda: (sums([np.nan, -2, -5, 7]), sums([-np.inf, -4, -3, 7])))()
    on_device = jax.jit(lambda: heads.combine(heads.combine(heads.empty_like(first), first), second))()
    for joined in (on_device, heads.combine(jax.device_get(first), jax.device_get(second))):
        means = json.loads(to_json(heads.head_means(joined)))
        assert means == {"entropy_bits": [[2], [2]], "entropy_share": [[1], [1]], "max_logit": [[-2], None]}
    assert heads.head_means({}) == {}


def evaluated(corpus, **settings):
    """What `attnlab eval --heads` gathers. The whole corpus lies in one row."""
    record = {"name": "model", "revision": None, "fingerprint": "0", "trained_length": 128, "changes": []}
    evaluator = Evaluator(small(**settings, backend="xla"), BYTES, Objective(128), 1, record=record)
    return {"step": None, **evaluator.score(corpus), "heads": evaluator.heads(corpus, None)}


def test_a_hybrid_reports_what_each_layer_has_under_its_own_name(corpus):
    results = evaluated(corpus, **HYBRID)
    positions = np.concatenate([np.arange(len(text.encode())) for text in TEXTS])
    local, unmapped = (np.log2(np.minimum(positions + 1, window)).mean() for window in (2, 4))
    whole = np.log2(positions + 2).mean()  # the sink logit is one more key
    found = json.loads(to_json(results))
    assert found["layers"] == ["layer_1/local", "layer_1/whole", "layer_2"]
    assert found["entropy_bits"] == [pytest.approx(row, abs=1e-5) for row in ([local] * 2, [whole], [unmapped] * 2)]
    assert found["max_logit"] == [pytest.approx(row, abs=1e-5) for row in ([LOGIT] * 2, [LOGIT], [0, 0])]
    assert found["heads"]["mean_distance"][1:] == [[pytest.approx(positions.mean() / 2, rel=1e-5)], [None, None]]
    assert found["heads"]["distance_profile"][2] == [[None] * 8] * 2

    without_heads = {name: value for name, value in results.items() if name != "heads"}
    assert f"layer_1/whole {whole:.3f} - layer_2" in " ".join(report.as_text(without_heads).split())
    assert f"layer_2 1 {unmapped:.3f} - - - -" in " ".join(report.as_text(results).split())
    figures = report.figures(results)
    assert [text.get_text() for text in figures["attention_by_distance"].legends[0].texts] == found["layers"][:2]
    assert figures["heads"].axes[0].images[0].get_array().mask.tolist() == [[0, 0], [0, 1], [0, 0]]


def test_a_model_without_attention_reports_its_metrics_and_nothing_of_heads(corpus):
    evaluator = Evaluator(small(attention=Recurrent), BYTES, Objective(16), batch_size=3, mesh=ONE_DEVICE)
    batches = list(evaluation_batches(Objective(16).rows(corpus, evaluator.config, BYTES), 3))
    rows = [row for batch in batches for row in batch.segment_ids]
    lengths = np.concatenate([np.unique_counts(row[row > 0]).counts for row in rows])
    mean_position = (lengths * (lengths - 1) / 2).sum() / lengths.sum()
    assert len(batches) > 1 and evaluator.score(corpus)["metrics"] == {"layer_0/position": pytest.approx(mean_position)}
    assert evaluator.extrapolation(corpus, 40, (16,))[0]["entropy_bits"] is None

    results = evaluated(corpus, attention=Recurrent)
    assert results["layers"] == results["entropy_bits"] == results["heads"]["mean_distance"] == []
    text = report.as_text(results)
    assert "layer_0/position" in text and "entropy" not in text and "nan" not in text
    assert list(report.figures(results)) == ["loss_by_position"]


def test_the_command_prints_tables_and_writes_plots(finished, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("ant bee " * 10)
    plots = tmp_path / "plots"
    plots.mkdir()
    (plots / "passkey.png").write_text("from an earlier evaluation")
    flags = ["--heads", "--extrapolate", "--rope-scaling=yarn", f"--compare={finished}", f"--plots={plots}"]
    flags += sets(f"Data.validation_source={tmp_path / 'text.txt'}", "Rope.base=500")
    assert main(["eval", f"--model={finished}", "--batch-size=11", *flags]) == 0
    tables = capsys.readouterr().out.split("\n\n")
    facts = (
        "bits per byte",
        "Loss by position",
        "mean distance",
        "longest document of this text has 80",
        "KL divergence",
    )
    for table, fact in zip(tables, facts, strict=True):
        assert all(words in table for words in (fact, f"{finished} at step 6", "Rope.base=500", "text.txt"))
    assert all("80 tokens, with 1 to 32 tokens of context" in tables[index] for index in (0, 1, 2, 4))
    assert "YarnScaling(factor=2.0, original_length=32" in tables[3] and "49 to 64" in tables[3]
    names = {"heads", "loss_by_position", "attention_by_distance", "extrapolation"}
    assert {path.stem for path in plots.glob("*.png") if path.read_bytes().startswith(b"\x89PNG")} == names
    assert not (plots / "passkey.png").exists()


@pytest.fixture
def scored(monkeypatch):
    """In place of running the model, lists the description and the rows that each call of a scorer was given."""
    calls = []

    def make_scorer(evaluator, config, probe):
        def score(weights, rows, batch_size, limit, label):
            calls.append(mock.Mock(config=config, rows=rows, count=min(limit or len(rows), len(rows))))
            context = {"least": 1, "mean": 1, "most": 1}
            heads = {"entropy_bits": [np.ones(2)]}
            return Scores(1, 1, context, 1.0, 1.0, 1.0, np.ones(1), np.ones(1), ["layer_0"], heads)

        return score

    monkeypatch.setattr(Evaluator, "_make_scorer", make_scorer)
    return calls


def test_data_settings_never_lead_to_the_training_text(project, finished, scored, tmp_path, capsys):
    def documents(*flags):
        record = evaluate(capsys, finished, *flags)["text"]
        corpus = scored[-1].rows.corpus
        assert record["fingerprint"] == corpus.fingerprint
        return record["name"], [BYTES.decode(corpus.document(index)) for index in range(len(corpus.offsets) - 1)]

    texts = project[1].removeprefix("--data=")
    _, held_out = documents()
    name, everything = documents(project[1])
    assert len("".join(held_out)) < len("".join(everything)) / 10 and "overlaps the run's training source" in name
    (tmp_path / "v.txt").write_text("other words")
    name, given = documents(f"--set=Data.validation_source={tmp_path / 'v.txt'}")
    assert given == ["other words"] and name.endswith("v.txt")
    moved = shutil.copytree(texts, tmp_path / "moved")
    for binding in ("Data.encoding=cp1252", "Data.field=body", f"Data.source={moved}"):
        assert documents(f"--set={binding}")[1] == held_out
    for flags, cause in (
        (sets("Data.validation_share=0.5"), "With that Data.validation_share, this is not the run's data"),
        (sets("Data.validation_split=test"), "test"),
        ([project[1], *sets("Data.validation_share=0.5")], "scored whole"),
        ([project[1], *sets(f"Data.validation_source={tmp_path / 'v.txt'}")], "Give one of them"),
    ):
        assert main(["eval", f"--model={finished}", *flags]) == 1 and cause in capsys.readouterr().err


def test_contexts_and_scalings_start_from_the_trained_length(scored, tmp_path, capsys):
    attnlab.export(small(max_length=8192), BYTES, tmp_path / "model")
    (tmp_path / "long.txt").write_text("abcdefgh" * 10_000)
    flags = [f"--data={tmp_path / 'long.txt'}", "--extrapolate", "--rope-scaling=yarn"]

    def scalings():
        return [(call.rows.length, call.config.layer(0).positions.scaling) for call in scored]

    results = evaluate(capsys, tmp_path / "model", *flags)
    longer = [(8192 * factor, YarnScaling(factor, 8192)) for factor in (2, 4, 8)]
    assert scalings() == [(1024, None), (8192, None), *longer]
    assert [each["multiple"] for each in results["extrapolation"]] == [1, 2, 4, 8]
    assert [call.count for call in scored[1:]] == [1] * 4  # one window of 65,536 tokens, and not sixteen

    scored.clear()
    results = evaluate(capsys, tmp_path / "model", *flags, "--seq-len=4096", "--multiples", "1", "3")
    assert scalings() == [(4096, None), (4096, None), (12288, YarnScaling(1.5, 8192))]
    assert [each["multiple"] for each in results["extrapolation"]] == [0.5, 1.5]

    scored.clear()
    evaluate(capsys, tmp_path / "model", flags[0], flags[2], "--seq-len=16384")
    assert scalings() == [longer[0]]
    assert main(["eval", f"--model={tmp_path / 'model'}", flags[0], flags[2]]) == 1
    assert "beyond the trained length, 8,192" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "own", "length", "expected"),
    [
        ("linear", LinearScaling(4), 128, LinearScaling(8)),
        ("llama3", Llama3Scaling(8, 8, 2, 5), 64, Llama3Scaling(8, 8, 2, 5)),
        ("llama3", Llama3Scaling(8, 8, 2, 5), 256, Llama3Scaling(32, 8, 2, 5)),
        ("yarn", YarnScaling(4, 64), 256, YarnScaling(4, 64)),  # added after training, it serves up to 256 already
        ("yarn", YarnScaling(4, 64), 512, YarnScaling(8, 64)),
    ],
)
def test_a_models_own_scaling_is_extended_and_never_replaced(name, own, length, expected):
    model = Model(positions=Rope(500, own))
    assert stretched(model, name, 64, length).layer(0).positions == Rope(500, expected)
    with pytest.raises(InputError, match=f"Give --rope-scaling={name}"):
        stretched(model, "yarn" if name == "linear" else "linear", 64, length)


def test_a_tuned_run_has_been_trained_on_its_bases_length_too(copy):
    manifest = json.loads((copy / "model.json").read_bytes())
    manifest["model"]["max_length"] = 8192
    for start, expected in ((None, 32), ({"name": "format 1"}, 8192), ({"trained_length": 16}, 32)):
        (copy / "model.json").write_text(json.dumps(manifest | {"start": start}))
        assert trained_length(Run(copy)) == expected


def test_a_text_that_leaks_or_is_lost_says_so():
    record = {"name": "v.txt", "fingerprint": "0", "shared_with_training": 0.25, "lost_share": 0.0004}
    caption = " ".join(text_caption(record))
    assert "25% of it is in the training text" in caption and "loses 0.04%" in caption
    assert len(text_caption(record | {"shared_with_training": None, "lost_share": 0})) == 1


@given(st.lists(st.tuples(st.booleans(), st.sets(st.sampled_from(["a", "b", "sub/c"]))), max_size=6))
@settings(max_examples=30)
def test_output_loses_nothing_of_the_users_and_leaves_nothing_stale(tmp_path_factory, turns):
    folder = tmp_path_factory.mktemp("output")
    (folder / "sub").mkdir()
    users = {}
    for turn, (is_user, names) in enumerate(turns):
        contents = {name: f"{name} {turn}".encode() for name in names}
        if is_user:
            for name, content in contents.items():
                users.pop((folder / name).read_bytes() if (folder / name).exists() else None, None)
                (folder / name).write_bytes(content)
                users[content] = name
            continue
        replace_output(folder, "eval", contents, ["a", "b", "sub/c"])
        files = {str(path.relative_to(folder)): content for path, content in snapshot(folder).items()}
        assert {name: content for name, content in files.items() if name[0] not in ".r"} == contents
        assert {content for name, content in files.items() if name.startswith("replaced-")} == set(users)


def test_flags_change_the_attention_but_never_the_weights(finished, capsys):
    narrow = evaluate(capsys, finished, "--set=Model.attention=@Window()", "--set=Window.size=2")
    assert np.max(narrow["entropy_bits"]) <= 1 < np.min(evaluate(capsys, finished)["entropy_bits"])
    for flag, cause in (
        ("--set=Model.width=32", "other weights"),
        ("--set=STEPS=3", "nothing in this run reads"),
        ("--set=Model.shape=encoder", "Model.shape cannot be set"),
        ("--stride=99", "1 to 32"),
    ):
        assert main(["eval", f"--model={finished}", flag]) == 1 and cause in capsys.readouterr().err


@pytest.mark.usefixtures("without_plots")
def test_a_task_is_a_training_source_and_a_test(tmp_path, capsys):
    """One pair can be recalled by position, so that a tiny model learns it at once, unless its window is too short."""
    flags = [make_project(tmp_path)[0], "--config=configs/data/recall.gin"]
    bindings = (
        "Recall.pairs=1",
        "SEQ_LEN=12",
        "BATCH_SIZE=32",
        "STEPS=120",
        "CHECKPOINT_EVERY=120",
        "LOG_EVERY=120",
        "Model.width=32",
    )
    assert train(flags, tmp_path / "run", *bindings) == 0
    scores = evaluate(capsys, tmp_path / "run", "--tokens=90")
    assert scores["accuracy"] > 0.95 and scores["tokens"] == 90 and "Recall(pairs=1)" in scores["text"]["name"]
    assert (
        evaluate(capsys, tmp_path / "run", "--set=Model.attention=@Window()", "--set=Window.size=8")["accuracy"] < 0.08
    )
    tasks = Evaluator(*attnlab.load(tmp_path / "run"), Objective(12, task=attnlab.Recall(1)), 3, ONE_DEVICE).tasks(
        32, (12,)
    )
    assert tasks["recall"]["lengths"][0]["accuracy"] > 0.9 and tasks["recall"]["chance"] == 1 / 26
    assert "needs a sequence of 46" in tasks["passkey"]["lengths"][0]["unsupported"]


def test_a_head_that_a_mask_leaves_no_key_does_not_count_that_query():
    visible = np.array([[[4, 4], [4, 0]]])
    entropy = np.array([[[1.0, 2.0], [1.5, 0.0]]])
    stats = {"layer_0": attnlab.Stats(entropy, entropy, visible.max(axis=1), visible_by_head=visible)}
    sums = jax.jit(lambda: heads.sum_heads(Model(), stats, np.ones((1, 2), bool)))()
    np.testing.assert_allclose(heads.head_means(jax.device_get(sums))["entropy_bits"], [[1.5, 1.5]])
