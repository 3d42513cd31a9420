"""Writes a report into a folder that may hold an earlier report, and files of the user's too."""

import json
import logging
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from attnlab.storage.runs import replace_text

logger = logging.getLogger(__name__)


def ledger_file(folder: Path, command: str) -> Path:
    """The file that holds the hash of each file that the command last wrote in that folder."""
    return folder / f".attnlab-{command}.json"


def replace_output(folder: Path, command: str, files: Mapping[str, bytes], other_names: Iterable[str] = ()) -> None:
    """Writes `files`, and removes what the command's last report wrote. Names are relative to the folder.

    `other_names` are those that a report of this kind may also have. A file of any of these names that is not exactly
    as a report left it may hold the user's work, so it is moved into a new subfolder and never deleted.
    """
    ledger = ledger_file(folder, command)
    written = _read_ledger(ledger)
    in_the_way = []
    for name in sorted({*files, *other_names, *written}):
        path = folder / name
        is_plain_file = path.is_file() and not path.is_symlink()
        if is_plain_file and _hash(path.read_bytes()) == written.get(name):
            path.unlink()
        elif path.exists(follow_symlinks=False):
            in_the_way.append(name)
    if in_the_way:
        _set_aside(folder, in_the_way)
    replace_text(ledger, json.dumps({name: _hash(content) for name, content in files.items()}, indent=2))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _read_ledger(ledger: Path) -> dict[str, str]:
    """The hashes by file name. A damaged ledger counts as empty, and names outside its folder are ignored."""
    try:
        hashes = dict(json.loads(ledger.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    return {name: digest for name, digest in hashes.items() if _is_inside(Path(name))}


def _is_inside(path: Path) -> bool:
    return not path.anchor and ".." not in path.parts


def _set_aside(folder: Path, names: list[str]) -> None:
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y-%m-%d-"), dir=folder))
    aside.chmod(folder.stat().st_mode)  # mkdtemp makes a folder that only its owner can read
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(aside / name)
    logger.warning("Kept what may be your work, by moving it to %s: %s.", aside, ", ".join(names))


def _hash(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
