"""Tells a file's format by its name, and reads text files, compressed or not."""

import bz2
import gzip
import lzma
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple

from attnlab.errors import InputError, cause_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]

CHUNK = 1 << 20  # A file is read this many characters at a time.
MAX_ROW = 250_000_000  # The most characters in a row. Otherwise an unclosed quote would take in the rest of the file.
TABLE_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
PROSE_SUFFIXES = (
    "",
    ".txt",
    ".text",
    ".md",
    ".rst",
    ".tex",
    ".html",
    ".xml",
    ".log",
    ".raw",
    ".tokens",
    ".fasta",
    ".fa",
)
CODE_SUFFIXES = (".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java", ".js", ".ts", ".sh", ".sql")
DATA_SUFFIXES = (*TABLE_FORMATS, *PROSE_SUFFIXES, *CODE_SUFFIXES)

_CONTAINER_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".xlsx", ".xls", ".docx", ".epub", ".pdf")
# These folders in Python's own are left out of the default text.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


def _open_zstd(path: Path, mode: Literal["rt"], encoding: str) -> IO[str]:
    """Allows the 2 GiB window of `zstd --long=31`, with which large dumps are often compressed."""
    return zstd.open(path, mode, encoding=encoding, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[str, Callable[..., IO[str]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
COMPRESSION_SUFFIXES = tuple(_DECOMPRESSORS)


class NameParts(NamedTuple):
    """The parts of a file's name, in lower case. "Rows.CSV.gz" has the parts "rows", ".csv" and ".gz"."""

    stem: str
    suffix: str  # It is empty if the name has none.
    compression: str  # It is empty if the file is not compressed.


def name_parts(path: Path) -> NameParts:
    # The name is split by hand, because `os.path.splitext` is too slow for a folder of many files.
    stem, dot, ending = path.name.lower().rpartition(".")
    compression = ""
    if dot + ending in _DECOMPRESSORS:
        compression = dot + ending
        stem, dot, ending = stem.rpartition(".")
    if not stem:  # The name has no dot, or only a leading one.
        return NameParts(dot + ending, "", compression)
    return NameParts(stem, dot + ending, compression)


def compression_of(path: Path) -> str:
    return name_parts(path).compression


def suffix_of(path: Path) -> str:
    return name_parts(path).suffix


def format_of(path: Path) -> Format:
    return TABLE_FORMATS.get(suffix_of(path), "text")


def standard_library_files() -> list[Path]:
    """The source files of the running Python's standard library, which are the text when `Data.source` is None."""
    files = []
    for folder, folders, names in Path(sysconfig.get_path("stdlib")).walk():
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)  # `walk` enters only the folders left in this list.
        files += [folder / name for name in sorted(names) if name.endswith(".py") and (folder / name).is_file()]
    return files


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message that names it."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in the chosen encoding: {cause_of(error)}. "
            "Set Data.encoding to the file's own, such as 'cp1252' or 'utf-16', or save it as UTF-8. "
            f"If it is compressed or binary, its name must say so: {' '.join(_DECOMPRESSORS)} .parquet .arrow"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {cause_of(error)}. Check that it is whole and readable.") from error


def open_text(path: Path, encoding: str) -> IO[str]:
    """Opens a file for reading as text, and decompresses it if its name says so."""
    if (suffix := suffix_of(path)) in _CONTAINER_SUFFIXES:
        raise InputError(f"{path} is a {suffix} file, which attnlab does not open. Unpack it, or export text or CSV.")
    open_file = _DECOMPRESSORS.get(compression_of(path), open)
    return open_file(path, "rt", encoding=encoding)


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


def read_head(path: Path, encoding: str) -> str:
    """The first chunk that is not blank, or "" if there is none."""
    return next((chunk for chunk in read_text(path, encoding) if not chunk.isspace()), "")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, with their line ends."""
    with reading(path), open_text(path, encoding) as file:
        while line := file.readline(MAX_ROW + 1):
            if len(line) > MAX_ROW:
                raise InputError(f"{path} has a line of over {MAX_ROW:,} characters. Save that text as a text file.")
            yield line.removeprefix("\ufeff")  # Files that were concatenated each bring a byte-order mark.
