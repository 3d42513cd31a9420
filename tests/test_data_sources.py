import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from attnlab.data import files, tables
from attnlab.data.sources import Data, Source
from attnlab.errors import InputError

TEXTS = ["a\n\nb\n", "007", "NA", "None", "2024-01-02", ' café, "quoted"; \u2028 ']


def read(path, **options):
    return ["".join(text) for (text,) in Source(Data(str(path), **options), paired=False).rows()]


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


CLEAN = {
    ".txt": ("a\n\ncafé\n", ["a\n\ncafé\n"]),
    ".jsonl": (json_lines({"text": text} for text in TEXTS) + "\n \n", TEXTS),
    ".csv": (table(TEXTS) + "\n", TEXTS),
    ".tsv": (table(TEXTS, "\t"), TEXTS),
}
SAVED = {
    "clean": (str.encode, "", "utf-8"),
    "bom": (lambda text: text.encode("utf-8-sig"), "", "utf-8"),
    "crlf": (lambda text: text.replace("\n", "\r\n").encode(), "", "utf-8"),
    "gzip": (lambda text: gzip.compress(text.encode("utf-8-sig")), ".gz", "utf-8"),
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
    monkeypatch.setattr(tables, "MAX_ROW", 20)
    with pytest.raises(InputError, match=f"{name} has a line of over 20 characters"):
        read(write(tmp_path / name, '{"text": "' + "a" * 20 + '"}'))


def test_tables_that_were_joined(tmp_path):
    assert read(write(tmp_path / "a.csv", ("\ufeff" + table(TEXTS)) * 2)) == TEXTS * 2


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
        ("a.json", '[{"text": "a"}]', "one whole JSON object"),
        ("a.jsonl", r'{"text": "\ud83d"}', "line 1.*surrogates"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds list"),
        ("a.jsonl", '{"id": 1, "body": "a"}', "Data.field.*Choose from: 'body', 'id'"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "2 columns named"),
        ("a.csv", "id,texts\n1,a\n", "Data.field.*Did you mean 'texts'"),
        ("a.csv", "My export\nid,text\n1,a\n", "on its first line, has no column 'text'"),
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


def test_hub_data(tmp_path, monkeypatch):
    def load_dataset(name, subset, split):
        if (name, subset) != ("owner/set", "en"):
            raise FileNotFoundError("no such set")
        return datasets.Dataset.from_dict({"text": [split, None], "label": [0, 1]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/set", subset="en", split="test") == ["test"]
    with pytest.raises(InputError, match="'label' holds int"):
        read("owner/set", subset="en", field="label")
    with pytest.raises(InputError, match=r"owner/set does not exist.*no such set.*Data\.subset"):
        read("owner/set")


def test_validation_data():
    assert Data("owner/set").validation() is None
    assert Data("owner/set", validation_split="dev").validation() == Data("owner/set", split="dev")
    assert Data("a.txt", validation_source="b.txt").validation() == Data("b.txt")
    assert Data("a.txt", validation_split="dev").validation() is None  # it would be the training text again


@pytest.mark.parametrize(
    "option",
    [{"validation_share": 0}, {"validation_share": 2}, {"encoding": "hex"}, {"delimiter": "tab"}, {"source": ""}],
)
def test_bad_options_are_named(option):
    with pytest.raises(InputError, match=f"Data.{next(iter(option))}"):
        Data(**option)
