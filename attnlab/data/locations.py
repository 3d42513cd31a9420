"""Tells a local path from a name on the Hugging Face Hub, and fetches a model's files from there."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from attnlab.data.files import COMPRESSION_SUFFIXES, TABLE_FORMATS
from attnlab.errors import InputError, cause_of, suggest
from attnlab.progress import console

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
# A name with such an ending is a mistyped path. Other data suffixes also end the names of repositories, as ".cpp" does.
_FILE_ENDINGS = (".txt", ".md", *TABLE_FORMATS, *COMPRESSION_SUFFIXES)


def is_hub_name(name: str) -> bool:
    """Whether `name` is to be looked for on the Hub.

    It must read as owner/name or owner/name@revision. It is a path all the same if the working folder has a folder
    with the owner's name, or if it ends as a data file does.
    """
    if not _HUB_NAME.fullmatch(name):
        return False
    owner, _, _ = name.partition("/")
    return not os.path.isdir(owner) and not name.lower().endswith(_FILE_ENDINGS)


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository of a Hub name, and the branch, tag or commit after its @."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def at_revision(name: str, revision: str) -> str:
    """A Hub name with this revision in place of any that it had."""
    repository, _ = split_revision(name)
    return f"{repository}@{revision}"


def existing_path(name: str, setting: str) -> Path:
    """The file or folder `name`. If there is none, the error names `setting` and suggests a similar name."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    can_list_parent = os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)
    neighbours = os.listdir(path.parent) if can_list_parent else []
    hint = suggest(path.name, neighbours, or_list=False)
    hint = hint or "Give a file, a folder, or a Hub name in the form owner/name."
    raise InputError(f"{setting}: the path {path.absolute()} does not exist. {hint}")


def download(name: str, files: list[str]) -> Path:
    """Downloads those of `files` that a Hub model has, and returns their folder, which is named after their commit.

    Without a network, the files come from the Hub's cache, where a branch stands at the commit of its last download.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, revision = split_revision(name)
    show_progress = console.is_terminal and any(file.endswith(".safetensors") for file in files)
    try:
        with silenced("huggingface_hub"), nullcontext() if show_progress else disable_progress_bars():
            return Path(snapshot_download(repository, allow_patterns=files, revision=revision))
    except Exception as error:  # The Hub's client, its HTTP library and the disk each raise their own kinds of error.
        raise InputError(_download_advice(name, error)) from error


def _download_advice(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    repository, revision = split_revision(name)
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    missing = f"The path {name} does not exist, and the Hub gave no model of that name"
    match error:
        case errors.GatedRepoError():
            return f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, and {log_in}."
        case errors.RevisionNotFoundError():
            return f"{repository} has no branch, tag or commit named {revision}."
        case errors.RepositoryNotFoundError():
            return f"{missing}. Check the name. If the model is private, {log_in}."
    return f"{missing}: {cause_of(error)}. Check the name and the network, or give a folder."


@contextmanager
def silenced(*libraries: str) -> Iterator[None]:
    """Suppresses these libraries' log lines. Their failures still arrive as exceptions."""
    levels = {logger: logger.level for logger in map(logging.getLogger, libraries)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
