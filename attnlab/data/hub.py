"""Streams a split of a data set from the Hugging Face Hub.

The Hub's libraries are slow to import, so each function imports them when it is called.
"""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

from attnlab.data.columns import Fields, Row
from attnlab.data.locations import at_revision, silenced, split_revision
from attnlab.errors import InputError, cause_of

_BATCH_ROWS = 64  # Few rows are read at a time, since each may be a book.
_NEEDS_ROW_COUNT = re.compile(r"%|[\[:]-")  # This finds a slice that is in percent, or that counts from the end.


class HubSplit(NamedTuple):
    """One split of a data set on the Hub."""

    name: str  # owner/name, or owner/name@revision.
    subset: str | None
    split: str  # As `datasets` writes it: "train", "train+test" or "train[:10%]".

    def rows(self, fields: Fields) -> Iterator[Row]:
        """Streams the split's rows. Only the shards that hold them are fetched, as they are needed."""
        import datasets

        repository, commit = split_revision(pinned(self.name))
        with _reporting_failure(self.name, f"split '{self.split}' of a data set"), _without_progress_bars():
            streams = datasets.load_dataset(repository, self.subset, revision=commit, streaming=True)
            terms = list(streams) if self.split == "all" else [term.strip() for term in self.split.split("+")]
            for term in terms:
                yield from self._rows_of_slice(streams, term, fields)

    def _rows_of_slice(self, streams: Any, term: str, fields: Fields) -> Iterator[Row]:
        """The rows of one term of a sum of splits, such as "train[:10%]". `datasets` cannot slice when it streams."""
        import datasets

        from attnlab.data.tables import text_rows

        # Counting a split's rows may mean reading them all, so a huge count stands in wherever that gives the same.
        row_counts = dict.fromkeys(streams, sys.maxsize)
        split, _, _ = term.partition("[")
        if split in streams and _NEEDS_ROW_COUNT.search(term):
            row_counts[split] = _row_count(streams[split], split)
        [bounds] = datasets.ReadInstruction.from_spec(term).to_absolute(row_counts)
        tables = streams[bounds.splitname].with_format("arrow").iter(_BATCH_ROWS)
        return islice(text_rows(self.name, tables, fields), bounds.from_, bounds.to)


@functools.cache
def pinned(name: str) -> str:
    """The data set's name as owner/name@commit.

    Without a network, the commit is the one that was last seen. The answer is cached, so that it cannot change while
    this process runs.
    """
    import huggingface_hub

    repository, revision = split_revision(name)
    with _reporting_failure(name, "data set"):
        commit = huggingface_hub.resolve_revision(repository, repo_type="dataset", revision=revision).resolved
    return at_revision(name, commit)


def _row_count(stream: Any, split: str) -> int:
    """The number of rows that the data set's card declares for a split. If it declares none, the rows are counted."""
    declared = (stream.info.splits or {}).get(split)
    if declared and declared.num_examples:
        return declared.num_examples
    return sum(len(table) for table in stream.with_format("arrow").iter(_BATCH_ROWS))


@contextmanager
def _reporting_failure(name: str, wanted: str) -> Iterator[None]:
    """Turns any failure of the Hub's libraries into an `InputError`. `wanted` says in words what `name` should be."""
    try:
        with silenced("datasets", "huggingface_hub"):
            yield
    except InputError:
        raise
    except Exception as error:  # The Hub's client, its HTTP library and each file format raise their own kinds.
        raise InputError(
            f"The path {name} does not exist, and the Hub gave no {wanted} of that name: "
            f"{cause_of(error)}. Check the name, Data.subset, Data.split and the network."
        ) from error


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hides the libraries' progress bars. Tokenising shows its own, which keeps pace with the download."""
    import datasets
    import huggingface_hub

    with ExitStack() as restore:
        for library in (datasets.utils, huggingface_hub.utils):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                restore.callback(library.enable_progress_bars)
        yield
