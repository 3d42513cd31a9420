"""Finds the data files that a path, a folder or a glob stands for."""

import glob
import json
import mimetypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from attnlab.data.files import DATA_SUFFIXES, compression_of, reading, stem_and_suffix, suffix_of
from attnlab.data.locations import existing_path
from attnlab.errors import InputError
from attnlab.paths import cache_folder

_NOTES = {"readme", "license", "licence", "dataset_info", "dataset_infos"}  # they describe the data, and are not it
# Checksums, Spark's marker, and what `datasets` keeps beside the rows of a saved data set.
_BOOKKEEPING = re.compile(
    r"(.*[._-])?((sha\d*|md5|b2|check)sums?)(\.txt)?|.*\.(sha\d*|md5)(\.txt)?|_success"
    r"|(state|dataset_dict)\.json|cache-[0-9a-f]{16}.*\.arrow"
)
_SWEEP_REPORT = {"results.md", "results.csv", "report.html"}
_WRITTEN_UNDER_LOCK = {"logs", "model.json", "config.gin", "metrics.jsonl", "checkpoints", "tokenizer", *_SWEEP_REPORT}
_MOST_UNREAD = 20  # bytes in unknown formats for each byte of data. Past that, the data is what we cannot read


class Listing(NamedTuple):
    root: Path  # the file or the folder, or the folder in which a glob begins
    files: list[Path]  # in order of name
    strays: list[Path]  # what else is there


def is_glob(name: str) -> bool:
    """A path that exists is never a glob, whatever characters it has."""
    return glob.escape(name) != name and not os.path.exists(os.path.expanduser(name))


def absolute(name: str) -> str:
    """A path or a glob that works from any folder. A link to a file stays a link, since its name gives the format."""
    path = Path(name).expanduser()
    if is_glob(name):
        return str(Path(glob.escape(os.getcwd()), path))
    if path.is_dir():
        return str(path.resolve())
    return str(path.parent.resolve() / path.name) if path.exists() else name


def list_files(name: str, any_suffix: bool = False, as_format_1: bool = False) -> Listing:
    """With `as_format_1`, a folder has the data files that it had for runs of that format."""
    if is_glob(name):
        pattern = Path(name).expanduser()
        root = Path(*takewhile(lambda part: glob.escape(part) == part, pattern.parts))
        any_suffix |= bool(pattern.name.strip("*"))  # the pattern itself says which files are meant
        entries = _matches(pattern, root)
    else:
        root = existing_path(name, "The data source")
        if root.is_file():
            return Listing(root, [root], [])
        if not root.is_dir():
            raise InputError(f"{root} is a pipe or a device. Save its text to a file, and give that.")
        entries = _entries(root, frozenset())

    def is_data(path: Path) -> bool:
        if as_format_1:
            return _was_data_in_format_1(path)
        return not _is_note(path) and (suffix_of(path) in DATA_SUFFIXES or (any_suffix and not _is_media(path)))

    with reading(root):
        listing = _sorted_out(root, entries, is_data)
        if not listing.files:
            raise InputError(
                f"{name} holds no data files{f' (only {named(listing.strays, root)})' if listing.strays else ''}. "
                f"Set Data.format, or give files that end in: {' '.join(filter(None, DATA_SUFFIXES))}"
            )
        if not as_format_1:
            _require_mostly_readable(name, listing)
    return listing


def named(paths: list[Path], root: Path) -> str:
    """The first few of the paths, for a message."""
    return ", ".join(str(path.relative_to(root)) for path in paths[:5]) + (", ..." if len(paths) > 5 else "")


def total_size(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _sorted_out(root: Path, entries: Iterator[Path], is_data: Callable[[Path], bool]) -> Listing:
    listing = Listing(root, [], [])
    for path in entries:
        (listing.files if is_data(path) and path.is_file() else listing.strays).append(path)
    return listing


def _require_mostly_readable(name: str, listing: Listing) -> None:
    unread = [path for path in listing.strays if path.is_file() and not _is_note(path) and not _is_media(path)]
    if unread and total_size(unread) > _MOST_UNREAD * total_size(listing.files):
        raise InputError(
            f"Nearly all of {name} is in files whose format is not known: {named(unread, listing.root)}. Set "
            f"Data.format, or unpack them. To read only the rest, {named(listing.files, listing.root)}, name it by "
            "a path or a glob."
        )


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name in ("__MACOSX", "__pycache__")


def _is_note(path: Path) -> bool:
    return _is_hidden(path) or stem_and_suffix(path)[0] in _NOTES or bool(_BOOKKEEPING.fullmatch(path.name.lower()))


def _is_media(path: Path) -> bool:
    return mimetypes.types_map.get(suffix_of(path), "").startswith(("image/", "audio/", "video/", "application/pdf"))


def _was_data_in_format_1(path: Path) -> bool:
    is_known = compression_of(path) in ("", ".gz") and suffix_of(path) in DATA_SUFFIXES and suffix_of(path) != ".arrow"
    return is_known and not _is_hidden(path) and path.stem.lower() not in _NOTES


def _is_output(folder: Path) -> bool:
    """Whether it holds a run or a sweep, finished or not, a saved model, or the token cache."""
    names = set(os.listdir(folder))
    if "model.json" in names:
        with suppress(OSError, ValueError, TypeError):
            if "format_version" in json.loads((folder / "model.json").read_bytes()):
                return True
    return (
        (".lock" in names and not names.isdisjoint(_WRITTEN_UNDER_LOCK))
        or names >= _SWEEP_REPORT
        or ("config.json" in names and any(name.endswith(".safetensors") for name in names))
        or folder.resolve() == cache_folder("tokens").resolve()
    )


def _entries(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Everything under `folder`, through links, without entering hidden folders, outputs or circles."""
    if _is_output(folder):
        if not above:
            raise InputError(f"{folder} holds a run, a sweep or a model, and is never read as data. Name the text.")
        yield folder
        return
    above |= {folder.resolve()}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if path.is_dir() and not _is_hidden(path) and path.resolve() not in above:
            yield from _entries(path, above)
        else:
            yield path


def _matches(pattern: Path, root: Path) -> Iterator[Path]:
    """What a glob matches outside outputs, with all that is under the folders that it matches."""
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    if not matches:
        raise InputError(f"The data source: the path {pattern} does not exist, and as a glob it matches nothing.")
    parents = {parent for path in matches for parent in path.parents if root in parent.parents}
    covered = set(filter(_is_output, parents))
    for path in matches:
        if covered.isdisjoint(path.parents):
            covered.add(path)
            yield from _entries(path, frozenset({root.resolve()})) if path.is_dir() else [path]
