"""Tokenises a source once, into files that are memory-mapped from then on.

An entry is a folder named by a hash of the source's content, its options and the tokenizer. For each field it holds
`N.tokens`, every document after a start token, and `N.index`, one RECORD a document. What is slow to derive from
the tokens, such as their split, is kept beside them in `.npz` files.
"""

import json
import logging
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from jaxtyping import Shaped, UInt

from attnlab.data.files import reading
from attnlab.data.ranges import Ranges
from attnlab.data.sources import Source
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.writer import RECORD, write_tokens
from attnlab.errors import InputError, cause_of
from attnlab.paths import cache_folder

logger = logging.getLogger(__name__)

FORMAT = 1  # raise it when the same input would give other files
_CLOCK_STEP_NS = 2 * 10**9  # the coarsest that file systems keep times


class Stored(NamedTuple):
    tokens: UInt[np.ndarray, "stream"]
    records: Shaped[np.ndarray, "documents"]  # of RECORD
    path: Path  # of the tokens
    lost_share: float  # of a sample of the text's bytes, which the tokenizer drops or changes

    def documents(self) -> Ranges:
        ends = np.cumsum(self.records["length"])
        return np.stack([ends - self.records["length"], ends], axis=1)

    def read(self, start: int, end: int) -> UInt[np.ndarray, "tokens"]:
        """`tokens[start:end]`. A pass over the mapped file would count all of it towards the process's memory."""
        return np.fromfile(self.path, self.tokens.dtype, end - start, offset=start * self.tokens.itemsize)


def tokenise(source: Source, tokenizer: Tokenizer) -> list[Stored]:
    """The tokens of each of the source's fields, from the cache if it has them."""
    root = cache_folder("tokens")
    stamps = _stamps(source.files)
    entry = root / _hash([FORMAT, tokenizer.fingerprint, source.options(), _content_hash(stamps, root)])
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    try:
        if not _is_whole(entry):
            root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(entry.with_suffix(".lock"))
            try:
                held = lock.acquire(timeout=1)
            except Timeout:
                logger.info("Waiting for another process to tokenise %s", source.name)
                held = lock.acquire()
            with held:
                if not _is_whole(entry):
                    _build(entry, source, tokenizer, dtype, stamps)
        description = json.loads((entry / "entry.json").read_bytes())
        source.skipped = Counter(dict(description["skipped"]))
        source.report_skipped()
        return [
            Stored(
                np.asarray(np.memmap(entry / f"{n}.tokens", dtype, "r")),
                np.asarray(np.memmap(entry / f"{n}.index", RECORD, "r")),
                entry / f"{n}.tokens",
                lost_share,
            )
            # The entry of a format-1 run on a Hub data set may be older than this measurement.
            for n, lost_share in enumerate(description.get("lost_shares", [0.0] * len(source.fields)))
        ]
    except OSError as error:
        raise InputError(
            f"Cannot use the token cache {root}: {cause_of(error)}. Free some space, or set ATTNLAB_CACHE to a "
            "folder that you can write to."
        ) from error


def remembered(stored: Stored, key: object, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays that `compute` gives, which are kept in the entry of these tokens under `key`."""
    path = stored.path.with_name(f"{_hash(key)}.npz")
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as saved:
        return dict(saved)
    arrays = compute()
    partial = path.with_suffix(f".{uuid.uuid4().hex}.npz")  # other processes may be writing the same
    with suppress(OSError):  # a read-only cache still serves
        np.savez(partial, **arrays)  # type: ignore[arg-type]
        partial.replace(path)
    return arrays


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


class _Stamp(NamedTuple):
    path: str
    size: int
    inode: int
    modified: int
    changed: int  # moves on every write, even one that puts `modified` back


def _stamps(files: list[Path]) -> list[_Stamp]:
    stamps = []
    for path in files:
        with reading(path):
            stat = path.stat()
        stamps.append(_Stamp(os.path.abspath(path), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


def _content_hash(stamps: list[_Stamp], root: Path) -> str:
    """A hash of the files' bytes. It is remembered under their stamps, so that a warm start reads no data."""
    memo = root / f"{_hash(stamps)}.content"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())
    # A file written just now could be written again without its times moving.
    settled = all(time.time_ns() - stamp.changed > _CLOCK_STEP_NS for stamp in stamps)
    digests = []
    for stamp in stamps:
        with reading(Path(stamp.path)), open(stamp.path, "rb") as file:
            digests.append(file_digest(file, xxhash.xxh3_128).hexdigest())
    if settled:
        with suppress(OSError):  # a read-only cache still serves
            root.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps(_hash(digests)))
    return _hash(digests)


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / "entry.json").read_bytes())["sizes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _build(entry: Path, source: Source, tokenizer: Tokenizer, dtype: np.dtype, stamps: list[_Stamp]) -> None:
    """Writes beside `entry` and renames, so that a kill leaves no half entry. The caller holds the lock."""
    partial = entry.with_suffix(".partial")
    for leftover in (entry, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    logger.info("Tokenising %s, once, into %s", source.name, entry)
    try:
        lost_shares = write_tokens(partial, source, tokenizer, dtype)
        if _stamps(source.files) != stamps:
            raise InputError(f"{source.name} changed while it was being read. Start again once it is written.")
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        description = {"source": source.name, "tokenizer": tokenizer.name, "skipped": list(source.skipped.items())}
        (partial / "entry.json").write_text(json.dumps(description | {"lost_shares": lost_shares, "sizes": sizes}))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
