"""`Data`, the settings that say where the text is, and `Source`, which reads the documents that they name."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal, cast

from attnlab.checking import check_types, kept_by_run
from attnlab.data import csv_rows, files, folders, hub, json_rows
from attnlab.data.files import Format
from attnlab.data.hub import HubSplit
from attnlab.data.locations import is_hub_name, split_revision
from attnlab.data.named_splits import NamedSplits, common_path, group_by_split
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

type Document = str | Iterator[str]  # A large file arrives in chunks.

# Without a source, an encoder-decoder learns to reverse these phrases of the standard library.
_PHRASE = re.compile(r"\b(?:[a-z]{1,7} ){3,5}[a-z]{1,7}\b")


@dataclass(frozen=True)
class Data:
    """The text to read, and how to split and tokenise it. docs/data.md describes each field."""

    # A source is a file, a folder, a glob or a Hub name. With None, the text is Python's standard library.
    source: str | tuple[str, ...] | None = None
    validation_source: str | tuple[str, ...] | None = None
    tokenizer: str = "bytes"
    field: str = "text"  # The column with the text. Dots reach nested fields.
    source_field: str = "source"
    target_field: str = "target"
    subset: str | None = None
    split: str | None = None  # None is "train", except that a folder which is scored gives its held-out split.
    validation_split: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None  # None is the comma, semicolon, tab or bar that the header uses.
    validation_share: float = 0.02
    splitting: Literal["auto", "passages", "documents"] = kept_by_run("passages")
    format: Format | None = None  # None is what each file's name says.
    quoted: bool | None = None  # Whether quotes enclose cells. With None they do, unless a TSV file shows otherwise.

    def __post_init__(self) -> None:
        check_types(self)
        for name, value in vars(self).items():
            if value == () or "" in _as_tuple(value):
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

    @property
    def as_format_1(self) -> bool:
        """Whether files are chosen, read and split as they were for the runs of format 1."""
        return self.splitting == "documents"

    def anchored(self) -> "Data":
        """These settings with absolute paths and Hub commits, so that they keep their meaning in a stored run."""

        def anchor(name: str) -> str:
            if is_hub_name(name) and not self.as_format_1:
                with suppress(InputError):  # The same error is raised later, when the data set is read.
                    return hub.pinned(name)
            return folders.absolute(name)

        tokenizer = self.tokenizer if self.tokenizer == "bytes" else folders.absolute(self.tokenizer)
        return replace(self._with_sources_renamed(anchor), tokenizer=tokenizer)

    def at_commits_of(self, stored: "Data") -> "Data":
        """These settings, with each Hub data set that names no revision pinned to the commit in `stored`."""
        pinned_names = {}
        for name in _as_tuple(stored.source) + _as_tuple(stored.validation_source):
            if is_hub_name(name):
                repository, _ = split_revision(name)
                pinned_names[repository] = name
        return self._with_sources_renamed(lambda name: pinned_names.get(name, name))

    def validation(self) -> "Data | None":
        """The settings that read the validation text, or None if that is held out of the training text."""
        if self.validation_source is None:
            # A source that cannot be listed names no splits. Its error is raised later, when it is read.
            with suppress(InputError):
                return Source(self, paired=False).validation()
            return None
        # Data.split says what to train on, so it does not choose among the splits of a validation folder.
        on_hub = any(map(is_hub_name, _as_tuple(self.validation_source)))
        split = self.validation_split or (self.split if on_hub else None)
        return self._as_validation_data(self.validation_source, split)

    def _with_sources_renamed(self, rename: Callable[[str], str]) -> "Data":
        def rename_all(names: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
            if names is None:
                return None
            return tuple(map(rename, names)) if isinstance(names, tuple) else rename(names)

        return replace(self, source=rename_all(self.source), validation_source=rename_all(self.validation_source))

    def _as_validation_data(self, source: str | tuple[str, ...], split: str | None) -> "Data":
        """These settings, changed to read only that split of that source."""
        return replace(self, source=source, split=split, validation_source=None, validation_split=None)


class Source:
    """Reads the rows of `data.source`. A row has one field, a document, or if `paired` two: a source and a target.

    If a folder's files are named as splits, `data.split` is read. If that is None, the training split is read or, with
    `held_out`, the validation split or else the test split.

    Attributes:
        name: Says in words which text this is.
        fields: The wanted columns of a table.
        parts: The files and the splits of Hub data sets, in the order in which they are read.
        skipped: The number of rows without text, by the index of their part.
    """

    def __init__(self, data: Data, paired: bool, held_out: bool = False) -> None:
        self.data = data
        self.paired = paired
        if paired:
            self.fields = {"Data.source_field": data.source_field, "Data.target_field": data.target_field}
        else:
            self.fields = {"Data.field": data.field}
        self.encoding = data.encoding if data.source else "utf-8"
        self.parts: list[Path | HubSplit] = []
        self.skipped: Counter[int] = Counter()
        self._warnings: list[str] = []
        self._sources_with_validation: list[str] = []

        if data.source is None:
            self.parts += files.standard_library_files()
            self.name = "Python's standard library"
        else:
            names = []
            for name in _as_tuple(data.source):
                names.append(self._add_hub(name) if is_hub_name(name) else self._add_local(name, held_out))
            self.name = " and ".join(names)

    @property
    def files(self) -> list[Path]:
        return [part for part in self.parts if isinstance(part, Path)]

    def leave_out(self, validation_files: list[Path]) -> None:
        """Drops the validation files, which may lie in a training folder, unless nothing else would be left."""
        left_out = set(map(os.path.abspath, validation_files))
        kept = [part for part in self.parts if isinstance(part, HubSplit) or os.path.abspath(part) not in left_out]
        if 0 < len(kept) < len(self.parts):
            self.parts = kept
            self.name += " without the validation files"

    def validation(self) -> Data | None:
        """The settings that read the validation splits of these sources, or None if none has one."""
        names = self._sources_with_validation
        if not names:
            return None
        source = names[0] if len(names) == 1 else tuple(names)
        return self.data._as_validation_data(source, self.data.validation_split or "validation")

    def format_of(self, path: Path) -> Format:
        if self.data.source and self.data.format:
            return self.data.format
        return files.format_of(path)

    def options(self) -> list[object]:
        """Everything that decides the rows, apart from the files' bytes. It is part of the token cache's key."""
        data = self.data
        first_part = self.parts[0]
        if data.as_format_1 and isinstance(data.source, str) and isinstance(first_part, HubSplit):
            # Such a run recorded no commit. With its old key, it keeps the text that it first downloaded.
            return [self.fields, *first_part]
        parts: list[object] = []
        for part in self.parts:
            if isinstance(part, Path):
                parts.append([self.format_of(part), files.compression_of(part)])
            else:
                parts.append(part._replace(name=hub.pinned(part.name)))
        return [self.fields, self.encoding, data.delimiter, data.quoted, data.format, data.as_format_1, parts]

    def rows(self) -> Iterator[tuple[Document, ...]]:
        """The rows that have text in every field. The others are counted in `skipped`."""
        self.skipped.clear()
        has_text = False
        for index, part in enumerate(self.parts):
            rows = part.rows(self.fields) if isinstance(part, HubSplit) else self._read(part)
            for row in rows:
                if all(row):
                    has_text = True
                    yield cast(tuple[Document, ...], row)
                else:
                    self.skipped[index] += 1
        if not has_text:
            names = " and ".join(f"{name!r} ({setting})" for setting, name in self.fields.items())
            raise InputError(f"{self.name} holds no text. It is empty or, if a table, has no value for {names}.")

    def report_skipped(self) -> None:
        """Warns of the files and the rows that are not read."""
        for warning in self._warnings:
            logger.warning("%s", warning)
        if not self.skipped or not self.data.source:
            return
        where = ""
        if len(self.parts) > 1:
            [(index, count)] = self.skipped.most_common(1)
            part = self.parts[index]
            where = f", {count} of them in {part if isinstance(part, Path) else part.name}"
        logger.warning(
            "%s: skipped %d documents that are missing, null, empty or a repeated header%s",
            self.name,
            self.skipped.total(),
            where,
        )

    def _add_hub(self, name: str) -> str:
        """Adds a Hub data set's split to `parts`, and returns its name in words."""
        part = HubSplit(name, self.data.subset, self.data.split or "train")
        self.parts.append(part)
        if self.data.validation_split:
            self._sources_with_validation.append(name)
        return f"{name} ({part.subset}, {part.split})" if part.subset else f"{name} ({part.split})"

    def _add_local(self, name: str, held_out: bool) -> str:
        """Adds the files of a path or a glob to `parts`, and returns their name in words."""
        data = self.data
        listing = self._list(name)
        splits = NamedSplits(listing, {} if data.as_format_1 else group_by_split(listing))
        split = data.split or _default_split(splits, held_out)
        chosen = splits.choose(split)
        self.parts += chosen

        unread_validation_files = set(splits.by_name.get("validation", ())).difference(chosen)
        if splits.by_name and (data.validation_split or unread_validation_files):
            self._sources_with_validation.append(name)

        strays = listing.strays + (splits.unnamed() if split == "train" else [])
        if strays:
            listed = folders.first_names(strays, listing.root)
            self._warnings.append(f"{name}: skipped {len(strays)} hidden or stray entries: {listed}")
        if not splits.by_name and (data.validation_split or split not in ("train", "all")):
            self._warnings.append(f"{name} has no splits, so Data.split and Data.validation_split do not apply to it.")

        if len(chosen) == len(listing.files):
            return _display_path(name)
        common = common_path(chosen, listing)
        return _display_path(str(common)) if common else f"{_display_path(name)} ({split})"

    def _list(self, name: str) -> folders.Listing:
        """Lists a path or a glob. Only tables can hold pairs, so for pairs the plain text files count as strays."""
        listing = folders.list_files(name, any_suffix=self.data.format is not None, as_format_1=self.data.as_format_1)
        if not self.paired:
            return listing
        texts = [path for path in listing.files if self.format_of(path) == "text"]
        if len(texts) == len(listing.files):
            raise InputError(
                f"{name} is plain text, and this needs pairs. Give JSON Lines, CSV or Parquet with the columns "
                f"{self.data.source_field!r} and {self.data.target_field!r} (Data.source_field and Data.target_field). "
                "If it is such a table, set Data.format."
            )
        tables = [path for path in listing.files if self.format_of(path) != "text"]
        return folders.Listing(listing.root, tables, listing.strays + texts)

    def _read(self, path: Path) -> Iterator[tuple[Document | None, ...]]:
        """The rows of one file."""
        data = self.data
        if data.source is None and self.paired:
            phrases = _PHRASE.findall("".join(files.read_text(path, self.encoding)))
            return ((phrase, phrase[::-1]) for phrase in phrases)
        match self.format_of(path):
            case "text":
                row = (self._read_document(path),)
                return iter([row])
            case "jsonl" | "json":
                return json_rows.read_json(path, self.fields, self.encoding)
            case "csv" | "tsv" as kind:
                delimiters = data.delimiter or csv_rows.DELIMITERS[kind]
                quoted = True if data.as_format_1 and data.quoted is None else data.quoted
                return csv_rows.read_csv(path, self.fields, self.encoding, delimiters, quoted)
            case kind:
                from attnlab.data import tables  # PyArrow is slow to import.

                read = tables.read_parquet if kind == "parquet" else tables.read_arrow
                return read(path, self.fields)

    def _read_document(self, path: Path) -> Document:
        """A text file as one document: a string if it fits in one chunk, and otherwise its chunks."""
        chunks = files.read_text(path, self.encoding)
        first_chunk = next(chunks, "")
        second_chunk = next(chunks, "")
        if self.data.format is None and not self.data.as_format_1:
            self._require_plain_text(path, first_chunk)
        return chain([first_chunk, second_chunk], chunks) if second_chunk else first_chunk

    def _require_plain_text(self, path: Path, head: str) -> None:
        """Refuses a table whose name does not say that it is one, since its markup would be trained on as text."""
        if files.suffix_of(path) in files.CODE_SUFFIXES:
            return
        kind = "jsonl" if json_rows.looks_like_json(head) else csv_rows.table_format(head, self.fields)
        if kind:
            raise InputError(
                f"{path} looks like {kind.upper()}, but its name does not say so. Set Data.format='{kind}' to read "
                "its rows, or Data.format='text' to read it as one document."
            )


def _default_split(splits: NamedSplits, held_out: bool) -> str:
    """The split to read if `Data.split` is None."""
    if held_out:
        for split in ("validation", "test"):
            if split in splits.by_name:
                return split
    return "train"


def _as_tuple[T](value: T | tuple[T, ...] | None) -> tuple[T, ...]:
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def _display_path(name: str) -> str:
    """A path as messages show it: relative to the working folder if it lies below that, and otherwise absolute."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)
