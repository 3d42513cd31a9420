"""Finds the wanted columns among those of a table."""

from collections.abc import Collection
from pathlib import Path

from attnlab.errors import InputError, suggest

type Fields = dict[str, str]  # The wanted columns, by the setting that names each, such as {"Data.field": "text"}.
type Row = tuple[str | None, ...]  # The text of each wanted column, or None where it is missing.


def matches(name: str, columns: Collection[str]) -> list[str]:
    """The columns with exactly that name or, if there are none, those that differ only in case and outer spaces."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if column.strip().casefold() == name.casefold()]


def find_columns(where: Path | str, columns: list[str], fields: Fields) -> list[str]:
    """The table's own spelling of each wanted column. An error names the table as `where`."""
    found = []
    for setting, name in fields.items():
        candidates = matches(name, columns)
        if len(candidates) > 1:
            raise InputError(f"{where} has {len(candidates)} columns named {name!r}. Rename all but one.")
        if not candidates:
            # The hint is kept short, since a file without a header has whole documents in place of names.
            hint = suggest(repr(name), (repr(column[:60]) for column in columns[:50]))
            raise InputError(f"{where} has no column {name!r}. Set {setting} to the one that holds the text. {hint}")
        found += candidates
    return found


def not_text(where: Path | str, setting: str, name: str, kind: type) -> InputError:
    """The error for a column that holds values of the type `kind`."""
    return InputError(f"{where}: {name!r} holds {kind.__name__}, not text. Set {setting} to a column of strings.")
