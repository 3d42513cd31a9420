"""Reads the text fields of JSON Lines and JSON files, a record at a time.

Arrow's reader is not used: it fails when a late row has a new field, and reads date-like text as a time.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from attnlab.data import files
from attnlab.data.columns import Fields, Row, find_columns, matches, not_text
from attnlab.errors import InputError

_DECODER = json.JSONDecoder(strict=False)
_SPANS_LINES = re.compile(r"\s*(\[|\{\s*\n)")  # The file begins with an array, or with an indented object.
_NOT_SPACE = re.compile(r"\S")
_FIRST_KEY = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def looks_like_json(head: str) -> bool:
    """Whether a text begins with a JSON object, or with an array of them."""
    return _FIRST_KEY.match(head) is not None


def read_json(path: Path, fields: Fields, encoding: str) -> Iterator[Row]:
    """The wanted fields of each record.

    Whatever its suffix, the file may have one object on each line, indented objects, or one array of objects. If only
    one field is wanted, an array may also hold plain strings.
    """
    head = files.read_head(path, encoding)
    if not head:
        return
    spans_lines = _SPANS_LINES.match(head) is not None
    unit = "record" if spans_lines else "line"
    records = enumerate(_JsonValues(path, encoding), start=1) if spans_lines else _json_lines(path, encoding)
    seen_keys: set[str] = set()
    for number, record in records:
        if spans_lines and isinstance(record, str) and len(fields) == 1:
            record = dict.fromkeys(fields.values(), record)
        if not isinstance(record, dict):
            raise InputError(f"{path}, {unit} {number}, holds {type(record).__name__}, not one whole JSON object.")
        record = _flatten(record)
        keys = [name if name in record else _key_in_other_case(name, record) for name in fields.values()]
        row = tuple(map(record.get, keys))
        for setting, text in zip(fields, row, strict=True):
            if isinstance(text, str):
                try:
                    text.encode()
                except UnicodeError as error:  # JSON can spell half of a surrogate pair, which is no character.
                    raise InputError(f"{path}, {unit} {number}, is not valid text: {error}.") from error
            elif text is not None:
                raise not_text(f"{path}, {unit} {number}", setting, fields[setting], type(text))
        if not seen_keys.issuperset(keys):
            seen_keys.update(record)
        yield row

    # Some records may lack a wanted field, but it is an error if all do. A key that is null in one record and an object
    # in another is not a column itself.
    parent_keys = {key.rpartition(".")[0] for key in seen_keys}
    if seen_keys or not spans_lines:
        find_columns(path, sorted(seen_keys - parent_keys), fields)


def _key_in_other_case(name: str, record: dict[str, Any]) -> str:
    """The record's own spelling of `name`, or `name` itself if the record has no such key."""
    return next(iter(matches(name, record)), name)


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line of a JSON Lines file that is not blank."""
    for number, line in enumerate(files.read_lines(path, encoding), start=1):
        if line and not line.isspace():
            try:
                record = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} (column {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else error
                raise InputError(
                    f"{path}, line {number}, is not valid JSON Lines: {cause}. Each line must be one whole JSON object."
                ) from error
            del line  # It may be as large as a book, and would stay in memory while the caller has the record.
            yield number, record


class _JsonValues:
    """Streams the items of a file's JSON array, or the values that follow one another in the file.

    `json.load` would hold them all in memory. This holds only a buffer of text, and a position in it.
    """

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._chunks = files.read_text(path, encoding)
        self._text = ""
        self._position = 0
        self._lines_dropped = 0  # The number of lines before the buffer, for error messages.

    def __iter__(self) -> Iterator[Any]:
        if not self._skip("["):
            while self._peek():
                yield self._value()
            return
        if not self._skip("]"):
            yield self._value()
            while self._skip(","):
                yield self._value()
            if not self._skip("]"):
                raise self._invalid("Expecting ',' or ']'", self._position)
        if self._peek():
            raise self._invalid(
                "More follows the array. Give one array, or one whole JSON object a line", self._position
            )

    def _peek(self) -> str:
        """Moves to the next character that is not white space, and returns it. At the end of the file, returns ""."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _skip(self, character: str) -> bool:
        """Moves past `character` if it comes next, and returns whether it did."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _value(self) -> Any:
        """Decodes the next value, and reads more of the file for as long as the value is incomplete."""
        self._peek()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:  # The value may go on in the next chunk.
                if len(self._text) - self._position > files.MAX_ROW:
                    raise self._invalid(f"{error.msg}, within {files.MAX_ROW:,} characters", error.pos) from error
                if not self._read_more():
                    raise self._invalid(error.msg, error.pos) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error), self._position) from error

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is decoded only a few times. At the end, returns False."""
        unread = self._text[self._position :]
        count = len(unread) // files.CHUNK + 1
        if not (more := list(islice(self._chunks, count))):
            return False
        self._lines_dropped += self._text.count("\n", 0, self._position)
        self._text = "".join([unread, *more])
        self._position = 0
        return True

    def _invalid(self, cause: str, position: int) -> InputError:
        line = self._lines_dropped + self._text.count("\n", 0, position) + 1
        near = self._text[max(position - 20, 0) : position + 20]
        return InputError(f"{self._path}, line {line}, is not valid JSON near {near!r}: {cause}.")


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
