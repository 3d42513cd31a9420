import numpy as np
import pytest
from exported_bases import BASES
from hypothesis import given, settings
from hypothesis import strategies as st

from attnlab import Copy, InputError, Model, Passkey, Recall
from attnlab.data.batches import evaluation_batches, training_batch
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.loading import Objective, with_vocabulary
from attnlab.data.objectives import MaskedTokens, NextTokens, Translations
from attnlab.data.synthetic import TaskRows
from attnlab.data.tokenizers import load_tokenizer
from attnlab.data.writer import RECORD

BYTES = load_tokenizer("bytes")
lengths = st.lists(st.integers(1, 30), min_size=1, max_size=8)


def numbered(lengths, first=0):
    """Documents whose tokens count up, so that each tells where it is from."""
    documents = np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    tokens = np.concatenate([[256, *document] for document in documents]).astype(np.uint16)
    return Corpus(tokens, np.array([(n + 1, n, 0) for n in lengths], RECORD)), documents


def everything(rows, size=3):
    batches = list(evaluation_batches(rows, size))
    return type(batches[0])(
        *(None if field[0] is None else np.concatenate(field) for field in zip(*batches, strict=True))
    )


@given(lengths, st.integers(1, 20), st.integers(1, 20))
def test_evaluation_scores_each_token_once_after_its_own_context(lengths, a, b):
    (corpus, documents), (stride, length) = numbered(lengths), sorted((a, b))
    batch = everything(NextTokens(corpus, length, stride))
    assert batch.targets[batch.scored].tolist() == list(range(sum(lengths)))
    firsts = [document[0] for document in documents]
    expected = [256 if token in firsts else token - 1 for token in range(sum(lengths))]
    assert batch.tokens[batch.scored].tolist() == expected
    real = (batch.segment_ids[:, 1:] > 0) & (batch.segment_ids[:, :-1] > 0)
    np.testing.assert_array_equal((np.diff(batch.segment_ids) != 0)[real], (batch.tokens[:, 1:] == 256)[real])


@given(lengths, st.integers(1, 20), st.integers(0, 99))
def test_an_epoch_covers_the_text_whatever_the_batch_size(lengths, length, seed):
    rows = NextTokens(numbered(lengths)[0], length, length, training=True)
    epoch = training_batch(rows, seed, 1, len(rows))
    assert set(epoch.targets[epoch.scored]) == {256, *range(sum(lengths))}
    singly = [training_batch(rows, seed, len(rows) + step, 1).tokens for step in range(len(rows))]
    np.testing.assert_array_equal(np.concatenate(singly), epoch.tokens)


def test_seeds_and_epochs_differ_and_a_longer_context_keeps_the_targets():
    corpus = numbered([100, 100])[0]
    short, long = (NextTokens(corpus, length, 8, training=True) for length in (8, 32))
    orders = [training_batch(short, seed, step, len(short)).tokens.tobytes() for seed in (0, 1) for step in (0, 1)]
    assert len(set(orders)) == 4
    a, b = (training_batch(rows, 0, 5, 4) for rows in (short, long))
    np.testing.assert_array_equal(a.targets[a.scored], b.targets[b.scored])


@given(lengths, st.integers(2, 20), st.integers(1, 4))
def test_masked_rows_hold_each_token_once(lengths, length, most):
    corpus, _ = numbered(lengths)
    batch = everything(MaskedTokens(corpus, BYTES, length, most, 0.3))
    np.testing.assert_array_equal(batch.targets[batch.segment_ids > 0], corpus.take(np.arange(corpus.offsets[-1])))
    assert batch.segment_ids.max() <= most and 256 not in batch.targets[batch.scored]
    np.testing.assert_array_equal(batch.tokens[~batch.scored], batch.targets[~batch.scored])


def test_masking_follows_berts_shares():
    batch = training_batch(MaskedTokens(numbered([255])[0], BYTES, 256, 1, 0.15), 0, 0, 400)
    tokens, targets = batch.tokens[batch.scored], batch.targets[batch.scored]
    shares = [batch.scored.mean(), (tokens == 257).mean(), (tokens == targets).mean()]
    np.testing.assert_allclose(shares, [0.15, 0.8, 0.1], atol=0.01)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), max_size=8))
