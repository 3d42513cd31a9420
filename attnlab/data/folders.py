"""Finds the data files that a path, a folder or a glob stands for."""

import glob
import json
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from attnlab.data.files import DATA_SUFFIXES, name_parts, reading, suffix_of
from attnlab.data.locations import existing_path
from attnlab.errors import InputError
from attnlab.paths import cache_folder

# Files with these stems describe the data, and are not part of it.
_METADATA_STEMS = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
# This matches checksums, Spark's _SUCCESS marker, and what `datasets` keeps beside the rows of a saved data set.
_BOOKKEEPING = re.compile(
    r"(.*[._-])?((sha\d*|md5|b2|check)sums?)(\.txt)?|.*\.(sha\d*|md5)(\.txt)?|_success"
    r"|(state|dataset_dict)\.json|cache-[0-9a-f]{16}.*\.arrow"
)
_SWEEP_REPORT = {"results.md", "results.csv", "report.html"}
_WRITTEN_UNDER_LOCK = {"logs", "model.json", "config.gin", "metrics.jsonl", "checkpoints", "tokenizer", *_SWEEP_REPORT}
# If a folder has over this many bytes in unknown formats for each byte of data, its real data is probably in those.
_MAX_UNREAD_RATIO = 20
_MAX_NAMED_PATHS = 5


class Listing(NamedTuple):
    """What a path or a glob stands for."""

    root: Path  # The file or the folder itself, or the folder in which a glob begins.
    files: list[Path]  # The data files, in order of name.
    strays: list[Path]  # Everything else, which is skipped and reported.


def is_glob(name: str) -> bool:
    """Whether `name` has wildcards. A path that exists is never a glob, whatever characters it has."""
    return glob.escape(name) != name and not os.path.exists(os.path.expanduser(name))


def absolute(name: str) -> str:
    """The path or glob in a form that works from any working folder. Any other name is returned as it is.

    A link to a file stays a link, since its own name gives the format.
    """
    path = Path(name).expanduser()
    if is_glob(name):
        return str(Path(glob.escape(os.getcwd()), path))
    if path.is_dir():
        return str(path.resolve())
    return str(path.parent.resolve() / path.name) if path.exists() else name


def list_files(name: str, any_suffix: bool = False, as_format_1: bool = False) -> Listing:
    """Lists the file, folder or glob `name`.

    With `any_suffix`, a file with an unknown suffix is data too. With `as_format_1`, a folder has exactly the data
    files that it had for the runs of that format.
    """
    if is_glob(name):
        pattern = Path(name).expanduser()
        parts_before_wildcards = takewhile(lambda part: glob.escape(part) == part, pattern.parts)
        root = Path(*parts_before_wildcards)
        if pattern.name.strip("*"):  # A pattern such as *.dat says by itself which files are meant.
            any_suffix = True
        entries = _glob_entries(pattern, root)
    else:
        root = existing_path(name, "The data source")
        if root.is_file():
            return Listing(root, [root], [])
        if not root.is_dir():
            raise InputError(f"{root} is a pipe or a device. Save its text to a file, and give that.")
        entries = _walk(root, ancestors=frozenset())

    def is_data(path: Path) -> bool:
        if as_format_1:
            return _was_data_in_format_1(path)
        if _is_metadata(path):
            return False
        return suffix_of(path) in DATA_SUFFIXES or (any_suffix and not _is_media(path))

    with reading(root):
        listing = Listing(root, [], [])
        for path in entries:
            if is_data(path) and path.is_file():
                listing.files.append(path)
            else:
                listing.strays.append(path)
        if not listing.files:
            only = f" (only {first_names(listing.strays, root)})" if listing.strays else ""
            suffixes = " ".join(suffix for suffix in DATA_SUFFIXES if suffix)
            raise InputError(
                f"{name} holds no data files{only}. Set Data.format, or give files that end in: {suffixes}"
            )
        if not as_format_1:
            _require_mostly_readable(name, listing)
    return listing


