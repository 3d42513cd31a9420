import bz2
import csv
import gzip
import io
import json
import lzma
import random
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from attnlab.data import files
from attnlab.data.sources import Data, Source
from attnlab.errors import InputError

TEXTS = ["a\n\nb\n", "007", "NA", "None", "2024-01-02", ' café, "quoted"; \u2028 ']


def read(source, held_out=False, **options):
    return rows_of(Data(tuple(map(str, source)) if isinstance(source, tuple) else str(source), **options), held_out)


def rows_of(data, held_out=False):
    source = Source(data, False, held_out) if held_out else Source(data, False)
    texts = ["".join(text) for (text,) in source.rows()]
    source.report_skipped()
    return texts


def named_files(folder, names):
    """Each file holds its own name, as text or as one row."""
    for name in names:
        write(folder / name, json_lines([{"text": name}]) if ".json" in name else name)
    return folder


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(texts, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([("id", "text"), *enumerate(texts)])
    return out.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


CLEAN = {
    ".txt": ("a\n\ncafé\n", ["a\n\ncafé\n"]),
    ".jsonl": (json_lines({"text": text} for text in TEXTS) + "\n \n", TEXTS),
    ".json": (json.dumps([{"text": text} for text in TEXTS], indent=1), TEXTS),
    ".csv": (table(TEXTS) + "\n", TEXTS),
    ".tsv": (table(TEXTS, "\t"), TEXTS),
}
SAVED = {
    "clean": (str.encode, "", "utf-8"),
    "bom": (lambda text: text.encode("utf-8-sig"), "", "utf-8"),
    "crlf": (lambda text: text.replace("\n", "\r\n").encode(), "", "utf-8"),
    "gzip": (lambda text: gzip.compress(text.encode("utf-8-sig")), ".gz", "utf-8"),
    "xz": (lambda text: lzma.compress(text.encode(), preset=0), ".xz", "utf-8"),
    "bzip2": (lambda text: bz2.compress(text.encode(), 1), ".bz2", "utf-8"),
    "zstd in two frames": (lambda text: zstd(text[:3].encode()) + zstd(text[3:].encode()), ".zst", "utf-8"),
    "utf-16": (lambda text: text.encode("utf-16"), "", "utf-16"),
    "gzip of utf-16": (lambda text: gzip.compress(text.encode("utf-16")), ".gz", "utf-16"),
    "utf-16-le with a mark": (lambda text: text.encode("utf-16"), "", "utf-16-le"),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("suffix", CLEAN)
def test_every_way_of_saving_gives_the_clean_text(suffix, way, tmp_path):
    (content, truth), (encode, ending, encoding) = CLEAN[suffix], SAVED[way]
    path = write(tmp_path / "my data [1]" / f"é *{suffix.upper()}{ending}", encode(content))
    assert read(path, encoding=encoding) == truth


def test_a_line_end_may_straddle_two_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 2)
    assert read(write(tmp_path / "a.txt", "a\r\n\r\nbé\r\nc")) == ["a\n\nbé\nc"]


def test_a_json_line_may_be_a_book_and_other_fields_may_vary(tmp_path):
    rows = [{"text": "word " * 2_200_000, "meta": 1}, {"text": "b", "meta": {"x": []}, "new": "key"}]
    assert read(write(tmp_path / "a.jsonl", json_lines(rows))) == [row["text"] for row in rows]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_row_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW", 20)
    with pytest.raises(InputError, match=f"{name} has a line of over 20 characters"):
        read(write(tmp_path / name, '{"text": "' + "a" * 20 + '"}'))


@pytest.mark.parametrize("seed", range(3))
def test_json_in_any_layout_is_read_across_chunks(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    texts = ["".join(rng.choices('ab"\\[]{},\n é', k=rng.randint(1, 40))) for _ in range(20)]
    records = [{"n": float("nan"), "text": text, "more": [1, {"a": "]"}]} for text in texts]
    monkeypatch.setattr(files, "CHUNK", rng.randint(2, 50))
    indented = "\n".join(json.dumps(record, indent=2) for record in records)
    for content in (json.dumps(records), json.dumps(records, indent=2), json.dumps(texts), indented):
        assert read(write(tmp_path / "a.json", content)) == texts


def test_tables_that_were_joined_have_their_headers_counted(tmp_path, caplog):
    assert read(write(tmp_path / "a.csv", ("\ufeff" + table(TEXTS)) * 2)) == TEXTS * 2
    assert "skipped 1 documents that are missing, null, empty or a repeated header" in caplog.text


@pytest.mark.parametrize(
    "above",
    ["My export\n", "sep=;\n", "Report;\n;\n", "# Made: today\n# By: me\n", "Made;today\n\n", 'sep=;\n"A title"\n'],
)
def test_lines_above_the_header_are_passed_over(above, tmp_path):
    assert read(write(tmp_path / "a.csv", above + table(TEXTS, ";"))) == TEXTS


@pytest.mark.parametrize(
    "texts", [['"Unclosed', "middle", 'closed"', "last"], ['"Yes," he said', '"Whole"'], ["first", '"never closed']]
)
def test_quotes_in_a_tsv_file_may_be_text(texts, tmp_path):
    for row in ("{0}\t{1}\n", "{1}\t{0}\n"):
        content = row.format("id", "text") + "".join(row.format(*each) for each in enumerate(texts))
        assert read(write(tmp_path / "a.tsv", content)) == texts


def test_the_user_decides_quotes_that_are_in_doubt(tmp_path):
    path = write(tmp_path / "a.tsv", 'text\n"one\ntwo"\n')
    assert read(path, quoted=False) == ['"one', 'two"']
    assert read(path, quoted=True) == read(path, splitting="documents") == ["one\ntwo"]


@pytest.mark.parametrize("delimiter", ",\t")
def test_what_the_csv_module_writes_is_read_back(delimiter, tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        texts = ["x" + "".join(rng.choices('ab" ,\n', k=rng.randint(0, 8))) for _ in range(4)]
        assert read(write(tmp_path / "a.tsv", table(texts, delimiter))) == texts


@pytest.mark.parametrize(
    ("name", "kind", "encoding"),
    [("part-00000", "jsonl", "utf-8"), ("train.jsonl.00", "jsonl", "utf-8"), ("Book1.txt", "tsv", "utf-16")],
)
def test_a_table_under_another_name_needs_its_format(name, kind, encoding, tmp_path):
    content, truth = CLEAN[f".{kind}"]
    path = write(tmp_path / name, content.encode(encoding))
    write(tmp_path / "_SUCCESS", "")
    with pytest.raises(InputError, match=f"{name} looks like {kind.upper()}.*Data.format='{kind}'"):
        read(path, encoding=encoding)
    assert read(path, encoding=encoding, format=kind) == read(tmp_path, encoding=encoding, format=kind) == truth
    assert read(path, encoding=encoding, format="text") == [content]


@pytest.mark.parametrize(
    "text",
    ["Text, he said,\nwas all.\n", "\tIndented.\n\tAgain.\n\tAnd again.\n", "{a} and {b}", "1\tIn\n2\tthe\n3\tend\n"],
)
def test_prose_is_not_taken_for_a_table(text, tmp_path):
    assert read(write(tmp_path / "a.txt", text)) == [text]


def test_a_folder_of_save_to_disk(tmp_path):
    splits = {"train": ["a", "b"], "validation": ["c"], "unsupervised": ["d" * 999]}
    sets = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(sets).save_to_disk(tmp_path)
    [shard] = (tmp_path / "train").glob("*.arrow")
    write(shard.with_name("cache-0123456789abcdef.arrow"), shard.read_bytes())  # as `map` leaves
    assert read(tmp_path) == read(tmp_path / "train") == ["a", "b"]
    assert rows_of(Data(str(tmp_path)).validation()) == ["c"]
    assert read(tmp_path, split="unsupervised") == splits["unsupervised"]


def test_nested_fields(tmp_path):
    rows = [{"translation": {"en": "one", "de": "eins"}}, {"translation": None}, {"translation": {"en": "two"}}]
    write(tmp_path / "a.jsonl", json_lines(rows))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "b.parquet")
    assert read(tmp_path, field="translation.en") == ["one", "two"] * 2
    for name in ("a.jsonl", "b.parquet"):
        with pytest.raises(InputError, match=r"Did you mean 'translation\.(en|de)'"):
            read(tmp_path / name, field="translation")


def test_a_delimiter_is_an_option(tmp_path):
    assert read(write(tmp_path / "a.csv", table(TEXTS, "^")), delimiter="^") == TEXTS


@pytest.mark.parametrize("delimiter", ";\t|")
def test_the_header_tells_a_usual_delimiter(delimiter, tmp_path):
    assert read(write(tmp_path / "a.csv", table(TEXTS, delimiter))) == TEXTS


def test_a_column_may_differ_in_case_and_spaces_and_text_may_be_in_any_script(tmp_path):
    text = "Привет, 世界 مرحبا 🙂"
    write(tmp_path / "a.csv", f'id, TEXT \n1, "{text}"\n')
    write(tmp_path / "b.jsonl", json_lines([{"Text": text}]))
    write(tmp_path / "c.jsonl", json_lines([{"Text": "not this", "text": text}]))
    pq.write_table(pa.table({"Text": [text]}), tmp_path / "d.parquet")
    write(tmp_path / "e.txt", text)
    assert read(tmp_path) == [text] * 5


def test_a_folder_is_read_in_order_without_its_strays(tmp_path, caplog):
    for name in ("b.txt", "a/z.md", "c", ".DS_Store", ".git/config", "cover.png", "README.md", "b.txt~"):
        write(tmp_path / name, name)
    (tmp_path / "a" / "circle").symlink_to(tmp_path)
    assert read(tmp_path) == ["a/z.md", "b.txt", "c"]
    assert "skipped 6 hidden or stray entries: .DS_Store, .git, README.md" in caplog.text


@pytest.mark.parametrize("beside", ["SHA256SUMS.txt", "urls.txt"])
def test_a_folder_of_unreadable_shards_is_refused(beside, tmp_path):
    write(tmp_path / "shard-0.bin", bytes(9999))
    write(tmp_path / beside, "0a1b2c  shard-0.bin\n")
    with pytest.raises(InputError, match=r"shard-0\.bin.*Data\.format"):
        read(tmp_path)


def test_runs_and_sweeps_are_never_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNLAB_CACHE", "cache")
    named_files(tmp_path, ["book.txt", "logs/mine.log", "posts.jsonl", "cache/tokens/0a/0.tokens"])
    write(tmp_path / "runs/done/model.json", json.dumps({"format_version": 1}, indent=2))
    named_files(tmp_path / "runs", ["done/metrics.jsonl", "half/.lock", "half/tokenizer/tokenizer.json"])
    named_files(tmp_path / "runs", ["sweep/.lock", "sweep/logs/1/0_log.txt", "sweep/results.md"])
    named_files(tmp_path / "copied_sweep", ["results.md", "results.csv", "report.html"])
    named_files(tmp_path / "export", ["config.json", "model.safetensors"])
    assert read(".") == read("**") == ["book.txt", "logs/mine.log", "posts.jsonl"]
    assert read("**/*.jsonl") == ["posts.jsonl"]
    with pytest.raises(InputError, match="runs/done holds a run"):
        read("runs/done")


def test_a_links_own_name_gives_its_format(tmp_path):
    (tmp_path / "train.jsonl").symlink_to(write(tmp_path / "blobs" / "0a1b2c", CLEAN[".jsonl"][0]))
    data = Data(str(tmp_path / "train.jsonl"), str(tmp_path / "train.jsonl")).anchored()
    assert rows_of(data) == rows_of(data.validation()) == TEXTS


def test_several_sources_and_globs_work_from_any_folder(tmp_path, monkeypatch):
    folder = named_files(tmp_path / "my [data]", ["a/2.dat", "a/1.dat", "a/3.txt", "b.jsonl", "c.txt"])
    monkeypatch.chdir(folder)
    data = Data(("b.jsonl", "a/*.dat"), validation_source=("c.txt", "a/3.txt")).anchored()
    monkeypatch.chdir(tmp_path)
    assert rows_of(data) == ["b.jsonl", "a/1.dat", "a/2.dat"]
    assert rows_of(data.validation()) == ["c.txt", "a/3.txt"]
    with pytest.raises(InputError, match="matches nothing"):
        read("*.csv")


@pytest.mark.parametrize(
    ("train", "validation", "unread"),
    [
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
        (["train/a.txt", "train/the_test.txt"], ["valid/b.txt"], ["test/c.txt", "SOURCES.md"]),
        (["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"], [], ["data/test-00000-of-00001.json"]),
        (["de/c4-train.00000-of-01024.json"], ["de/c4-validation.00000-of-00008.json"], []),
        (["Train_data.txt"], ["dev.txt"], ["my_test_set.txt"]),
        (["corpus.txt", "more.txt"], ["val.txt"], ["test.txt"]),
        (["train/a.py"], ["valid/b.py"], []),
        (["emma.txt", "the_test_of_time.txt", "the_train.txt"], [], []),
        (["emma.txt", "train.txt"], [], []),
        (["the_test.txt"], [], []),
        (["dev/notes.md", "test/data.txt", "test_x.py", "train.py", "valid.py"], [], []),
    ],
    ids=lambda names: names[0] if names else "",
)
def test_files_named_as_splits_are_those_splits(train, validation, unread, tmp_path):
    named_files(tmp_path, train + validation + unread)
    for source in (str(tmp_path), f"{tmp_path}/*"):
        assert read(source) == train
        held = Data(source).validation()
        assert (rows_of(held) if held else []) == validation
        assert read(source, held_out=True) == (validation or unread or train)
    assert sorted(read(tmp_path, split="all")) == sorted(train + validation + unread)


def test_settings_choose_among_named_splits(tmp_path):
    folder = named_files(tmp_path, ["test.txt", "train.txt", "valid.txt"])
    assert read(folder, held_out=True, split="train") == ["train.txt"]
    assert read(folder, split="train+dev") == ["train.txt", "valid.txt"]
    assert Data(str(folder), split="train+dev").validation() is None
    assert rows_of(Data(str(folder), validation_split="test").validation()) == ["test.txt"]
    assert rows_of(Data("other.txt", str(folder), split="train").validation(), held_out=True) == ["valid.txt"]
    with pytest.raises(InputError, match=r"no split 'tset'.*test, train, validation"):
        read(folder, split="tset")
    write(folder / "everything.txt", "test.txt train.txt valid.txt")
    with pytest.raises(InputError, match=r"most of its text is in others: everything\.txt"):
        read(folder)


def test_the_default_is_the_standard_library():
    paths = Source(Data(), paired=False).files
    assert json.__file__ in map(str, paths)
    assert not [path for path in paths if path.suffix != ".py" or path.parent.name in ("site-packages", "test")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "Data.encoding"),
        ("a.jsonl", '{"text": "café"}'.encode("cp1252"), "Data.encoding"),
        ("late.csv", ("text\n" + "a" * 2_000_000 + "\né\n").encode("cp1252"), "Data.encoding"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.csv", "text\na\n".encode("utf-16-le"), "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "Check that it is whole"),
        ("a.txt", "", "holds no text"),
        ("a.jsonl", "", "holds no text"),
        ("a.csv", "text\n", "holds no text"),
        ("a.jsonl", '{"text": null}', "holds no text"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3, is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"', "line 2, is not valid JSON"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "Expecting ','"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "one whole JSON object"),
        ("a.json", "[]", "holds no text"),
        ("a.txt.zst", zstd(b"text" * 99)[:-3], "Check that it is whole"),
        ("a.txt.xz", b"text" * 9, "Check that it is whole"),
        ("a.tar.gz", gzip.compress(b"text", mtime=0), "Unpack it"),
        ("a.arrow", "not Arrow", "as an Arrow stream"),
        ("a.jsonl", r'{"text": "\ud83d"}', "line 1.*surrogates"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds list"),
        ("a.jsonl", '{"id": 1, "body": "a"}', "Data.field.*Choose from: 'body', 'id'"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "2 columns named"),
        ("a.csv", "id,texts\n1,a\n", "Data.field.*Did you mean 'texts'"),
        ("a.csv", "kind,body\nimage,a\ntext,b\nimage,c\n", "has no column 'text'"),
        ("a.csv", 'body\n"a\n\ntext\nb"\n', "has no column 'text'"),
        ("a.tsv", 'text\n"one\ntwo\nthree"\n', "line 4.*Data.quoted"),
        ("a.tsv", 'id\ttext\n1\t"one\n2\n3\tthree"\n', "line 4.*Data.quoted"),
        ("a.csv", "text\na, b\n", "more cells than the header"),
        ("a.csv", "\ntext\na\nb, c\n", "line 4"),
        ("a.csv", 'text\n"a\n', "quotes"),
        ("a.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("a.tsv", 'text\n"Yes," he said\n', "line 2.*quotes"),
        ("a.parquet", "not parquet", "as Parquet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named_with_its_cause(name, content, message, tmp_path, capfd):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(write(tmp_path / name, content))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["book", "texts/book", "gone/book.txt", "./gone/book", "gone/a/b", "texts/"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(datasets, "load_dataset")
    write(tmp_path / "texts" / "cover.png", "")
    with pytest.raises(InputError, match=r"does not exist\. |holds no data files \(only cover\.png\)"):
        read(name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub. Each commit of a data set is a folder, which `datasets` itself reads."""
    branches = {None: "commit1", "old": "commit1"}

    def resolve_revision(name, repo_type, revision):
        if not (tmp_path / name).exists():
            raise FileNotFoundError("no such set")
        return SimpleNamespace(resolved=branches.get(revision, revision))

    def load_dataset(name, subset, revision="commit1", load=datasets.load_dataset, **options):
        return load(str(tmp_path / name / revision), subset, cache_dir=str(tmp_path / "datasets"), **options)

    def commit(name, shards):
        for shard, texts in shards.items():
            rows = json_lines({"text": text, "label": 0} for text in texts) if texts else "It is never fetched."
            write(tmp_path / name / f"{shard}.jsonl", rows)

    monkeypatch.setattr(huggingface_hub, "resolve_revision", resolve_revision)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return SimpleNamespace(commit=commit, branches=branches)


def test_only_the_needed_shards_of_a_hub_data_set_are_read(hub):
    rows = [str(number) for number in range(100)]
    hub.commit("owner/set/commit1", {"train-0": rows, "train-1": None, "test": ["a", None, "b", "c"]})
    assert read("owner/set", split="test") == ["a", "b", "c"]
    assert read("owner/set", split="train[1:3]+test[50%:]") == ["1", "2", "b", "c"]
    with pytest.raises(InputError, match="has no column 'txt'"):
        read("owner/set", field="txt")
    with pytest.raises(InputError, match=r"owner/gone does not exist.*no such set"):
        read("owner/gone")


def test_validation_data():
    assert Data("owner/set").validation() is None
    assert Data("owner/set", validation_split="dev").validation() == Data("owner/set", split="dev")
    assert Data("a.txt", validation_source="b.txt").validation() == Data("b.txt")
    assert Data("a.txt", validation_split="dev").validation() is None  # it would be the training text again


@pytest.mark.parametrize(
    "option",
    [
        {"validation_share": 0},
        {"validation_share": 2},
        {"encoding": "hex"},
        {"delimiter": "tab"},
        {"source": ""},
        {"source": ()},
        {"source": ("a", "")},
        {"format": "xml"},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(InputError, match=f"Data.{next(iter(option))}"):
        Data(**option)
