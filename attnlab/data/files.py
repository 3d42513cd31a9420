"""Finds the data files under a path, and reads text files."""

import gzip
import logging
import os
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from attnlab.data.locations import cause_of
from attnlab.errors import InputError

logger = logging.getLogger(__name__)

CHUNK = 1 << 20  # characters
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
TEXT_SUFFIXES = (
    *("", ".txt", ".text", ".md", ".rst", ".tex", ".html", ".xml", ".log", ".raw", ".tokens", ".fasta", ".fa"),
    *(".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java", ".js", ".ts", ".sh", ".sql"),
)
_NOTES = {"readme", "license", "licence", "dataset_info", "dataset_infos"}  # they describe the data, and are not it
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


def format_of(path: Path) -> str:
    """The suffix that says what the file holds: ".csv" for "Rows.CSV.gz"."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def standard_library_files() -> list[Path]:
    files = []
    for folder, folders, names in Path(sysconfig.get_path("stdlib")).walk():
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)
        files += [folder / name for name in sorted(names) if name.endswith(".py") and (folder / name).is_file()]
    return files


def data_files(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """`root` if it is a file, else the files of these formats under it, in order of name."""
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise InputError(f"{root} is a pipe or a device. Save its text to a file, and give that.")
    files: list[Path] = []
    strays: list[Path] = []
    with reading(root):
        for path in _entries(root, frozenset()):
            is_data = not _is_hidden(path) and path.stem.lower() not in _NOTES and format_of(path) in suffixes
            (files if is_data and path.is_file() else strays).append(path)
    listed = ", ".join(str(path.relative_to(root)) for path in strays[:5]) + (", ..." if len(strays) > 5 else "")
    if not files:
        raise InputError(
            f"The folder {root} holds no data files{f' (only {listed})' if strays else ''}. "
            f"Give one file by its path, or a folder with files that end in: {' '.join(filter(None, suffixes))}"
        )
    if strays:
        logger.warning("%s: skipped %d hidden or stray entries: %s", root, len(strays), listed)
    return files


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name in ("__MACOSX", "__pycache__")


def _entries(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Everything under `folder`, through links, without entering hidden folders or circles."""
    above |= {folder.resolve()}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if path.is_dir() and not _is_hidden(path) and path.resolve() not in above:
            yield from _entries(path, above)
        else:
            yield path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message that names it."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in the chosen encoding: {cause_of(error)}. "
            "Set Data.encoding to the file's own, such as 'cp1252' or 'utf-16', or save it as UTF-8. "
            "Unpack any archive other than gzip first."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {cause_of(error)}. Check that it is whole and readable.") from error


def open_text(path: Path, encoding: str) -> IO[str]:
    return gzip.open(path, "rt", encoding=encoding) if is_gzip(path) else path.open(encoding=encoding)


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text in chunks, without a byte-order mark and with LF line ends."""
    with reading(path), open_text(path, encoding) as file:
        chunk = file.read(CHUNK).removeprefix("\ufeff")
        while chunk:
            if chunk.count("\0") > len(chunk) / 100:
                raise InputError(
                    f"{path} is full of NUL bytes, so it is binary, damaged, or in another encoding than {encoding}. "
                    "Remove it, or set Data.encoding, for example to 'utf-16-le'."
                )
            yield chunk
            chunk = file.read(CHUNK)
