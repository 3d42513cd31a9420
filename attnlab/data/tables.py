"""Reads the text columns of Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from attnlab.data.columns import Fields, Row, find_columns, not_text
from attnlab.data.files import CHUNK, reading
from attnlab.errors import InputError, cause_of

_MAX_BATCH_ROWS = 1000


def read_parquet(path: Path, fields: Fields) -> Iterator[Row]:
    with reading(path), path.open("rb") as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False)
            columns = find_columns(path, _flattened(file.schema_arrow.empty_table()).column_names, fields)
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                batch_size = _rows_per_batch(group.num_rows, group.total_byte_size)
                batches = file.iter_batches(batch_size, row_groups=[index], columns=columns, use_threads=False)
                yield from text_rows(path, map(pa.table, batches), fields)
        except pa.ArrowException as error:
            raise InputError(f"Cannot read {path} as Parquet: {cause_of(error)}. Check that it is whole.") from error


def read_arrow(path: Path, fields: Fields) -> Iterator[Row]:
    """Reads a file in Arrow's streaming format, which `save_to_disk` writes."""
    with reading(path), path.open("rb") as stream:
        try:
            for batch in pa.ipc.open_stream(stream):
                parts = pa.table(batch).to_batches(_rows_per_batch(batch.num_rows, batch.nbytes))
                yield from text_rows(path, map(pa.table, parts), fields)
        except pa.ArrowException as error:
            raise InputError(
                f"Cannot read {path} as an Arrow stream: {cause_of(error)}. Check that it is whole."
            ) from error


def text_rows(where: Path | str, tables: Iterable[pa.Table], fields: Fields) -> Iterator[Row]:
    """The wanted columns of each row of these tables. An error names their source as `where`."""
    for table in map(_flattened, tables):
        columns = [table[name].to_pylist() for name in find_columns(where, table.column_names, fields)]
        for setting, column in zip(fields, columns, strict=True):
            for kind in set(map(type, column)) - {str, type(None)}:
                raise not_text(where, setting, fields[setting], kind)
        yield from zip(*columns, strict=True)


def _rows_per_batch(rows: int, byte_count: int) -> int:
    """How many rows hold about `CHUNK` bytes, if these `rows` hold `byte_count` in all."""
    return min(rows * CHUNK // max(byte_count, 1) + 1, _MAX_BATCH_ROWS)


def _flattened(table: pa.Table) -> pa.Table:
    """The table with each nested field as a column of its own, such as "translation.en"."""
    while any(pa.types.is_struct(column_type) for column_type in table.schema.types):
        table = table.flatten()
    return table
