"""Streams a source's documents through a tokenizer into token and index files, in bounded memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from attnlab.data.files import CHUNK, compression_of
from attnlab.data.folders import total_size
from attnlab.data.sources import Document, Source
from attnlab.data.tokenizers import SECTION, Tokenizer
from attnlab.progress import console

# An index has this for each document: its number of tokens, its size in UTF-8, and a hash of its tokens. The length
# and the hash include the start token.
RECORD = np.dtype([("length", "<i8"), ("bytes", "<i8"), ("hash", "<u8")])
_BATCH_DOCUMENTS = 10_000
_EXCERPT_CHARACTERS = 1024
_MAX_EXCERPTS = 256


def write_tokens(folder: Path, source: Source, tokenizer: Tokenizer, dtype: np.dtype) -> list[float]:
    """Writes `N.tokens` and `N.index` for each field N of the source, with a progress bar.

    Returns, for each field, the fraction of its bytes that the tokenizer loses, measured on a sample.
    """
    with _progress_bar(source) as advance, ExitStack() as stack:
        writers = []
        for field in range(len(source.fields)):
            tokens_file = stack.enter_context(open(folder / f"{field}.tokens", "wb"))
            index_file = stack.enter_context(open(folder / f"{field}.index", "wb"))
            writers.append(_Writer(tokens_file, index_file, tokenizer, dtype, advance))
        for row in source.rows():
            for writer, document in zip(writers, row, strict=True):
                writer.add(document)
        for writer in writers:
            writer.finish()
    return [writer.sample.lost_share(tokenizer) for writer in writers]


@contextmanager
def _progress_bar(source: Source) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar, and yields the function that advances it by a number of bytes."""
    progress = Progress(
        TextColumn("Tokenising {task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[megabytes]:,.0f} MB of text"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    # How much text a compressed file or a Hub data set holds is not known beforehand.
    size_is_known = all(
        isinstance(part, Path) and not compression_of(part) and source.format_of(part) != "parquet"
        for part in source.parts
    )
    task = progress.add_task(source.name, total=total_size(source.files) if size_is_known else None, megabytes=0)

    def advance(byte_count: int) -> None:
        megabytes = (progress.tasks[0].completed + byte_count) / 1e6
        progress.update(task, advance=byte_count, megabytes=megabytes)

    with progress:
        yield advance


class _Sample:
    """Excerpts that are spread evenly over a text of unknown length.

    The text is cut into numbered excerpts, and those whose number is a multiple of the stride are kept. Whenever there
    are too many, the stride doubles and every other one is dropped.
    """

    def __init__(self) -> None:
        self._excerpts: list[str] = []
        self._stride = 1
        self._excerpts_seen = 0

    def add(self, texts: list[str]) -> None:
        lengths = np.fromiter(map(len, texts), np.int64)
        excerpts_per_text = (lengths + _EXCERPT_CHARACTERS - 1) // _EXCERPT_CHARACTERS
        first_numbers = self._excerpts_seen + np.cumulative_sum(excerpts_per_text, include_initial=True)
        self._excerpts_seen = int(first_numbers[-1])
        while (number := len(self._excerpts) * self._stride) < self._excerpts_seen:
            index = np.searchsorted(first_numbers, number, side="right") - 1
            start = (number - first_numbers[index]) * _EXCERPT_CHARACTERS
            self._excerpts.append(texts[index][start : start + _EXCERPT_CHARACTERS])
            if len(self._excerpts) == _MAX_EXCERPTS:
                self._excerpts = self._excerpts[::2]
                self._stride *= 2

    def lost_share(self, tokenizer: Tokenizer) -> float:
        """The fraction of the excerpts' bytes that the tokenizer drops or changes."""
        fractions = [tokenizer.lost_share(text) for text in self._excerpts]
        sizes = [len(text.encode()) for text in self._excerpts]
        return float(np.average(fractions, weights=sizes))


class _Writer:
    """Writes the two files of one field. Short documents are encoded in batches, and long ones a section at a time."""

    def __init__(
        self,
        tokens_file: BinaryIO,
        index_file: BinaryIO,
        tokenizer: Tokenizer,
        dtype: np.dtype,
        advance: Callable[[int], None],
    ) -> None:
        self._tokens_file = tokens_file
        self._index_file = index_file
        self._tokenizer = tokenizer
        self._dtype = dtype
        self._advance = advance
        self._batch: list[str] = []
        self._batch_characters = 0
        self.sample = _Sample()

    def add(self, document: Document) -> None:
        if isinstance(document, str) and len(document) <= SECTION:
            self._batch.append(document)
            self._batch_characters += len(document)
            if self._batch_characters >= CHUNK or len(self._batch) >= _BATCH_DOCUMENTS:
                self._write_batch()
        else:
            self._write_batch()
            self._write_long(iter([document]) if isinstance(document, str) else document)

    def finish(self) -> None:
        """Writes the last batch, and waits until both files are on the disk."""
        self._write_batch()
        for file in (self._tokens_file, self._index_file):
            file.flush()
            os.fsync(file.fileno())

    def _write_batch(self) -> None:
        if not self._batch:
            return
        self.sample.add(self._batch)
        ids, lengths = self._tokenizer.encode_batch(self._batch)
        first_ids = np.cumsum(lengths) - lengths
        stream = np.insert(ids.astype(self._dtype), first_ids, self._tokenizer.start_id).data

        index = np.empty(len(lengths), RECORD)
        index["length"] = lengths + 1
        index["bytes"] = [len(text.encode()) for text in self._batch]
        offsets = [0, *np.cumsum(lengths + 1).tolist()]
        index["hash"] = [xxhash.xxh3_64_intdigest(stream[start:end]) for start, end in pairwise(offsets)]

        self._tokens_file.write(stream)
        self._index_file.write(index.tobytes())
        self._advance(int(index["bytes"].sum()))
        self._batch = []
        self._batch_characters = 0

    def _write_long(self, chunks: Iterator[str]) -> None:
        length = 0
        byte_count = 0
        digest = xxhash.xxh3_64()

        def measured_chunks() -> Iterator[str]:
            nonlocal byte_count
            for chunk in chunks:
                self.sample.add([chunk])
                size = len(chunk.encode())
                byte_count += size
                self._advance(size)
                yield chunk

        start_token = np.array([self._tokenizer.start_id])
        for ids in chain([start_token], self._tokenizer.encode_stream(measured_chunks())):
            stream = ids.astype(self._dtype).data
            length += len(ids)
            digest.update(stream)
            self._tokens_file.write(stream)
        record = np.array((length, byte_count, digest.intdigest()), RECORD)
        self._index_file.write(record.tobytes())
