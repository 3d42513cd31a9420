"""Streams a source's documents through a tokenizer into token and index files, in bounded memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from attnlab.data.files import CHUNK, format_of, is_gzip
from attnlab.data.sources import Document, Source
from attnlab.data.tokenizers import SECTION, Tokenizer
from attnlab.progress import console

RECORD = np.dtype([("length", "<i8"), ("bytes", "<i8"), ("hash", "<u8")])  # length and hash include the start token
_BATCH_DOCUMENTS = 10_000


def write_tokens(folder: Path, source: Source, tokenizer: Tokenizer, dtype: np.dtype) -> None:
    """Writes `N.tokens` and `N.index` for each field of the source, with a progress bar."""
    label = TextColumn("Tokenising {task.description}", markup=False)
    amount = TextColumn("{task.fields[megabytes]:,.0f} MB of text")
    progress = Progress(
        label,
        BarColumn(),
        amount,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    # How much text a compressed file or a Hub data set holds is not known beforehand.
    sized = source.files and not any(is_gzip(path) or format_of(path) == ".parquet" for path in source.files)
    task = progress.add_task(
        source.name, total=sum(path.stat().st_size for path in source.files) if sized else None, megabytes=0
    )

    def advance(byte_count: int) -> None:
        progress.update(task, advance=byte_count, megabytes=(progress.tasks[0].completed + byte_count) / 1e6)

    with progress, ExitStack() as stack:
        writers = []
        for n in range(len(source.fields)):
            tokens, index = (stack.enter_context(open(folder / f"{n}.{part}", "wb")) for part in ("tokens", "index"))
            writers.append(_Writer(tokens, index, tokenizer, dtype, advance))
        for row in source.rows():
            for writer, document in zip(writers, row, strict=True):
                writer.add(document)
        for writer in writers:
            writer.finish()


class _Writer:
    """Encodes short documents many at a time, and long ones a part at a time."""

    def __init__(
        self, tokens: BinaryIO, index: BinaryIO, tokenizer: Tokenizer, dtype: np.dtype, advance: Callable[[int], None]
    ) -> None:
        self._tokens, self._index = tokens, index
        self._tokenizer, self._dtype, self._advance = tokenizer, dtype, advance
        self._waiting: list[str] = []
        self._waiting_characters = 0

    def add(self, document: Document) -> None:
        if isinstance(document, str) and len(document) <= SECTION:
            self._waiting.append(document)
            self._waiting_characters += len(document)
            if self._waiting_characters >= CHUNK or len(self._waiting) >= _BATCH_DOCUMENTS:
                self._write_waiting()
        else:
            self._write_waiting()
            self._write_long(iter([document]) if isinstance(document, str) else document)

    def finish(self) -> None:
        self._write_waiting()
        for file in (self._tokens, self._index):
            file.flush()
            os.fsync(file.fileno())

    def _write_waiting(self) -> None:
        if not self._waiting:
            return
        ids, lengths = self._tokenizer.encode_batch(self._waiting)
        stream = np.insert(ids.astype(self._dtype), np.cumsum(lengths) - lengths, self._tokenizer.start_id).data
        records = np.empty(len(lengths), RECORD)
        records["length"] = lengths + 1
        records["bytes"] = [len(text.encode()) for text in self._waiting]
        bounds = [0, *np.cumsum(lengths + 1).tolist()]
        records["hash"] = [xxhash.xxh3_64_intdigest(stream[start:end]) for start, end in pairwise(bounds)]
        self._tokens.write(stream)
        self._index.write(records.tobytes())
        self._advance(int(records["bytes"].sum()))
        self._waiting, self._waiting_characters = [], 0

    def _write_long(self, chunks: Iterator[str]) -> None:
        length, byte_count, digest = 0, 0, xxhash.xxh3_64()

        def counted() -> Iterator[str]:
            nonlocal byte_count
            for chunk in chunks:
                size = len(chunk.encode())
                byte_count += size
                self._advance(size)
                yield chunk

        for ids in chain([np.array([self._tokenizer.start_id])], self._tokenizer.encode_stream(counted())):
            part = ids.astype(self._dtype).data
            length += len(ids)
            digest.update(part)
            self._tokens.write(part)
        self._index.write(np.array((length, byte_count, digest.intdigest()), RECORD).tobytes())
