import json
import os
import random
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from test_data_sources import hub, json_lines, named_files, write, zstd  # noqa: F401
from test_data_tokenizers import load, prose, train

from attnlab.data import cache, holdout, writer
from attnlab.data.corpus import load_corpus, load_pair_splits, load_pairs, load_splits, read_pairs
from attnlab.data.hub import pinned
from attnlab.data.sources import Data
from attnlab.data.tokenizers import load_tokenizer
from attnlab.errors import InputError

THOROUGH = pytest.mark.thorough
BYTES = load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Gives each test an empty cache, and a way to list its entries."""
    monkeypatch.setenv("ATTNLAB_CACHE", str(tmp_path / "cache"))
    return lambda: [path for path in (tmp_path / "cache" / "tokens").iterdir() if path.is_dir()]


def saved(path, texts):
    return Data(str(write(path, json_lines({"text": text} for text in texts))))


def texts_of(corpus, tokenizer=BYTES):
    return [tokenizer.decode(corpus.document(index)) for index in range(len(corpus.offsets) - 1)]


def novel(size, seed):
    """Text in which no long passage occurs twice, nor in that of another seed."""
    return np.random.default_rng(seed).choice(np.frombuffer(b"abcdefghijklmnop  ", "S1"), size).tobytes().decode()


def share_of(splits):
    kept, held = (corpus.byte_count for corpus in splits)
    return held / (kept + held)


def share_a_passage(splits, length):
    """By brute force: whether a passage of `length` characters is on both sides. One of half that may be found too."""
    training, validation = map(texts_of, splits)
    whole, half = "\0".join(training), length // 2
    return any(text[at : at + half] in whole for text in validation for at in range(0, len(text) - half + 1, half))


def run(data, before="", after=""):
    program = f"""import os, sys
