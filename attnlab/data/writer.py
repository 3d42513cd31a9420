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

from attnlab.data.files import CHUNK, compression_of
from attnlab.data.sources import Document, Source
from attnlab.data.tokenizers import SECTION, Tokenizer
from attnlab.progress import console

RECORD = np.dtype([("length", "<i8"), ("bytes", "<i8"), ("hash", "<u8")])  # length and hash include the start token
_BATCH_DOCUMENTS = 10_000
_EXCERPT_CHARACTERS = 1024
_MOST_EXCERPTS = 256


def write_tokens(folder: Path, source: Source, tokenizer: Tokenizer, dtype: np.dtype) -> list[float]:
    """Writes `N.tokens` and `N.index` for each field of the source, with a progress bar.

    Gives, for each field, the share of a sample of its bytes that the tokenizer loses.
    """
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
    sized = all(
        isinstance(part, Path) and not compression_of(part) and source.format_of(part) != "parquet"
        for part in source.parts
    )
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
    return [writer.sample.lost_share(tokenizer) for writer in writers]


class _Sample:
    """Excerpts that are spread evenly over a text of unknown length."""

    def __init__(self) -> None:
        self._excerpts: list[str] = []
        self._stride = 1  # every excerpt of the text is numbered, and the multiples of this are kept
        self._count = 0

    def add(self, texts: list[str]) -> None:
        counts = -(-np.fromiter(map(len, texts), np.int64) // _EXCERPT_CHARACTERS)
        firsts = np.cumulative_sum(counts, include_initial=True) + self._count
        while (number := len(self._excerpts) * self._stride) < firsts[-1]:
            index = np.searchsorted(firsts, number, side="right") - 1
            start = (number - firsts[index]) * _EXCERPT_CHARACTERS
            self._excerpts.append(texts[index][start : start + _EXCERPT_CHARACTERS])
            if len(self._excerpts) == _MOST_EXCERPTS:
                self._excerpts = self._excerpts[::2]
                self._stride *= 2
        self._count = firsts[-1]

    def lost_share(self, tokenizer: Tokenizer) -> float:
        shares = [tokenizer.lost_share(text) for text in self._excerpts]
        return float(np.average(shares, weights=[len(text.encode()) for text in self._excerpts]))


class _Writer:
    """Encodes short documents many at a time, and long ones a part at a time."""

    def __init__(
        self, tokens: BinaryIO, index: BinaryIO, tokenizer: Tokenizer, dtype: np.dtype, advance: Callable[[int], None]
    ) -> None:
        self._tokens, self._index = tokens, index
        self._tokenizer, self._dtype, self._advance = tokenizer, dtype, advance
        self._waiting: list[str] = []
        self._waiting_characters = 0
        self.sample = _Sample()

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
        self.sample.add(self._waiting)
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
                self.sample.add([chunk])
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