def first_names(paths: list[Path], root: Path) -> str:
    """The first few of the paths, relative to `root`, for a message."""
    names = [str(path.relative_to(root)) for path in paths[:_MAX_NAMED_PATHS]]
    if len(paths) > _MAX_NAMED_PATHS:
        names.append("...")
    return ", ".join(names)


def total_size(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _require_mostly_readable(name: str, listing: Listing) -> None:
    unread = [path for path in listing.strays if path.is_file() and not _is_metadata(path) and not _is_media(path)]
    if unread and total_size(unread) > _MAX_UNREAD_RATIO * total_size(listing.files):
        raise InputError(
            f"Nearly all of {name} is in files whose format is not known: {first_names(unread, listing.root)}. "
            f"Set Data.format, or unpack them. To read only the rest, {first_names(listing.files, listing.root)}, "
            "name it by a path or a glob."
        )


def _is_hidden(path: Path) -> bool:
    """Whether it is a dot file, or something that an editor, macOS or Python leaves behind."""
    name = path.name
    return name.startswith((".", "~$")) or name.endswith("~") or name in ("__MACOSX", "__pycache__")


def _is_metadata(path: Path) -> bool:
    if _is_hidden(path) or name_parts(path).stem in _METADATA_STEMS:
        return True
    return _BOOKKEEPING.fullmatch(path.name.lower()) is not None


def _is_media(path: Path) -> bool:
    return mimetypes.types_map.get(suffix_of(path), "").startswith(("image/", "audio/", "video/", "application/pdf"))


def _was_data_in_format_1(path: Path) -> bool:
    """The rule by which the runs of format 1 chose a folder's files. They keep it, to keep their text."""
    parts = name_parts(path)
    was_readable = parts.compression in ("", ".gz") and parts.suffix in DATA_SUFFIXES and parts.suffix != ".arrow"
    return was_readable and not _is_hidden(path) and path.stem.lower() not in _METADATA_STEMS


def _is_output(folder: Path) -> bool:
    """Whether the folder holds a run or a sweep, finished or not, a saved model, or the token cache."""
    names = set(os.listdir(folder))
    if "model.json" in names:
        with suppress(OSError, ValueError, TypeError):
            if "format_version" in json.loads((folder / "model.json").read_bytes()):
                return True
    is_being_written = ".lock" in names and not names.isdisjoint(_WRITTEN_UNDER_LOCK)
    is_sweep = names >= _SWEEP_REPORT
    is_saved_model = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    return is_being_written or is_sweep or is_saved_model or folder.resolve() == cache_folder("tokens").resolve()


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Every file under `folder`, in order of name, following links.

    A hidden folder, one of attnlab's outputs, or a link back to one of `ancestors` is yielded itself, and not entered.
    """
    if _is_output(folder):
        if not ancestors:
            raise InputError(f"{folder} holds a run, a sweep or a model, and is never read as data. Name the text.")
        yield folder
        return
    ancestors |= {folder.resolve()}
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        # The entry answers without a system call, but raises on a link that leads to itself.
        is_folder = path.is_dir() if entry.is_symlink() else entry.is_dir()
        if is_folder and not _is_hidden(path) and path.resolve() not in ancestors:
            yield from _walk(path, ancestors)
        else:
            yield path


def _glob_entries(pattern: Path, root: Path) -> Iterator[Path]:
    """What a glob matches outside attnlab's outputs. A folder that it matches stands for everything under it."""
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    if not matches:
        raise InputError(f"The data source: the path {pattern} does not exist, and as a glob it matches nothing.")
    folders_below_root = {parent for path in matches for parent in path.parents if root in parent.parents}
    # A match is skipped if it lies under one of these: an output, or a folder that has been walked already.
    covered = set(filter(_is_output, folders_below_root))
    for path in matches:
        if not covered.isdisjoint(path.parents):
            continue
        covered.add(path)
        if path.is_dir():
            yield from _walk(path, ancestors=frozenset({root.resolve()}))
        else:
            yield path