from attnlab.data.corpus import Data, load_corpus
from attnlab.data.tokenizers import load_tokenizer
{before}
load_corpus({data!r}, load_tokenizer("bytes"))
{after}"""
    return subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )


def test_the_stream(tmp_path):
    corpus = load_corpus(saved(tmp_path / "a.jsonl", ["ab", "é"]), BYTES)
    assert corpus.offsets.tolist() == [0, 3, 6]
    assert corpus.byte_count == 4
    tokens = corpus.take(np.arange(6).reshape(2, 3))
    assert (tokens.dtype, tokens.tolist()) == (np.int32, [[256, 97, 98], [256, 0xC3, 0xA9]])
    for outside in (-1, 6):
        with pytest.raises(IndexError):
            corpus.take(np.array([outside]))


def test_short_and_long_documents_have_the_tokenizers_ids(tmp_path):
    backend = train("byte_level")
    texts = [prose(words, seed).replace("</s>", "") for seed, words in enumerate([5, 30_000, 9, 1])]
    corpus = load_corpus(saved(tmp_path / "a.jsonl", texts), load(backend, tmp_path))
    truth = [token for text in texts for token in [0, *backend.encode(text).ids]]
    assert corpus.take(np.arange(corpus.offsets[-1])).tolist() == truth
    assert corpus.byte_count == len("".join(texts).encode())


def test_ids_past_16_bits(tmp_path):
    vocabulary = {f"w{index}": index for index in range(70_000)}
    definition = {"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}}
    tokenizer = load_tokenizer(str(write(tmp_path / "tokenizer.json", json.dumps(definition))))
    corpus = load_corpus(Data(str(write(tmp_path / "a.txt", "w69999"))), tokenizer)
    assert corpus.take(np.arange(2)).tolist() == [70_000, 69_999]


def test_the_fingerprint_follows_content_and_boundaries(tmp_path, monkeypatch):
    def fingerprint(name, texts):
        return load_corpus(saved(tmp_path / name, texts), BYTES).fingerprint

    write(tmp_path / "folder" / "1.txt", "\ufeffab\r\n")
    write(tmp_path / "folder" / "2.txt", "c")
    first = fingerprint("a.jsonl", ["ab\n", "c"])
    assert first not in {fingerprint("b.jsonl", texts) for texts in (["ab", "\nc"], ["c", "ab\n"], ["ab\n", "d"])}
    monkeypatch.setattr(writer, "SECTION", 0)  # the path of long documents
    assert load_corpus(Data(str(tmp_path / "folder")), BYTES).fingerprint == first


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(n, marks=THOROUGH) for n in range(5, 200))])
def test_a_split_loses_no_text_and_keeps_copies_together(seed, tmp_path):
    rng = random.Random(seed)
    texts = ["".join(rng.choices("abé鬱🙂", k=rng.choice([1, 2, 3, 30]))) for _ in range(rng.randint(2, 60))]
    data = replace(saved(tmp_path / "a.jsonl", texts), validation_share=rng.uniform(0.01, 0.5))
    splits = load_splits(data, BYTES)
    kept, held = map(texts_of, splits)
    for corpus, side in zip(splits, (kept, held), strict=True):
        assert corpus.take(np.arange(corpus.offsets[-1])).tolist() == [n for t in side for n in [256, *t.encode()]]
        assert corpus.byte_count == len("".join(side).encode()) > 0
    sides = {}
    for text in texts:  # each is the next document of one side, or is cut into the next of both
        if kept and held and kept[0] + held[0] == text:
            ours = (kept.pop(0), held.pop(0))
        else:
            ours = (kept.pop(0), "") if kept[:1] == [text] else ("", held.pop(0))
        assert "".join(ours) == text
        assert sides.setdefault(text, ours) == ours
    assert kept == held == []


@pytest.mark.parametrize(
    "sizes",
    [
        [775, *range(20_000, 36_000, 2_000)],
        [23_500, 26_500],
        [20] * 100 + [60_000],
        [1 + n % 50 for n in range(2000)],
    ],
    ids=["novels and a note", "two books", "a novel among notes", "short documents"],
)
def test_a_split_is_near_its_share_in_long_pieces(sizes, tmp_path):
    text, ends = novel(sum(sizes), 0), np.cumsum(sizes)
    data = saved(tmp_path / "a.jsonl", [text[end - size : end] for size, end in zip(sizes, ends, strict=True)])
    splits = load_splits(data, BYTES)
    assert share_of(splits) == pytest.approx(0.02, rel=0.1)
    assert np.diff(splits[1].offsets).max() > 0.85 * min(0.02 * sum(sizes), max(sizes))
    assert splits[1].name == f"{share_of(splits):.1%} held out of {data.source}"


def test_tokenizers_hold_out_the_same_text(tmp_path):
    data = saved(tmp_path / "a.jsonl", [prose(9, seed).replace("</s>", "") for seed in range(400)])
    tokenizer = load(train("byte_level"), tmp_path)
    assert texts_of(load_splits(data, tokenizer)[1], tokenizer) == texts_of(load_splits(data, BYTES)[1])


@pytest.mark.parametrize("splitting", ["passages", "documents"])
@pytest.mark.parametrize("kind", ["bytes", "byte_level"])
def test_one_document_is_split_into_head_and_tail(kind, splitting, tmp_path):
    tokenizer = BYTES if kind == "bytes" else load(train(kind), tmp_path)
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 333)))
    splits = load_splits(replace(saved(tmp_path / "a.jsonl", [text]), splitting=splitting), tokenizer)
    [head], [tail] = (texts_of(corpus, tokenizer) for corpus in splits)
    assert (head + tail, len(tail)) == (text, 7)
    assert [corpus.byte_count for corpus in splits] == [len(head.encode()), len(tail.encode())]
    assert [corpus.take(np.array(0)) for corpus in splits] == [tokenizer.start_id] * 2


@pytest.mark.parametrize(
    "texts",
    [
        lambda: [novel(30_000, 0), novel(30_000, 0) + "\n"],
        lambda: [novel(400_000, 0), "A preface. " + novel(400_000, 0)],
        lambda: [novel(20_000, 0) * 3],
        lambda: [novel(800, n // 8) + str(n) for n in range(80)],
    ],
    ids=["a copy", "a large copy", "it repeats itself", "eight copies of each"],
)
def test_no_long_passage_is_on_both_sides_of_an_automatic_split(texts, tmp_path):
    texts = texts()
    splits = load_splits(saved(tmp_path / "a.jsonl", texts), BYTES)
    assert not share_a_passage(splits, 400)
    assert splits[1].shared_with_training == 0
    total = len("".join(texts))
    assert splits[1].byte_count / total == pytest.approx(0.02, rel=0.25)
    assert splits[0].byte_count / total > 0.7
    assert all(any(piece in text for text in texts) for piece in texts_of(splits[1]))


def test_boilerplate_leaves_the_validation_text_and_stays_in_the_training_text(tmp_path):
    licence = novel(600, 999)
    data = saved(tmp_path / "a.jsonl", [licence + novel(900, n) for n in range(30)])
    splits = load_splits(replace(data, validation_share=0.1), BYTES)
    assert not share_a_passage(splits, 400)
    assert share_of(splits) == pytest.approx(0.1, rel=0.25)
    assert all(text.startswith(licence) for text in texts_of(splits[0]))


def test_a_text_that_is_all_repetition_is_split_and_reported(tmp_path, caplog):
    splits = load_splits(saved(tmp_path / "a.jsonl", ["line of text\n" * 5000]), BYTES)
    assert share_of(splits) == pytest.approx(0.02, rel=0.01)
    assert splits[1].shared_with_training == 1
    assert "100.0% of the validation text" in caplog.text


@pytest.mark.parametrize(("shared", "size"), [(0, 40_000), (0.25, 800_000), (1, 50_000)])
def test_passages_of_a_given_validation_text_are_measured(shared, size, tmp_path, caplog):
    book, copied = novel(size, 0), round(40_000 * shared)
    validation = write(tmp_path / "b.txt", novel(40_000 - copied, 1) + book[size - copied :])
    splits = load_splits(Data(str(write(tmp_path / "a.txt", book)), str(validation)), BYTES)
    assert splits[1].shared_with_training == pytest.approx(shared, rel=0.1)
    assert ("is in the training text too" in caplog.text) == (shared > 0)


def test_a_warm_start_reads_no_tokens(tmp_path, monkeypatch):
    data = saved(tmp_path / "a.jsonl", [novel(9000, 0), novel(9000, 0) + "\n"])
    both = [data, replace(data, validation_source=str(write(tmp_path / "b.txt", novel(9000, 0)[-999:])))]

    def results():
        return [(side.fingerprint, side.shared_with_training) for each in both for side in load_splits(each, BYTES)]

    first = results()
    for path in (tmp_path / "cache").rglob("*.npz"):
        os.truncate(path, 99)
    assert results() == first
    monkeypatch.delattr(cache.CachedTokens, "read")
    monkeypatch.delattr(holdout, "hold_out")
    assert results() == first


def test_named_splits_are_trained_and_validated_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = Data(str(named_files(tmp_path / "wiki", [f"wiki.{split}.raw" for split in ("train", "valid", "test")])))
    splits = load_splits(data, BYTES)
    assert list(map(texts_of, splits)) == [["wiki.train.raw"], ["wiki.valid.raw"]]
    assert [corpus.name for corpus in splits] == ["wiki/wiki.train.raw", "wiki/wiki.valid.raw"]
    assert texts_of(load_corpus(data, BYTES)) == ["wiki.valid.raw"]


def test_a_validation_file_in_the_training_folder_is_not_trained_on(tmp_path):
    folder = named_files(tmp_path / "texts", ["a.txt", "b.txt"])
    assert list(map(texts_of, load_splits(Data(str(folder), str(folder / "b.txt")), BYTES))) == [["a.txt"], ["b.txt"]]


def test_format_1_runs_keep_their_streams(tmp_path):
    """Every file of that time is read, whatever its name says, and the document nearest the share is held out whole."""
    texts = {
        "SHA256SUMS.txt": "0a1b2c  a.txt",
        "part-0": '{"text": "raw"}',
        "wiki.test.raw": "c" * 300,
        "wiki.train.raw": "a" * 9000,
        "wiki.valid.raw": "c" * 2000,
    }
    for name, content in {**texts, "new.txt.zst": zstd(b"text"), "new.arrow": bytes(999_999)}.items():
        write(tmp_path / "wiki" / name, content)
    kept, held = load_splits(Data(str(tmp_path / "wiki"), splitting="documents"), BYTES)
    assert texts_of(held) == [texts.pop("wiki.test.raw")]
    assert texts_of(kept) == list(texts.values())


def test_a_hub_data_set_is_known_by_its_commit(hub):  # noqa: F811
    hub.commit("owner/moving/commit1", {"train": ["old"]})
    hub.commit("owner/moving/commit2", {"train": ["new"]})
    stored = Data("owner/moving").anchored()
    assert texts_of(load_corpus(Data("owner/moving"), BYTES)) == ["old"]
    hub.branches[None] = "commit2"
    pinned.cache_clear()  # as in a later process
    assert texts_of(load_corpus(Data("owner/moving"), BYTES)) == ["new"]
    assert Data("owner/moving").at_commits_of(stored) == stored
    assert texts_of(load_corpus(stored, BYTES)) == texts_of(load_corpus(Data("owner/moving@old"), BYTES)) == ["old"]


def test_a_tokenizer_that_loses_text_is_reported(tmp_path, caplog):
    definition = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, "decoder": {"type": "Fuse"}}
    tokenizer = load_tokenizer(str(write(tmp_path / "tokenizer.json", json.dumps(definition))))
    data = saved(tmp_path / "a.jsonl", ["aaaa"] * 3000 + ["aaÄ"] * 1000)
    assert load_corpus(data, BYTES).lost_share == 0
    assert "drops or changes" not in caplog.text
    assert load_corpus(data, tokenizer).lost_share == pytest.approx(2000 / 16000, rel=0.05)
    assert "drops or changes 12." in caplog.text


def test_too_little_to_split(tmp_path):
    with pytest.raises(InputError, match=r"too small to split.*Data\.validation_source"):
        load_splits(saved(tmp_path / "a.jsonl", ["a"]), BYTES)


def test_a_validation_source_is_used_and_overlap_is_reported(tmp_path, caplog):
    validation = saved(tmp_path / "b.jsonl", ["b", "c"])
    data = replace(saved(tmp_path / "a.jsonl", ["a", "b"]), validation_source=validation.source)
    assert list(map(texts_of, load_splits(data, BYTES))) == [["a", "b"], ["b", "c"]]
    assert "50.0% of the validation text" in caplog.text


def test_pairs_stay_aligned_and_equal_sources_stay_together(tmp_path):
    truth = [(f"source {index % 40}", f"target {index}") for index in range(120)]
    rows = [{"source": source, "target": target} for source, target in truth]
    rows[5:5] = [{"source": "alone"}, {"source": "", "target": "alone"}]
    data = Data(str(write(tmp_path / "a.jsonl", json_lines(rows))), validation_share=0.1)
    assert list(read_pairs(data)) == list(zip(*map(texts_of, load_pairs(data, BYTES)), strict=True)) == truth
    kept, held = (list(zip(*map(texts_of, pairs), strict=True)) for pairs in load_pair_splits(data, BYTES))
    assert (sorted(kept + held), len(held)) == (sorted(truth), 12)
    assert not dict(kept).keys() & dict(held).keys()
    with pytest.raises(InputError, match="needs pairs"):
        load_pairs(Data(str(write(tmp_path / "a.txt", "text"))), BYTES)


def test_pairs_of_several_sources_are_never_cut_and_share_no_long_source(tmp_path):
    paths = [
        write(tmp_path / name, json_lines({"source": novel(300, n) + name, "target": name} for n in range(50)))
        for name in ("a.jsonl", "b.jsonl")
    ]
    data = Data(tuple(map(str, paths)), validation_share=0.1)
    kept, held = (list(zip(*map(texts_of, pairs), strict=True)) for pairs in load_pair_splits(data, BYTES))
    assert len(held) == 10
    assert set(kept + held) <= set(read_pairs(data))
    assert {source[:300] for source, _ in kept} ^ {source[:300] for source, _ in held} == {
        novel(300, n) for n in range(50)
    }


def test_a_warm_start_imports_no_datasets_and_still_reports_skipped_rows(tmp_path, caplog):
    data = Data(str(write(tmp_path / "a.jsonl", json_lines([{"text": "a"}, {"text": None}, {}, {"text": ""}]))))
    assert texts_of(load_corpus(data, BYTES)) == ["a"]
    warm = run(data, after="print({'datasets', 'jax'} & set(sys.modules))")
    assert warm.stdout == "set()\n"
    assert "skipped 3 documents" in caplog.text
    assert "skipped 3 documents" in warm.stderr


def test_the_cache_is_never_stale(tmp_path):
    path = write(tmp_path / "data" / "a.jsonl", '{"text": "é", "other": "x"}')
    data = Data(str(path.parent))
    assert texts_of(load_corpus(data, BYTES)) == ["é"]
    assert texts_of(load_corpus(replace(data, field="other"), BYTES)) == ["x"]
    assert texts_of(load_corpus(replace(data, encoding="cp1252"), BYTES)) == ["Ã©"]
    write(path, '{"text": "ü", "other": "x"}')
    write(path.with_name("b.txt"), "the whale")
    assert texts_of(load_corpus(data, BYTES)) == ["ü", "the whale"]
    for special in (["<s>"], ["[PAD]", "<s>"]):  # two tokenizers under one name
        tokenizer = load(train("byte_level", special), tmp_path)
        assert texts_of(load_corpus(data, tokenizer), tokenizer) == ["ü", "the whale"]


@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_that_keeps_size_and_time_is_seen(settled, tmp_path, monkeypatch):
    if settled:
        monkeypatch.setattr(cache, "_CLOCK_STEP_NS", 10**7)
    path = tmp_path / "a.txt"
    for text in ("one", "two"):
        os.utime(write(path, text), ns=(0, 0))
        time.sleep(0.02 * settled)
        assert texts_of(load_corpus(Data(str(path)), BYTES)) == [text]


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch, entries):
    path = write(tmp_path / "a.txt", "one")
    monkeypatch.setattr(cache, "write_tokens", lambda *args: (write(path, "other"), writer.write_tokens(*args)))
    with pytest.raises(InputError, match="changed while it was being read"):
        load_corpus(Data(str(path)), BYTES)
    assert entries() == []


def test_a_kill_or_a_damaged_entry_does_no_harm(tmp_path, entries):
    data = Data(str(write(tmp_path / "a.txt", "text")))
    assert run(data, before="os.fsync = lambda _: os.kill(os.getpid(), 9)").returncode == -signal.SIGKILL
    assert texts_of(load_corpus(data, BYTES)) == ["text"]
    [entry] = entries()
    os.truncate(entry / "0.tokens", 2)
    assert texts_of(load_corpus(data, BYTES)) == ["text"]


def test_two_loads_at_once_tokenise_once(tmp_path, monkeypatch):
    builds = []

    def slowly(*args):
        builds.append(args)
        time.sleep(0.1)
        return writer.write_tokens(*args)

    monkeypatch.setattr(cache, "write_tokens", slowly)
    data = Data(str(write(tmp_path / "a.txt", "text")))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: texts_of(load_corpus(data, BYTES)), range(2))) == [["text"]] * 2
    assert len(builds) == 1


def test_an_unusable_cache_is_named(tmp_path):
    write(tmp_path / "cache", "a file in its place")
    with pytest.raises(InputError, match="ATTNLAB_CACHE"):
        load_corpus(Data(str(write(tmp_path / "a.txt", "text"))), BYTES)


def test_a_large_file_is_never_whole_in_memory(tmp_path):
    data = Data(str(write(tmp_path / "a.txt", b"line of text\n" * 3_000_000)))
    tracemalloc.start()
    corpus = load_corpus(data, BYTES)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < corpus.byte_count / 2 == 19_500_000
