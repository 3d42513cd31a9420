"""Finds the wanted columns among those of a table."""

from collections.abc import Collection
from pathlib import Path

from attnlab.errors import InputError, suggest

type Fields = dict[str, str]  # the setting that names each wanted column, and that name
type Row = tuple[str | None, ...]


def matches(name: str, columns: Collection[str]) -> list[str]:
    """The columns of that very name, or else those that differ in letter case and outer spaces."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if column.strip().casefold() == name.casefold()]


def find_columns(where: Path | str, columns: list[str], fields: Fields) -> list[str]:
    for setting, name in fields.items():
        if (count := len(matches(name, columns))) > 1:
            raise InputError(f"{where} has {count} columns named {name!r}. Rename all but one.")
        if not count:
            hint = suggest(repr(name), (repr(column[:60]) for column in columns[:50]))
            raise InputError(f"{where} has no column {name!r}. Set {setting} to the one that holds the text. {hint}")
    return [matches(name, columns)[0] for name in fields.values()]


def not_text(where: Path | str, setting: str, name: str, kind: type) -> InputError:
    return InputError(f"{where}: {name!r} holds {kind.__name__}, not text. Set {setting} to a column of strings.")