def test_pairs_stay_together_and_targets_end_with_the_start_token(sizes):
    (source, sources), (target, targets) = (numbered(side) for side in zip((1, 1), *sizes, strict=True))
    batch, found = everything(Translations(Pairs(source, target), 256, 11, 99)), []
    for row in zip(batch.source, batch.source_segment_ids, batch.tokens, batch.targets, batch.segment_ids, strict=True):
        found += [
            (row[0][row[1] == i].tolist(), row[2][row[4] == i].tolist(), row[3][row[4] == i].tolist())
            for i in range(1, row[4].max() + 1)
        ]
    assert found == [
        ([256, *s], [256, *t], [*t, 256]) for s, t in zip(sources, targets, strict=True) if max(len(s), len(t)) < 11
    ]


@pytest.mark.parametrize(("document_end", "end"), [("auto", 3), ("eos", 3), ("start", 1)])
def test_documents_end_with_eos_unless_the_run_says_otherwise(document_end, end):
    tokenizer = load_tokenizer(str(BASES / "several_eos"))  # its BOS is 1, and its EOS is 3
    corpus = Corpus(np.array([1, 10, 11, 1, 12], np.uint16), np.array([(3, 2, 0), (2, 1, 0)], RECORD))
    objective = Objective(5, document_end=document_end)
    for text, shape in ((corpus, "decoder"), (Pairs(corpus, corpus), "encoder_decoder")):
        batch = training_batch(objective.rows(text, Model(shape), tokenizer, training=True), 0, 0, 1)
        steps = zip(batch.tokens[batch.scored], batch.targets[batch.scored], strict=True)
        assert sorted(steps) == [(1, 10), (1, 12), (10, 11), (11, end), (12, end)]


def test_a_model_may_lack_special_tokens_that_it_never_meets():
    corpus = numbered([5])[0]
    model = with_vocabulary(Model(vocab_size=256), BYTES)
    with pytest.raises(InputError, match=r"Documents begin with the token '<\|start\|>', whose id is 256"):
        Objective(4).rows(corpus, model, BYTES)
    with pytest.raises(InputError, match="needs 257"):
        with_vocabulary(Model(vocab_size=255), BYTES)


def examples(task, length):
    batch = training_batch(TaskRows(task, BYTES, length, length, 100), 0, 0, 20)
    assert batch.tokens.shape == (20, length)
    return [
        (BYTES.decode(targets), BYTES.decode(targets[scored]))
        for targets, scored in zip(batch.targets, batch.scored, strict=True)
    ]


def test_recall_answers_follow_from_the_pairs():
    for text, answers in examples(Recall(5), 40):
        table = dict(zip(text[:10:2], text[1:10:2], strict=True))
        assert text[10:30] == "." * 20 and len(table) == 5 and answers == "".join(table[key] for key in text[30::2])


def test_copy_repeats_the_opening():
    assert all(text == f"{answers}{'.' * 7}:{answers}" for text, answers in examples(Copy(6), 20))


@pytest.mark.parametrize("depth", [0.0, 0.5, 1.0])
def test_the_passkey_lies_at_its_depth(depth):
    for text, answer in examples(Passkey(depth), 246):
        assert text.index(f" The pass key is{answer}.") == 200 * depth and text.endswith(f"was{answer}")


def test_a_task_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="32 tokens or more"):
        TaskRows(Recall(8), BYTES, 31, 31, 1)
    with pytest.raises(InputError, match="this model scores 8"):
        TaskRows(Recall(8), BYTES, 64, 8, 1)


def test_a_host_reads_only_its_own_rows_of_a_batch():
    class Numbered:
        def __len__(self):
            return 5

        def take(self, index, salt):
            return index, salt

    whole, own = training_batch(Numbered(), 3, 1, 8), training_batch(Numbered(), 3, 1, 8, np.array([1, 6]))
    np.testing.assert_array_equal(own, np.array(whole)[:, [1, 6]])
