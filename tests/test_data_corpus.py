import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_data_sources import json_lines, write
from test_data_tokenizers import load, prose, train

from attnlab.data import cache, writer
from attnlab.data.corpus import load_corpus, load_pair_splits, load_pairs, load_splits, read_pairs
from attnlab.data.sources import Data
from attnlab.data.tokenizers import load_tokenizer
from attnlab.errors import InputError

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


@settings(derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text("abé", min_size=1, max_size=3) | st.text(min_size=1), min_size=2).filter(
        lambda x: len(set(x)) > 1
    ),
    st.floats(0.01, 0.5),
)
def test_a_split_is_a_partition_that_keeps_copies_together(tmp_path, texts, share):
    data = saved(Path(tempfile.mkdtemp(dir=tmp_path), "a.jsonl"), texts)
    train_corpus, validation = load_splits(replace(data, validation_share=share), BYTES)
    held = set(texts_of(validation))
    assert 0 < len(held) < len(set(texts))
    for corpus, is_held in ((train_corpus, False), (validation, True)):
        side = [text.encode() for text in texts if (text in held) == is_held]
        stream = [token for text in side for token in [256, *text]]
        assert corpus.take(np.arange(corpus.offsets[-1])).tolist() == stream
        assert corpus.byte_count == sum(map(len, side))


def test_a_split_is_near_its_share(tmp_path):
    data = saved(tmp_path / "a.jsonl", [f"{index} " * (1 + index % 50) for index in range(2000)])
    kept, held = (corpus.offsets[-1] for corpus in load_splits(data, BYTES))
    assert held / (kept + held) == pytest.approx(0.02, rel=0.05)


def test_of_few_large_documents_the_one_nearest_the_share_is_held_out(tmp_path):
    texts = ["a" * 9000, "b", "c" * 300, "d" * 2000]
    assert texts_of(load_splits(saved(tmp_path / "a.jsonl", texts), BYTES)[1]) == ["c" * 300]


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("kind", ["bytes", "byte_level"])
def test_one_document_is_split_into_head_and_tail(kind, copies, tmp_path):
    tokenizer = BYTES if kind == "bytes" else load(train(kind), tmp_path)
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 333)))
    splits = load_splits(saved(tmp_path / "a.jsonl", [text] * copies), tokenizer)
    [head], [tail] = (texts_of(corpus, tokenizer) for corpus in splits)
    assert (head + tail, len(tail)) == (text, 7)
    assert [corpus.byte_count for corpus in splits] == [len(head.encode()), len(tail.encode())]
    assert [corpus.take(np.array(0)) for corpus in splits] == [tokenizer.start_id] * 2


def test_too_little_to_split(tmp_path):
    with pytest.raises(InputError, match=r"too small to split.*Data\.validation_source"):
        load_splits(saved(tmp_path / "a.jsonl", ["a"]), BYTES)


def test_a_validation_source_is_used_and_overlap_is_reported(tmp_path, caplog):
    validation = saved(tmp_path / "b.jsonl", ["b", "c"])
    data = replace(saved(tmp_path / "a.jsonl", ["a", "b"]), validation_source=validation.source)
    assert list(map(texts_of, load_splits(data, BYTES))) == [["a", "b"], ["b", "c"]]
    assert "1 of 2 validation documents are in the training text" in caplog.text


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
        writer.write_tokens(*args)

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
