"""Reads the text columns of JSON Lines, CSV and Parquet files and of Hub data sets.

Importing this module imports `datasets`, which is slow: do it only when there is a table to read.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import pyarrow as pa

from attnlab.data.files import format_of, is_gzip, open_text, read_text, reading
from attnlab.data.locations import cause_of, silenced
from attnlab.errors import InputError, suggest

type Fields = dict[str, str]  # the setting that names each wanted column, and that name
type Row = tuple[str | None, ...]

_READ_ROWS = 1000
_BATCH_ROWS = 64  # few, since a row may be a book


def read_table(path: Path, fields: Fields, encoding: str, delimiter: str | None) -> Iterator[Row]:
    kind = format_of(path)
    if kind != ".parquet" and not any(chunk.strip() for chunk in read_text(path, encoding)):
        return
    try:
        with reading(path):
            if kind == ".parquet":
                yield from _select(
                    path, _stream(datasets.IterableDataset.from_parquet, path, batch_size=_READ_ROWS), fields
                )
            elif kind in (".csv", ".tsv"):
                yield from _read_csv(path, fields, encoding, delimiter or ("\t" if kind == ".tsv" else ","))
            else:
                with open_text(path, encoding) as lines:
                    yield from _read_json_lines(path, lines, fields)
    except InputError:
        raise
    except (ValueError, pa.ArrowException) as error:
        fix = "Check that it is whole." if kind == ".parquet" else "Check its quotes, its header and Data.delimiter."
        raise InputError(f"Cannot read {path} as {kind[1:].upper()}: {cause_of(error)}. {fix}") from error


def read_hub(name: str, subset: str | None, split: str, fields: Fields) -> Iterator[Row]:
    try:
        with _quiet():
            dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the Hub's client, its HTTP library and each file format have their own kinds
        raise InputError(
            f"The path {name} does not exist, and the Hub gave no split '{split}' of a data set of that name: "
            f"{cause_of(error)}. Check the name, Data.subset, Data.split and the network."
        ) from error
    yield from _select(name, dataset.with_format("arrow").iter(_BATCH_ROWS), fields)


@contextmanager
def _quiet() -> Iterator[None]:
    with silenced("datasets", "huggingface_hub"), ExitStack() as restore:
        for library in (datasets.utils, huggingface_hub.utils):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                restore.callback(library.enable_progress_bars)
        yield


def _stream(reader: Any, path: Path, **options: Any) -> Iterator[pa.Table]:
    """Streams, so that `datasets` keeps no copy of the file."""
    with silenced("datasets"), tempfile.TemporaryDirectory() as scratch:
        # `datasets` reads a path as a pattern and a URL, so give it a plain name.
        link = Path(scratch, "table.gz" if is_gzip(path) else "table")
        link.symlink_to(path.absolute())
        dataset = reader(str(link), cache_dir=scratch, **options)
        yield from dataset.with_format("arrow").iter(_BATCH_ROWS)


def _read_csv(path: Path, fields: Fields, encoding: str, delimiter: str) -> Iterator[Row]:
    options = {"sep": delimiter, "encoding": encoding, "na_filter": False, "chunksize": _READ_ROWS}
    for first_row in list(_stream(datasets.IterableDataset.from_csv, path, nrows=1, **options)):
        columns = first_row.column_names
        _require_fields(path, [name for name in columns if not name.startswith("__index_level_")], fields)
        if first_row.schema.names[-1].startswith("__index_level_"):
            raise ValueError("the first row has more cells than the header")
        # Without declared types, "007" would become 7.
        features = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
        for row in _select(
            path, _stream(datasets.IterableDataset.from_csv, path, features=features, **options), fields
        ):
            yield tuple(text and text.replace("\r\n", "\n") for text in row)


def _select(where: Path | str, tables: Iterable[pa.Table], fields: Fields) -> Iterator[Row]:
    for table in tables:
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()
        _require_fields(where, table.column_names, fields)
        columns = [table[name].to_pylist() for name in fields.values()]
        for setting, column in zip(fields, columns, strict=True):
            for kind in set(map(type, column)) - {str, type(None)}:
                raise _not_text(where, setting, fields[setting], kind)
        yield from zip(*columns, strict=True)


def _read_json_lines(path: Path, lines: Iterable[str], fields: Fields) -> Iterator[Row]:
    """Not through `datasets`: it fails when a late row has a new field, and reads date-like text as a time."""
    columns: set[str] = set()
    for number, line in enumerate(lines, start=1):
        line = line.removeprefix("\ufeff").removesuffix("\n")  # files that were joined have a mark each
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line, strict=False)
            if not isinstance(record, dict):
                raise ValueError("it holds no object")
            record = _flatten(record)
            row = tuple(map(record.get, fields.values()))
            for setting, text in zip(fields, row, strict=True):
                if isinstance(text, str):
                    text.encode()  # JSON can spell half of a surrogate pair, which is no character
                elif text is not None:
                    raise _not_text(f"{path}, line {number}", setting, fields[setting], type(text))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{path}, line {number}, is not valid JSON Lines: {cause}. Each line must be one whole JSON object."
            ) from error
        if not columns.issuperset(fields.values()):
            columns.update(record)
        yield row
    parents = {name.rpartition(".")[0] for name in columns}  # null in one row, an object in another
    _require_fields(path, sorted(columns - parents), fields)


def _flatten(record: dict[str, Any]) -> dict[str, Any]:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    if dict not in map(type, record.values()):
        return record
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": leaf for inner, leaf in _flatten(value).items()})
        else:
            flat[key] = value
    return flat


def _require_fields(where: Path | str, columns: list[str], fields: Fields) -> None:
    for setting, name in fields.items():
        if name in columns:
            continue
        for delimiter in ";\t|,":
            if any(name in column.replace('"', "").split(delimiter) for column in columns):
                raise InputError(f"{where} has {delimiter!r} between its columns. Set Data.delimiter to {delimiter!r}.")
        hint = suggest(repr(name), (repr(column[:60]) for column in columns[:50]))
        raise InputError(f"{where} has no column {name!r}. Set {setting} to the one that holds the text. {hint}")


def _not_text(where: Path | str, setting: str, name: str, kind: type) -> InputError:
    return InputError(f"{where}: {name!r} holds {kind.__name__}, not text. Set {setting} to a column of strings.")
