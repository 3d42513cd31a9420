"""Reads the text columns of CSV and TSV files, a row at a time."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from attnlab.data import files
from attnlab.data.columns import Fields, Row, find_columns, matches
from attnlab.errors import InputError

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # Each format's delimiters, in the order in which they are tried.
_HEAD_LINES = 30  # The header is looked for among this many lines.
_MAX_NAME_LENGTH = 60  # A longer cell is taken for data, and not for a column's name.
_EXCEL_DELIMITER = re.compile(r'\s*"?sep=(?P<delimiter>.)"?\n')  # Excel may write this line above the header.
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')


class _Header(NamedTuple):
    """Where a table's header is, and which delimiter it uses."""

    title_lines: int  # The number of lines above it that are not blank.
    delimiter: str


def table_format(head: str, fields: Fields) -> str | None:
    """Returns "csv" or "tsv" if a file's first chunk looks like a table: a header, and rows with as many cells."""
    csv.field_size_limit(files.MAX_ROW)
    header_line, _, _ = head[:4096].lstrip("\n").partition("\n")
    for delimiter in "\t,;":
        if delimiter not in header_line:
            continue
        # Prose has commas and semicolons too, so with those the header must name the wanted columns.
        names = _cells(header_line, delimiter)
        has_fields = _has_fields(names, fields)
        is_tsv_header = delimiter == "\t" and all(names)
        if not _are_names(names) or not (has_fields or is_tsv_header):
            continue
        filled_rows = (row for row in csv.reader(io.StringIO(head), delimiter=delimiter) if row)
        rows = list(islice(filled_rows, _HEAD_LINES))
        may_end_inside_row = len(head) >= files.CHUNK - 1
        whole_rows = rows[:-1] if may_end_inside_row else rows
        min_rows = 2 if has_fields else 3
        if len(rows) >= min_rows and all(len(row) == len(names) for row in whole_rows):
            return "tsv" if delimiter == "\t" else "csv"
    return None


def read_csv(path: Path, fields: Fields, encoding: str, delimiters: str, quoted: bool | None) -> Iterator[Row]:
    """The wanted columns of each row. The delimiter is the first of `delimiters` with which the header has them.

    `quoted` says whether quotes enclose cells. With None they do, unless a TSV file shows that its quotes are text.
    """
    head = files.read_head(path, encoding)
    if not head:
        return
    csv.field_size_limit(files.MAX_ROW)
    title_lines, delimiter = _find_header(head, fields, delimiters)

    quoting_in_doubt = quoted is None and delimiter == "\t"
    if quoting_in_doubt:
        _, header_line, lines = _open_at_header(path, encoding, title_lines)
        if _quotes_are_text(header_line, lines):
            quoted = False
            quoting_in_doubt = False

    lines_above, header_line, lines = _open_at_header(path, encoding, title_lines)
    space_follows_each_delimiter = header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0
    reader = csv.reader(
        chain([header_line], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=space_follows_each_delimiter,
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
    )
    rows = (row for row in reader if len(row) > 1 or any(cell.strip() for cell in row))  # Blank lines are not rows.
    try:
        header = next(rows, [])
        columns = [header.index(name) for name in find_columns(f"{path}, on its first line,", header, fields)]
        previous_line = reader.line_num
        for row in rows:
            if len(row) > len(header):
                raise csv.Error("it has more cells than the header")
            spans_lines = reader.line_num > previous_line + 1
            if quoting_in_doubt and spans_lines and _may_be_several_rows(row, len(header)):
                raise InputError(
                    f"{path}, line {lines_above + reader.line_num}, closes a quote that an earlier line opened, so "
                    "those lines are one row or several. Set Data.quoted=True if quotes enclose cells, as "
                    "spreadsheets write them, or False if each line is a row."
                )
            previous_line = reader.line_num
            if row == header:  # Files that were concatenated each bring a header, which counts as a row without text.
                row = []
            yield tuple(row[column] if column < len(row) else None for column in columns)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {lines_above + reader.line_num}, is not valid CSV: {error}. "
            "Check its quotes, its header and Data.delimiter. If its quotes are only text, set Data.quoted=False."
        ) from error


def _open_at_header(path: Path, encoding: str, title_lines: int) -> tuple[int, str, Iterator[str]]:
    """Returns the number of lines above the header, blank ones too, the header's line, and the lines after it."""
    lines = files.read_lines(path, encoding)
    filled_lines = ((number, line) for number, line in enumerate(lines) if line.strip())
    lines_above, header_line = next(islice(filled_lines, title_lines, None))
    return lines_above, header_line, lines


def _find_header(head: str, fields: Fields, delimiters: str) -> _Header:
    """Finds the first line that has the wanted columns, with any of `delimiters`.

    If there is none, the header is the first line, with the delimiter that it has most of. Reading it then reports
    which column is missing.
    """
    lines = head.lstrip("\n").split("\n", _HEAD_LINES)[:_HEAD_LINES]
    excel_lines = 0
    if excel_hint := _EXCEL_DELIMITER.match(head):
        if len(delimiters) > 1:  # A single delimiter is the user's choice, which wins.
            delimiters = excel_hint["delimiter"]
        lines = lines[1:]
        if any(line.strip() for line in lines):
            excel_lines = 1

    for number, line in enumerate(lines):
        above = lines[:number]
        for delimiter in delimiters:
            names = _cells(line, delimiter)
            if _has_fields(names, fields) and _is_below_titles(names, above, delimiter):
                title_lines = sum(1 for title in above if title.strip())
                return _Header(excel_lines + title_lines, delimiter)
    first_line = lines[0] if lines else ""
    return _Header(excel_lines, max(delimiters, key=first_line.count))


def _is_below_titles(names: list[str], above: list[str], delimiter: str) -> bool:
    """Whether the lines `above` are only titles, so that the line with the cells `names` is the header.

    Otherwise that line is a row of data, in which a cell happens to be a wanted column's name.
    """
    text_above = "".join(above)
    if not text_above.strip():
        return True
    is_inside_quoted_cell = text_above.count('"') % 2 == 1
    filled_cells_above = sum(1 for cell in _cells(above[-1].strip(), delimiter) if cell)
    filled_cells = sum(1 for name in names if name)
    return _are_names(names) and filled_cells_above < filled_cells and not is_inside_quoted_cell


def _cells(line: str, delimiter: str) -> list[str]:
    """A rough split of a line into cells, which is good enough for a header."""
    return line.replace('"', "").split(delimiter)


def _has_fields(names: list[str], fields: Fields) -> bool:
    return all(matches(name, names) for name in fields.values())


def _are_names(cells: list[str]) -> bool:
    """Whether these cells could be the names of columns: none is long, and none is a number."""
    return not any(len(cell) > _MAX_NAME_LENGTH or cell.strip().isdigit() for cell in cells)


def _quotes_are_text(header_line: str, lines: Iterator[str]) -> bool:
    """Whether each line of a TSV file is a whole row, and some cell opens a quote that does not enclose it."""
    tabs = header_line.count("\t")
    if not tabs:
        return False  # With a single column, every line of a quoted cell would look like a row.
    has_stray_quote = False
    for line in lines:
        if line.count("\t") != tabs and line.strip():
            return False
        if not has_stray_quote and '"' in line:
            cells = line.removesuffix("\n").split("\t")
            has_stray_quote = any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_stray_quote


def _may_be_several_rows(row: list[str], columns: int) -> bool:
    """Whether a row that spans lines has a whole TSV row's cells on both its first and its last line.

    Tabs that indent a line are not counted.
    """
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line.lstrip("\t").count("\t") == columns - 1 for line in (lines[0], lines[-1]))
