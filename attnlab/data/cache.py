"""The token cache: a source is tokenised once, into files that are memory-mapped from then on.

An entry is a folder that is named by a hash of the source's content, its options and the tokenizer. A source has one
field, or two if it holds pairs. For field N, the entry has these files:

- `N.tokens` is the stream of tokens, in which every document follows a start token.
- `N.index` has one `RECORD` for each document.

What is slow to derive from the tokens, such as their split, is kept beside them in `.npz` files.
"""

import json
import logging
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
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

FORMAT = 1  # Raise this when the same input would give other files.
_CLOCK_STEP_NS = 2 * 10**9  # The coarsest resolution at which file systems keep times.
_DESCRIPTION = "entry.json"
READ_TOKENS = 1 << 18  # A pass over a long document reads this many tokens at a time.


@dataclass(frozen=True, eq=False)
class CachedTokens:
    """One field of a source, as the cache holds it."""

    tokens: UInt[np.ndarray, "stream"]
    index: Shaped[np.ndarray, "documents"]  # One `RECORD` for each document.
    path: Path  # The file of `tokens`.
    lost_share: float  # The fraction of the text's bytes that the tokenizer drops or changes, measured on a sample.

    def documents(self) -> Ranges:
        """The range of `tokens` that each document takes, with its start token."""
        lengths = self.index["length"]
        ends = np.cumsum(lengths)
        return np.stack([ends - lengths, ends], axis=1)

    def read(self, start: int, end: int) -> UInt[np.ndarray, "tokens"]:
        """A copy of `tokens[start:end]`, read from the file.

        Use it for a pass over the whole stream, since every mapped page that is touched counts as the process's memory.
        """
        return np.fromfile(self.path, self.tokens.dtype, end - start, offset=start * self.tokens.itemsize)


def tokenise(source: Source, tokenizer: Tokenizer) -> list[CachedTokens]:
    """The tokens of each of the source's fields. They are written to the cache first, unless it has them."""
    root = cache_folder("tokens")
    stamps = _stamps(source.files)
    entry = root / _hash([FORMAT, tokenizer.fingerprint, source.options(), _content_hash(stamps, root)])
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    try:
        if not _is_complete(entry):
            with _lock(entry, source):
                if not _is_complete(entry):  # Another process may have built it while this one waited.
                    _build(entry, source, tokenizer, dtype, stamps)
        description = json.loads((entry / _DESCRIPTION).read_bytes())
        source.skipped = Counter(dict(description["skipped"]))
        source.report_skipped()
        # A run of format 1 on a Hub data set keeps its old entry, which may be from before this was measured.
        lost_shares = description.get("lost_shares", [0.0] * len(source.fields))
        return [_open_field(entry, field, dtype, lost_share) for field, lost_share in enumerate(lost_shares)]
    except OSError as error:
        raise InputError(
            f"Cannot use the token cache {root}: {cause_of(error)}. Free some space, or set ATTNLAB_CACHE to a "
            "folder that you can write to."
        ) from error


def memoized(cached: CachedTokens, key: object, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays that `compute` returns. They are computed once, and kept under `key` in the entry of these tokens."""
    path = cached.path.with_name(f"{_hash(key)}.npz")
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as saved:
        return dict(saved)
    arrays = compute()
    partial = path.with_suffix(f".{uuid.uuid4().hex}.npz")  # Other processes may be writing the same arrays.
    with suppress(OSError):  # A read-only cache is still usable.
        np.savez(partial, **arrays)  # type: ignore[arg-type]
        partial.replace(path)
    return arrays


def _lock(entry: Path, source: Source) -> AbstractContextManager:
    """Takes the entry's lock, until the context ends. If that takes over a second, the log says why."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for another process to tokenise %s", source.name)
        return lock.acquire()


def _open_field(entry: Path, field: int, dtype: np.dtype, lost_share: float) -> CachedTokens:
    path = entry / f"{field}.tokens"
    tokens = np.asarray(np.memmap(path, dtype, "r"))
    index = np.asarray(np.memmap(entry / f"{field}.index", RECORD, "r"))
    return CachedTokens(tokens, index, path, lost_share)


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


class _Stamp(NamedTuple):
    """What the file system says of a file. If all of this is unchanged, so is the file's content."""

    path: str
    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int  # This moves on every write, even one that sets `mtime_ns` back.


def _stamps(files: list[Path]) -> list[_Stamp]:
    stamps = []
    for path in files:
        with reading(path):
            stat = path.stat()
        stamps.append(_Stamp(os.path.abspath(path), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


def _content_hash(stamps: list[_Stamp], root: Path) -> str:
    """A hash of the files' bytes. It is kept in the cache under their stamps, so that a later start reads no data."""
    memo = root / f"{_hash(stamps)}.content"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())
    # A file that was written just now could be written again without its times moving, so its stamp proves nothing.
    stamps_are_reliable = all(time.time_ns() - stamp.ctime_ns > _CLOCK_STEP_NS for stamp in stamps)
    digests = []
    for stamp in stamps:
        with reading(Path(stamp.path)), open(stamp.path, "rb") as file:
            digests.append(file_digest(file, xxhash.xxh3_128).hexdigest())
    content_hash = _hash(digests)
    if stamps_are_reliable:
        with suppress(OSError):  # A read-only cache is still usable.
            root.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps(content_hash))
    return content_hash


def _is_complete(entry: Path) -> bool:
    """Whether the entry exists, and each of its files has the size at which it was written."""
    try:
        sizes = json.loads((entry / _DESCRIPTION).read_bytes())["sizes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _build(entry: Path, source: Source, tokenizer: Tokenizer, dtype: np.dtype, stamps: list[_Stamp]) -> None:
    """Writes an entry under another name and renames it, so that a kill leaves no half entry. Hold its lock first."""
    partial = entry.with_suffix(".partial")
    for leftover in (entry, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    logger.info("Tokenising %s, once, into %s", source.name, entry)
    try:
        lost_shares = write_tokens(partial, source, tokenizer, dtype)
        if _stamps(source.files) != stamps:
            raise InputError(f"{source.name} changed while it was being read. Start again once it is written.")
        description = {
            "source": source.name,
            "tokenizer": tokenizer.name,
            "skipped": list(source.skipped.items()),
            "lost_shares": lost_shares,
            "sizes": {path.name: path.stat().st_size for path in partial.iterdir()},
        }
        (partial / _DESCRIPTION).write_text(json.dumps(description))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
