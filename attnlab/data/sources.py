"""Says where the text is, and reads its documents."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, cast

from attnlab.checking import check_types, kept_by_run
from attnlab.data import files
from attnlab.data.locations import existing_path, is_hub_name
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

type Document = str | Iterator[str]  # a large file arrives in chunks

_PHRASE = re.compile(r"\b(?:[a-z]{1,7} ){3,5}[a-z]{1,7}\b")  # with no source, pairs are these and their reverses


@dataclass(frozen=True)
class Data:
    """The text to read, and how to split and tokenise it. docs/data.md describes each field."""

    source: str | tuple[str, ...] | None = None  # files, folders or Hub names; None is Python's standard library
    validation_source: str | tuple[str, ...] | None = None
    tokenizer: str = "bytes"
    field: str = "text"  # dots reach nested fields
    source_field: str = "source"
    target_field: str = "target"
    subset: str | None = None
    split: str = "train"
    validation_split: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None  # None is the comma, semicolon, tab or bar that the header uses
    validation_share: float = 0.02
    splitting: Literal["auto", "passages", "documents"] = kept_by_run("passages")

    def __post_init__(self) -> None:
        check_types(self)
        for name, value in vars(self).items():
            if value == "":
                raise InputError(f"Data.{name} is empty. Give it a value, or leave it unset.")
        if not 0 < self.validation_share <= 0.5:
            raise InputError(f"Data.validation_share must be above 0 and at most 0.5, not {self.validation_share}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"Data.delimiter must be one character, such as ';' or '\\t', not {self.delimiter!r}.")
        try:
            "text".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"Data.encoding: {self.encoding!r} is no text encoding. Try 'utf-8', 'cp1252' or 'utf-16'."
            ) from None

    def anchored(self) -> "Data":
        """With absolute paths, so that a stored description works from any folder."""
        names = {key: getattr(self, key) for key in ("source", "validation_source", "tokenizer")}
        paths = {
            key: Path(name).expanduser()
            for key, name in names.items()
            if name and (key, name) != ("tokenizer", "bytes")
        }
        absolute: dict[str, Any] = {key: str(path.resolve()) for key, path in paths.items() if path.exists()}
        return replace(self, **absolute)

    def validation(self) -> "Data | None":
        """The validation text, where it is given apart from the training text."""
        on_hub = self.source is not None and is_hub_name(self.source)
        if self.validation_source is None and not (on_hub and self.validation_split):
            return None
        return replace(
            self,
            source=self.validation_source or self.source,
            split=self.validation_split or self.split,
            validation_source=None,
            validation_split=None,
        )


class Source:
    """The rows of `data.source`: each is one document, or a source and a target if `paired`."""

    def __init__(self, data: Data, paired: bool) -> None:
        self.data = data
        self.name = data.source or "Python's standard library"
        self.fields = {
            f"Data.{key}": getattr(data, key) for key in (["source_field", "target_field"] if paired else ["field"])
        }
        self.files: list[Path] = []  # none for a Hub data set
        self.skipped: Counter[int] = Counter()  # rows without text, by the index of their file
        self.encoding = data.encoding if data.source else "utf-8"
        if data.source is None:
            self.files = files.standard_library_files()
        elif is_hub_name(data.source):
            self.name = f"{data.source} ({data.split})"
        else:
            suffixes = files.TABLE_SUFFIXES + (() if paired else files.TEXT_SUFFIXES)
            self.files = files.data_files(existing_path(data.source, "The data source"), suffixes)
        if data.source and self.files and paired and files.format_of(self.files[0]) not in files.TABLE_SUFFIXES:
            raise InputError(
                f"{self.name} is plain text, and this needs pairs. Give JSON Lines, CSV or Parquet with the columns "
                f"{data.source_field!r} and {data.target_field!r} (Data.source_field and Data.target_field)."
            )
        if self.files and (data.subset or data.validation_split or data.split != "train"):
            logger.warning("%s is read whole: Data.subset, split and validation_split are for Hub data.", self.name)

    def options(self) -> list[object]:
        """All that decides the rows, apart from the files' bytes."""
        if not self.files:
            return [self.fields, self.data.source, self.data.subset, self.data.split]
        return [self.fields, self.encoding, self.data.delimiter, [files.format_of(path) for path in self.files]]

    def rows(self) -> Iterator[tuple[Document, ...]]:
        """The rows that have text in every field. The others are counted in `skipped`."""
        self.skipped.clear()
        found = False
        for index, path in enumerate(self.files or [None]):
            for row in self._read(path):
                if all(row):
                    found = True
                    yield cast(tuple[Document, ...], row)
                else:
                    self.skipped[index] += 1
        if not found:
            names = " and ".join(f"{name!r} ({setting})" for setting, name in self.fields.items())
            raise InputError(f"{self.name} holds no text. It is empty or, if a table, has no value for {names}.")

    def report_skipped(self) -> None:
        if self.skipped and self.data.source:
            index, count = self.skipped.most_common(1)[0]
            where = f", {count} of them in {self.files[index]}" if len(self.files) > 1 else ""
            total = self.skipped.total()
            logger.warning("%s: skipped %d documents with missing, null or empty text%s", self.name, total, where)

    def _read(self, path: Path | None) -> Iterator[tuple[Document | None, ...]]:
        if path and self.data.source is None and len(self.fields) == 2:
            phrases = _PHRASE.findall("".join(files.read_text(path, self.encoding)))
            return ((phrase, phrase[::-1]) for phrase in phrases)
        if path and files.format_of(path) not in files.TABLE_SUFFIXES:
            chunks = files.read_text(path, self.encoding)
            first, second = next(chunks, ""), next(chunks, "")
            return iter([(chain([first, second], chunks) if second else first,)])
        if path:
            from attnlab.data.tables import read_table

            return read_table(path, self.fields, self.encoding, self.data.delimiter)
        from attnlab.data.hub import read_hub

        return read_hub(str(self.data.source), self.data.subset, self.data.split, self.fields)
