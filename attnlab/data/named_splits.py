"""Tells which of a folder's files are named as its training, validation and test splits."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from attnlab.data.files import CODE_SUFFIXES, name_parts, suffix_of
from attnlab.data.folders import Listing, first_names, total_size
from attnlab.errors import InputError

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY_SPLIT_WORD = re.compile("|".join(_SPLIT_OF_WORD))
_NUMBERING_WORDS = {"of", "part", "shard", "chunk"}  # These only number a split's files, and are ignored.
_WORD = re.compile(r"[^\W\d_]+")  # A word is a run of letters.
_HUB_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-\d{5}.*")


class _Label(NamedTuple):
    """The split that the name of a file or a folder points to, and the name's other words.

    wiki.valid.raw has the other words ("wiki",), and valid-00001-of-00002.parquet has none.
    """

    split: str
    other_words: tuple[str, ...]


class NamedSplits(NamedTuple):
    """A listing, with its files grouped into splits."""

    listing: Listing
    by_name: dict[str, list[Path]]  # It is empty if the files are not named as splits.

    def unnamed(self) -> list[Path]:
        """The files that lie beside the splits, and are in none."""
        if not self.by_name:
            return []
        in_splits = {path for files in self.by_name.values() for path in files}
        return [path for path in self.listing.files if path not in in_splits]

    def choose(self, wanted: str) -> list[Path]:
        """The files of "all", of one split, or of several, as in "train+validation"."""
        if wanted == "all" or not self.by_name:
            return self.listing.files
        chosen = {path for name in wanted.split("+") for path in self._files_of(name.strip())}
        if not chosen.isdisjoint(self.by_name.get("train", ())):
            self._require_most_text_in_splits()
        return [path for path in self.listing.files if path in chosen]

    def _files_of(self, name: str) -> list[Path]:
        """The files of a known split, or else the files that have `name` as their own name or a folder's."""
        files = self.by_name.get(_SPLIT_OF_WORD.get(name, name))
        if not files:
            root = self.listing.root
            files = [path for path in self.listing.files if name.lower() in map(_without_shard, _names(path, root))]
        if not files:
            raise InputError(
                f"{self.listing.root} has no split {name!r}. Its files are named as these splits: "
                f"{', '.join(self.by_name)}. Set Data.split or Data.validation_split to one, or to 'all'."
            )
        return files

    def _require_most_text_in_splits(self) -> None:
        """Refuses if the files beside the splits hold more text, as they may be a copy or the real corpus."""
        others = self.unnamed()
        if others and 2 * total_size(others) >= total_size(self.listing.files):
            raise InputError(
                f"{self.listing.root} has files named as splits ({', '.join(self.by_name)}), but most of its text is "
                f"in others: {first_names(others, self.listing.root)}. Name the training files by a path or a glob, "
                "or set Data.split='all' to read every file."
            )


def group_by_split(listing: Listing) -> dict[str, list[Path]]:
    """The files of each split, or an empty dict if the files are not named as splits.

    If no file is named for training, the files that have no split's name are the training split.
    """
    if listing.root.is_file():
        return {}
    labels = _credible_labels(listing)
    splits = {label.split for label in labels.values()}
    if len(splits) <= 1 and all(label.other_words for label in labels.values()):
        return {}
    if "train" not in splits and any(suffix_of(path) in CODE_SUFFIXES for path in listing.files):
        return {}  # These are the test/ and dev/ folders of a program.

    groups = defaultdict(list)
    for path in listing.files:
        if path in labels:
            groups[labels[path].split].append(path)
        elif "train" not in splits:
            groups["train"].append(path)
        elif shard := _HUB_SHARD.fullmatch(path.name):
            # This split has another name, such as "unsupervised". `save_to_disk` gives that name to the folder.
            is_from_save_to_disk = path.with_name("state.json").exists()
            groups[path.parent.name if is_from_save_to_disk else shard["split"]].append(path)
    return {} if groups.keys() == {"train"} else dict(groups)


def _credible_labels(listing: Listing) -> dict[Path, _Label]:
    """The label of each file whose name really seems to mean a split.

    Unless every file has a label, a name with other words counts only if another split has the same ones. So
    the_train.txt is a novel, unless there is also the_test.txt.
    """
    labels = {}
    for path in listing.files:
        # The search is a quick first test, which most files of a large folder fail.
        if _ANY_SPLIT_WORD.search(str(path).lower()) and (label := _label(path, listing.root)):
            labels[path] = label
    if len(labels) == len(listing.files):
        return labels

    splits_by_other_words = defaultdict(set)
    for label in labels.values():
        splits_by_other_words[label.other_words].add(label.split)
    return {
        path: label
        for path, label in labels.items()
        if not label.other_words or len(splits_by_other_words[label.other_words]) > 1
    }


def _names(path: Path, root: Path) -> list[str]:
    """The names that may tell a file's split, in lower case: those of its folders below `root`, and then its own."""
    stem, suffix, _ = name_parts(path)
    folders = [part.lower() for part in path.parts[len(root.parts) : -1]]
    if suffix in CODE_SUFFIXES:  # train.py and test_x.py are programs, so their own names tell nothing.
        return folders
    suffix_is_split = suffix.removeprefix(".") in _SPLIT_OF_WORD  # As in corpus.train.
    return [*folders, stem + suffix if suffix_is_split else stem]


def _label(path: Path, root: Path) -> _Label | None:
    """The label of a file. If several of its names have a split's word, one with no other words wins, or the first."""
    labels = []
    for name in _names(path, root):
        words = [word for word in _WORD.findall(name) if word not in _NUMBERING_WORDS]
        if split_words := [word for word in words if word in _SPLIT_OF_WORD]:
            split_word = split_words[-1]
            words.remove(split_word)
            labels.append(_Label(_SPLIT_OF_WORD[split_word], tuple(words)))
    return min(labels, key=lambda label: bool(label.other_words), default=None)


def _without_shard(name: str) -> str:
    """A name without the Hub's numbering: train-00001-of-00002 gives train."""
    shard = _HUB_SHARD.fullmatch(name)
    return shard["split"] if shard else name


def common_path(chosen: list[Path], listing: Listing) -> Path | None:
    """The file or folder that holds the chosen files and no others, if there is one."""
    common = Path(os.path.commonpath(chosen))
    depth = len(common.parts)
    files_under_common = sum(path.parts[:depth] == common.parts for path in listing.files)
    return common if files_under_common == len(chosen) else None
