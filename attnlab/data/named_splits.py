"""Tells which of a folder's files are named as its training, validation and test splits."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from attnlab.data.files import CODE_SUFFIXES, stem_and_suffix, suffix_of
from attnlab.data.folders import Listing, named, total_size
from attnlab.errors import InputError

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_NUMBERING = {"of", "part", "shard", "chunk"}
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


class _Label(NamedTuple):
    """The split word in the name of a file or a folder."""

    split: str
    other_words: tuple[str, ...]  # ("wiki",) for wiki.valid.raw, and none for valid-00001-of-00002.parquet


class NamedSplits(NamedTuple):
    listing: Listing
    by_name: dict[str, list[Path]]  # empty if the files are not named as splits

    def unnamed(self) -> list[Path]:
        """The files that lie beside the splits, and are in none."""
        in_splits = {path for files in self.by_name.values() for path in files}
        return [path for path in self.listing.files if path not in in_splits] if in_splits else []

    def choose(self, wanted: str) -> list[Path]:
        """The files of "all", of one split, or of several, as in "train+validation"."""
        if wanted == "all" or not self.by_name:
            return self.listing.files
        chosen = {path for name in wanted.split("+") for path in self._files_of(name.strip())}
        if not chosen.isdisjoint(self.by_name.get("train", ())):
            self._require_clear()
        return [path for path in self.listing.files if path in chosen]

    def _files_of(self, name: str) -> list[Path]:
        files = self.by_name.get(_SPLIT_OF_WORD.get(name, name)) or [
            path for path in self.listing.files if name.lower() in map(_without_shard, _names(path, self.listing.root))
        ]
        if not files:
            raise InputError(
                f"{self.listing.root} has no split {name!r}. Its files are named as these splits: "
                f"{', '.join(self.by_name)}. Set Data.split or Data.validation_split to one, or to 'all'."
            )
        return files

    def _require_clear(self) -> None:
        """Notes may lie beside the splits. But more text than they hold may be a copy of them, or the real corpus."""
        others = self.unnamed()
        if others and 2 * total_size(others) >= total_size(self.listing.files):
            raise InputError(
                f"{self.listing.root} has files named as splits ({', '.join(self.by_name)}), but most of its text is "
                f"in others: {named(others, self.listing.root)}. Name the training files by a path or a glob, or set "
                "Data.split='all' to read every file."
            )


def group_by_split(listing: Listing) -> dict[str, list[Path]]:
    """Where no file is named for training, those that have no split's name are the training split."""
    if listing.root.is_file():
        return {}
    labels = {path: label for path in listing.files if (label := _label(path, listing.root))}
    if len(labels) < len(listing.files):
        # "the_train.txt" is a novel, unless there is also "the_test.txt".
        splits_of = defaultdict(set)
        for label in labels.values():
            splits_of[label.other_words].add(label.split)
        labels = {
            path: label
            for path, label in labels.items()
            if not label.other_words or len(splits_of[label.other_words]) > 1
        }
    splits = {label.split for label in labels.values()}
    if len(splits) == 1 and all(label.other_words for label in labels.values()):
        return {}
    if "train" not in splits and any(suffix_of(path) in CODE_SUFFIXES for path in listing.files):
        return {}  # the test/ and dev/ folders of a program
    groups = defaultdict(list)
    for path in listing.files if splits else ():
        if path in labels:
            groups[labels[path].split].append(path)
        elif "train" not in splits:
            groups["train"].append(path)
        elif shard := _HUB_SHARD.fullmatch(path.name):
            # A split of another name, such as "unsupervised". `save_to_disk` gives each split a folder.
            groups[path.parent.name if path.with_name("state.json").exists() else shard[1]].append(path)
    return {} if groups.keys() == {"train"} else dict(groups)


def _names(path: Path, root: Path) -> list[str]:
    """The folders from `root` down, then the file's stem. train.py and test_x.py are programs, so they have none."""
    stem, suffix = stem_and_suffix(path)
    folders = [part.lower() for part in path.parts[len(root.parts) : -1]]
    return folders if suffix in CODE_SUFFIXES else [*folders, stem + suffix * (suffix[1:] in _SPLIT_OF_WORD)]


def _label(path: Path, root: Path) -> _Label | None:
    """A name that is only a split word comes first, then the outermost."""
    labels = []
    for name in _names(path, root):
        words = [word for word in re.findall(r"[^\W\d_]+", name) if word not in _NUMBERING]
        if split_words := [word for word in words if word in _SPLIT_OF_WORD]:
            words.remove(split_words[-1])
            labels.append(_Label(_SPLIT_OF_WORD[split_words[-1]], tuple(words)))
    return min(labels, key=lambda label: bool(label.other_words), default=None)


def _without_shard(name: str) -> str:
    return shard[1] if (shard := _HUB_SHARD.fullmatch(name)) else name


def common_path(chosen: list[Path], listing: Listing) -> Path | None:
    """The file or folder that holds the chosen files and no others, if there is one."""
    common = Path(os.path.commonpath(chosen))
    count = len(common.parts)
    return common if sum(path.parts[:count] == common.parts for path in listing.files) == len(chosen) else None
