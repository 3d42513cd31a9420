"""Reads the text columns of CSV and TSV files, a row at a time."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from attnlab.data import files
from attnlab.data.columns import Fields, Row, find_columns, matches
from attnlab.errors import InputError

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # in the order in which they are tried
_HEAD_LINES = 30  # the header is looked for among these
_LONGEST_NAME = 60  # characters of a column's name
_EXCEL_DELIMITER = re.compile(r'\s*"?sep=(.)"?\n')
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')


def table_format(head: str, fields: Fields) -> str | None:
    """The format, "csv" or "tsv", if a text begins like a table: with a header, and rows of as many cells."""
    csv.field_size_limit(files.MAX_ROW)
    header_line = head[:4096].lstrip("\n").partition("\n")[0]
    for delimiter in filter(header_line.__contains__, "\t,;"):
        names = _cells(header_line, delimiter)
        has_fields = _has_fields(names, fields)
        if _are_names(names) and (has_fields or (delimiter == "\t" and all(names))):
            rows = list(islice(filter(None, csv.reader(io.StringIO(head), delimiter=delimiter)), _HEAD_LINES))
            whole_rows = rows[:-1] if len(head) >= files.CHUNK - 1 else rows
            if len(rows) > (1 if has_fields else 2) and all(len(row) == len(names) for row in whole_rows):
                return "tsv" if delimiter == "\t" else "csv"
    return None


def read_csv(path: Path, fields: Fields, encoding: str, delimiters: str, quoted: bool | None) -> Iterator[Row]:
    """`quoted` says whether quotes enclose cells. With None they do, unless a TSV file shows that they are text."""
    if not (head := files.read_head(path, encoding)):
        return
    csv.field_size_limit(files.MAX_ROW)
    titles, delimiter = _find_header(head, fields, delimiters)

    def from_header() -> tuple[int, str, Iterator[str]]:
        lines = files.read_lines(path, encoding)
        filled = ((above, line) for above, line in enumerate(lines) if line.strip())
        return *next(islice(filled, titles, None)), lines

    in_doubt = quoted is None and delimiter == "\t"
    if in_doubt and _quotes_are_text(*from_header()[1:]):
        quoted = in_doubt = False
    lines_above, header_line, lines = from_header()
    reader = csv.reader(
        chain([header_line], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0,
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
    )
    rows = (row for row in reader if len(row) > 1 or any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        places = [header.index(name) for name in find_columns(f"{path}, on its first line,", header, fields)]
        last_line = reader.line_num
        for row in rows:
            if len(row) > len(header):
                raise csv.Error("it has more cells than the header")
            if in_doubt and reader.line_num > last_line + 1 and _may_be_several_rows(row, len(header)):
                raise InputError(
                    f"{path}, line {lines_above + reader.line_num}, closes a quote that an earlier line opened, so "
                    "those lines are one row or several. Set Data.quoted=True if quotes enclose cells, as "
                    "spreadsheets write them, or False if each line is a row."
                )
            last_line = reader.line_num
            if row == header:  # files that were joined have one each
                row = []
            yield tuple(row[place] if place < len(row) else None for place in places)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {lines_above + reader.line_num}, is not valid CSV: {error}. "
            "Check its quotes, its header and Data.delimiter. If its quotes are only text, set Data.quoted=False."
        ) from error


def _find_header(head: str, fields: Fields, delimiters: str) -> tuple[int, str]:
    """How many lines that are not blank lie above the header, and the delimiter by which it has the fields."""
    lines = head.lstrip("\n").split("\n", _HEAD_LINES)[:_HEAD_LINES]
    titles = 0
    if hint := _EXCEL_DELIMITER.match(head):
        delimiters = delimiters if len(delimiters) == 1 else hint[1]
        lines, titles = lines[1:], int(any(map(str.strip, lines[1:])))
    above: list[str] = []
    for line in lines:
        for delimiter in delimiters:
            names = _cells(line, delimiter)
            if _has_fields(names, fields) and _is_below_titles(names, above, delimiter):
                return titles + sum(bool(each.strip()) for each in above), delimiter
        above.append(line)
    return titles, max(delimiters, key="".join(lines[:1]).count)


def _is_below_titles(names: list[str], above: list[str], delimiter: str) -> bool:
    """Tells a header under a title from a row of data in which a cell happens to be a field's name."""
    if not "".join(above).strip():
        return True
    is_inside_a_cell = "".join(above).count('"') % 2
    filled_above = sum(map(bool, _cells(above[-1].strip(), delimiter)))
    return _are_names(names) and filled_above < sum(map(bool, names)) and not is_inside_a_cell


def _cells(line: str, delimiter: str) -> list[str]:
    return line.replace('"', "").split(delimiter)


def _has_fields(names: list[str], fields: Fields) -> bool:
    return all(matches(name, names) for name in fields.values())


def _are_names(cells: list[str]) -> bool:
    return not any(len(cell) > _LONGEST_NAME or cell.strip().isdigit() for cell in cells)


def _quotes_are_text(header_line: str, lines: Iterator[str]) -> bool:
    """Whether each line of a TSV file is a whole row, and some cell opens a quote that does not enclose it."""
    tabs = header_line.count("\t")
    if not tabs:
        return False  # in one column, every line of a quoted cell looks like a row
    found = False
    for line in lines:
        if line.count("\t") != tabs and line.strip():
            return False
        if not found and '"' in line:
            cells = line.removesuffix("\n").split("\t")
            found = any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return found


def _may_be_several_rows(row: list[str], columns: int) -> bool:
    """Whether its first and last lines each have the cells of a whole TSV row. An indented line does not count."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.lstrip("\t").count("\t") == columns - 1 for line in (lines[0], lines[-1]))
