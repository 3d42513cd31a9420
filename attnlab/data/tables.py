"""Reads the text columns of JSON Lines, CSV and Parquet files, in memory for a few rows."""

import csv
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from attnlab.data.files import CHUNK, format_of, open_text, read_text, reading
from attnlab.data.locations import cause_of
from attnlab.errors import InputError, suggest

type Fields = dict[str, str]  # the setting that names each wanted column, and that name
type Row = tuple[str | None, ...]

MAX_ROW = 250_000_000  # characters. Without a limit, an unclosed quote would take in the rest of the file


def read_table(path: Path, fields: Fields, encoding: str, delimiter: str | None) -> Iterator[Row]:
    kind = format_of(path)
    with reading(path):
        if kind == ".parquet":
            yield from _read_parquet(path, fields)
        elif any(chunk.strip() for chunk in read_text(path, encoding)):
            lines = _lines(path, encoding)
            if kind in (".csv", ".tsv"):
                yield from _read_csv(path, lines, fields, delimiter or ("\t,;|" if kind == ".tsv" else ",;\t|"))
            else:
                yield from _read_json_lines(path, lines, fields)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while line := file.readline(MAX_ROW + 1):
            if len(line) > MAX_ROW:
                raise InputError(f"{path} has a line of over {MAX_ROW:,} characters. Save that text as a text file.")
            yield line.removeprefix("\ufeff")  # files that were joined have a mark each


def _read_csv(path: Path, lines: Iterator[str], fields: Fields, delimiters: str) -> Iterator[Row]:
    """With the first of `delimiters` by which the header has the fields."""
    csv.field_size_limit(MAX_ROW)
    blank, first_line = next((count, line) for count, line in enumerate(lines) if line.strip())

    def fits(delimiter: str) -> bool:
        names = first_line.replace('"', "").split(delimiter)
        return all(_matches(name, names) for name in fields.values())

    delimiter = next(filter(fits, delimiters), delimiters[0])
    spaced = first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0
    reader = csv.reader(itertools.chain([first_line], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    rows = (row for row in reader if any(cell.strip() for cell in row) or len(row) > 1)
    try:
        header = next(rows, [])
        places = [header.index(name) for name in _find_columns(f"{path}, on its first line,", header, fields)]
        for row in rows:
            if len(row) > len(header):
                raise csv.Error("it has more cells than the header")
            if row != header:  # files that were joined have one each
                yield tuple(row[place] if place < len(row) else None for place in places)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {blank + reader.line_num}, is not valid CSV: {error}. "
            "Check its quotes, its header and Data.delimiter."
        ) from error


def _read_parquet(path: Path, fields: Fields) -> Iterator[Row]:
    try:
        with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False) as file:
            columns = _find_columns(path, _flattened(file.schema_arrow.empty_table()).column_names, fields)
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                rows = min(group.num_rows * CHUNK // max(group.total_byte_size, 1) + 1, 1000)
                batches = file.iter_batches(rows, [index], columns, use_threads=False)
                yield from select(path, map(pa.table, batches), fields)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {cause_of(error)}. Check that it is whole.") from error


def select(where: Path | str, tables: Iterable[pa.Table], fields: Fields) -> Iterator[Row]:
    for table in map(_flattened, tables):
        columns = [table[name].to_pylist() for name in _find_columns(where, table.column_names, fields)]
        for setting, column in zip(fields, columns, strict=True):
            for kind in set(map(type, column)) - {str, type(None)}:
                raise _not_text(where, setting, fields[setting], kind)
        yield from zip(*columns, strict=True)


def _flattened(table: pa.Table) -> pa.Table:
    return _flattened(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def _read_json_lines(path: Path, lines: Iterable[str], fields: Fields) -> Iterator[Row]:
    """Arrow's reader fails when a late row has a new field, and reads date-like text as a time."""
    columns: set[str] = set()
    for number, line in enumerate(lines, start=1):
        line = line.removesuffix("\n")
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line, strict=False)
            if not isinstance(record, dict):
                raise ValueError("it holds no object")
            record = _flatten(record)
            names = [name if name in record else [*_matches(name, record), name][0] for name in fields.values()]
            row = tuple(map(record.get, names))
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
        if not columns.issuperset(names):
            columns.update(record)
        yield row
    parents = {name.rpartition(".")[0] for name in columns}  # null in one row, an object in another
    _find_columns(path, sorted(columns - parents), fields)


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


def _matches(name: str, columns: Collection[str]) -> list[str]:
    """The columns of that very name, or else those that differ in letter case and outer spaces."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if column.strip().casefold() == name.casefold()]


def _find_columns(where: Path | str, columns: list[str], fields: Fields) -> list[str]:
    for setting, name in fields.items():
        if (count := len(_matches(name, columns))) > 1:
            raise InputError(f"{where} has {count} columns named {name!r}. Rename all but one.")
        if not count:
            hint = suggest(repr(name), (repr(column[:60]) for column in columns[:50]))
            raise InputError(f"{where} has no column {name!r}. Set {setting} to the one that holds the text. {hint}")
    return [_matches(name, columns)[0] for name in fields.values()]


def _not_text(where: Path | str, setting: str, name: str, kind: type) -> InputError:
    return InputError(f"{where}: {name!r} holds {kind.__name__}, not text. Set {setting} to a column of strings.")
