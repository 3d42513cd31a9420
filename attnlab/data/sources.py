"""Says where the text is, and reads its documents."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal, cast

from attnlab.checking import check_types, kept_by_run
from attnlab.data import csv_rows, files, folders, hub, json_rows
from attnlab.data.files import Format
from attnlab.data.hub import HubSplit
from attnlab.data.locations import is_hub_name
from attnlab.data.named_splits import NamedSplits, common_path, group_by_split
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

type Document = str | Iterator[str]  # a large file arrives in chunks

_PHRASE = re.compile(r"\b(?:[a-z]{1,7} ){3,5}[a-z]{1,7}\b")  # with no source, pairs are these and their reverses


@dataclass(frozen=True)
class Data:
    """The text to read, and how to split and tokenise it. docs/data.md describes each field."""

    source: str | tuple[str, ...] | None = None  # files, folders, globs or Hub names; None is Python's standard library
    validation_source: str | tuple[str, ...] | None = None
    tokenizer: str = "bytes"
    field: str = "text"  # dots reach nested fields
    source_field: str = "source"
    target_field: str = "target"
    subset: str | None = None
    split: str | None = None  # None is "train", except that a folder which is scored gives its held-out split
    validation_split: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None  # None is the comma, semicolon, tab or bar that the header uses
    validation_share: float = 0.02
    splitting: Literal["auto", "passages", "documents"] = kept_by_run("passages")
    format: Format | None = None  # None is what each file's name says
    quoted: bool | None = None  # whether quotes enclose cells. None: they do, unless a TSV file shows otherwise

    def __post_init__(self) -> None:
        check_types(self)
        for name, value in vars(self).items():
            if value == () or "" in _each(value):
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
        """With absolute paths and the commits of Hub data sets, so that a stored description keeps its meaning."""

        def anchor(name: str) -> str:
            if is_hub_name(name) and not self.as_format_1:
                with suppress(InputError):  # reading it reports that
                    return hub.pinned(name)
            return folders.absolute(name)

        def anchor_all(names: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
            return tuple(map(anchor, names)) if isinstance(names, tuple) else names and anchor(names)

        return replace(
            self,
            source=anchor_all(self.source),
            validation_source=anchor_all(self.validation_source),
            tokenizer=self.tokenizer if self.tokenizer == "bytes" else folders.absolute(self.tokenizer),
        )

    def validation(self) -> "Data | None":
        """The validation text, where it is not held out of the training text."""
        if self.validation_source is None:
            with suppress(InputError):  # a source that cannot be listed names no splits, and reading it reports why
                return Source(self, paired=False).validation()
            return None
        # Data.split says what to train on, so it does not choose among the splits of a validation folder.
        on_hub = any(map(is_hub_name, _each(self.validation_source)))
        split = self.validation_split or (self.split if on_hub else None)
        return self._only(self.validation_source, split)

    def _only(self, source: str | tuple[str, ...], split: str | None) -> "Data":
        return replace(self, source=source, split=split, validation_source=None, validation_split=None)


class Source:
    """The rows of `data.source`: each is one document, or a source and a target if `paired`.

    Of a folder whose files are named as splits, it reads `data.split`. If that is None, it reads the training split or,
    with `held_out`, the validation split or else the test split.
    """

    def __init__(self, data: Data, paired: bool, held_out: bool = False) -> None:
        self.data = data
        self.paired = paired
        self.fields = {
            f"Data.{key}": getattr(data, key) for key in (["source_field", "target_field"] if paired else ["field"])
        }
        self.encoding = data.encoding if data.source else "utf-8"
        self.parts: list[Path | HubSplit] = [] if data.source else [*files.standard_library_files()]
        self.skipped: Counter[int] = Counter()  # rows without text, by the index of their part
        self._warnings: list[str] = []
        self._with_validation: list[str] = []  # the sources that have a validation split
        names = [
            self._add_hub(name) if is_hub_name(name) else self._add_local(name, held_out) for name in _each(data.source)
        ]
        self.name = " and ".join(names) or "Python's standard library"

    @property
    def files(self) -> list[Path]:
        return [part for part in self.parts if isinstance(part, Path)]

    def leave_out(self, validation_files: list[Path]) -> None:
        """Drops these files, which may lie in a folder of ours, unless there are no others."""
        left_out = set(map(os.path.abspath, validation_files))
        kept = [part for part in self.parts if isinstance(part, HubSplit) or os.path.abspath(part) not in left_out]
        if 0 < len(kept) < len(self.parts):
            self.parts = kept
            self.name += " without the validation files"

    def validation(self) -> Data | None:
        """The validation splits of these sources, if any has one."""
        if not self._with_validation:
            return None
        source = tuple(self._with_validation) if len(self._with_validation) > 1 else self._with_validation[0]
        return self.data._only(source, self.data.validation_split or "validation")

    def format_of(self, path: Path) -> Format:
        return (self.data.source and self.data.format) or files.format_of(path)

    def options(self) -> list[object]:
        """All that decides the rows, apart from the files' bytes."""
        data, first = self.data, self.parts[0]
        if data.as_format_1 and isinstance(data.source, str) and isinstance(first, HubSplit):
            return [self.fields, *first]  # such a run recorded no commit, so it keeps what it first downloaded
        parts = [
            [self.format_of(part), files.compression_of(part)]
            if isinstance(part, Path)
            else part._replace(name=hub.pinned(part.name))
            for part in self.parts
        ]
        return [self.fields, self.encoding, data.delimiter, data.quoted, data.format, data.as_format_1, parts]

    def rows(self) -> Iterator[tuple[Document, ...]]:
        """The rows that have text in every field. The others are counted in `skipped`."""
        self.skipped.clear()
        found = False
        for index, part in enumerate(self.parts):
            for row in part.rows(self.fields) if isinstance(part, HubSplit) else self._read(part):
                if all(row):
                    found = True
                    yield cast(tuple[Document, ...], row)
                else:
                    self.skipped[index] += 1
        if not found:
            names = " and ".join(f"{name!r} ({setting})" for setting, name in self.fields.items())
            raise InputError(f"{self.name} holds no text. It is empty or, if a table, has no value for {names}.")

    def report_skipped(self) -> None:
        for warning in self._warnings:
            logger.warning("%s", warning)
        if self.skipped and self.data.source:
            index, count = self.skipped.most_common(1)[0]
            part = self.parts[index]
            where = f", {count} of them in {part if isinstance(part, Path) else part.name}" * (len(self.parts) > 1)
            logger.warning(
                "%s: skipped %d documents that are missing, null, empty or a repeated header%s",
                *(self.name, self.skipped.total(), where),
            )

    def _add_hub(self, name: str) -> str:
        """Adds a Hub data set's split, and gives its name in words."""
        part = HubSplit(name, self.data.subset, self.data.split or "train")
        self.parts.append(part)
        if self.data.validation_split:
            self._with_validation.append(name)
        return f"{name} ({', '.join(filter(None, (part.subset, part.split)))})"

    def _add_local(self, name: str, held_out: bool) -> str:
        """Adds the files of a path or a glob, and gives their name in words."""
        data = self.data
        listing = self._list(name)
        splits = NamedSplits(listing, {} if data.as_format_1 else group_by_split(listing))
        usual = [split for split in ("validation", "test") if held_out and split in splits.by_name]
        split = data.split or [*usual, "train"][0]
        chosen = splits.choose(split)
        self.parts += chosen
        unread_validation = set(splits.by_name.get("validation", ())).difference(chosen)
        if splits.by_name and (data.validation_split or unread_validation):
            self._with_validation.append(name)
        if strays := listing.strays + (splits.unnamed() if split == "train" else []):
            listed = folders.named(strays, listing.root)
            self._warnings.append(f"{name}: skipped {len(strays)} hidden or stray entries: {listed}")
        if not splits.by_name and (data.validation_split or split not in ("train", "all")):
            self._warnings.append(f"{name} has no splits, so Data.split and Data.validation_split do not apply to it.")
        if len(chosen) == len(listing.files):
            return _in_words(name)
        common = common_path(chosen, listing)
        return _in_words(str(common)) if common else f"{_in_words(name)} ({split})"

    def _list(self, name: str) -> folders.Listing:
        listing = folders.list_files(name, self.data.format is not None, self.data.as_format_1)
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
        data = self.data
        if data.source is None and self.paired:
            phrases = _PHRASE.findall("".join(files.read_text(path, self.encoding)))
            return ((phrase, phrase[::-1]) for phrase in phrases)
        match self.format_of(path):
            case "text":
                chunks = files.read_text(path, self.encoding)
                first, second = next(chunks, ""), next(chunks, "")
                if data.format is None and not data.as_format_1:
                    self._require_plain_text(path, first)
                return iter([(chain([first, second], chunks) if second else first,)])
            case "jsonl" | "json":
                return json_rows.read_json(path, self.fields, self.encoding)
            case "csv" | "tsv" as kind:
                delimiters = data.delimiter or csv_rows.DELIMITERS[kind]
                quoted = True if data.as_format_1 and data.quoted is None else data.quoted
                return csv_rows.read_csv(path, self.fields, self.encoding, delimiters, quoted)
            case kind:
                from attnlab.data import tables  # PyArrow is slow to import

                return (tables.read_parquet if kind == "parquet" else tables.read_arrow)(path, self.fields)

    def _require_plain_text(self, path: Path, head: str) -> None:
        if files.suffix_of(path) in files.CODE_SUFFIXES:
            return
        if kind := "jsonl" if json_rows.looks_like_json(head) else csv_rows.table_format(head, self.fields):
            raise InputError(
                f"{path} looks like {kind.upper()}, but its name does not say so. Set Data.format='{kind}' to read "
                "its rows, or Data.format='text' to read it as one document."
            )


def _each[T](value: T | tuple[T, ...] | None) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _in_words(name: str) -> str:
    """A path from the working folder if it lies below that, and otherwise from the root."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)
