"""Tells a local path from a name on the Hugging Face Hub, and fetches a model's files from there."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from attnlab.errors import InputError, cause_of, suggest
from attnlab.progress import console

_FILE_ENDINGS = (
    *(".txt", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"),
    *(".gz", ".zst", ".xz", ".bz2"),
)


def is_hub_name(name: str) -> bool:
    """Whether `name` reads as owner/name or owner/name@revision, and not as a path, mistyped or not."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", name, re.ASCII) is not None
        and not os.path.isdir(name.partition("/")[0])
        and not name.lower().endswith(_FILE_ENDINGS)
    )


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository of a Hub name, and the branch, tag or commit after its @."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def at_revision(name: str, revision: str) -> str:
    """A Hub name with this revision in place of any that it had."""
    return f"{split_revision(name)[0]}@{revision}"


def existing_path(name: str, setting: str) -> Path:
    """The file or folder that `setting` names."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    hint = suggest(path.name, neighbours)
    if not hint.startswith("Did you mean"):
        hint = "Give a file, a folder, or a Hub name in the form owner/name."
    raise InputError(f"{setting}: the path {path.absolute()} does not exist. {hint}")


def download(name: str, files: list[str]) -> Path:
    """A folder with those of these files that a Hub model has. The folder's name is the commit that they are from.

    Without a network, the files come from the Hub's cache, where a branch stands at the commit of its last download.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, revision = split_revision(name)
    large = any(file.endswith(".safetensors") for file in files) and console.is_terminal
    try:
        with silenced("huggingface_hub"), nullcontext() if large else disable_progress_bars():
            return Path(snapshot_download(repository, allow_patterns=files, revision=revision))
    except Exception as error:  # the Hub's client, its HTTP library and the disk each have their own kinds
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
    """Holds back these libraries' log lines. Their failures still arrive as exceptions."""
    levels = {logger: logger.level for logger in map(logging.getLogger, libraries)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
