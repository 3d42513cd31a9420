"""Streams a split of a data set from the Hugging Face Hub. Its libraries are slow to import, so that is done late."""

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

_BATCH_ROWS = 64  # few, since a row may be a book
_NEEDS_ROW_COUNT = re.compile(r"%|[\[:]-")  # a slice in percent, or one that counts from the end


class HubSplit(NamedTuple):
    name: str  # owner/name, or owner/name@revision
    subset: str | None
    split: str  # as `datasets` writes it: "train", "train+test" or "train[:10%]"

    def rows(self, fields: Fields) -> Iterator[Row]:
        """Only the shards that hold these rows are fetched, as the rows are needed."""
        import datasets

        from attnlab.data.tables import select

        repository, commit = split_revision(pinned(self.name))
        with _asking(self.name, f"split '{self.split}' of a data set"), _without_progress_bars():
            streams = datasets.load_dataset(repository, self.subset, revision=commit, streaming=True)
            for spec in streams if self.split == "all" else map(str.strip, self.split.split("+")):
                counts = dict.fromkeys(streams, sys.maxsize)
                if (name := spec.partition("[")[0]) in streams and _NEEDS_ROW_COUNT.search(spec):
                    counts[name] = _row_count(streams[name], name)
                [bounds] = datasets.ReadInstruction.from_spec(spec).to_absolute(counts)
                tables = streams[bounds.splitname].with_format("arrow").iter(_BATCH_ROWS)
                yield from islice(select(self.name, tables, fields), bounds.from_, bounds.to)


@functools.cache
def pinned(name: str) -> str:
    """owner/name@commit. Without a network, it is the commit that was last seen. A process asks only once."""
    import huggingface_hub

    repository, revision = split_revision(name)
    with _asking(name, "data set"):
        commit = huggingface_hub.resolve_revision(repository, repo_type="dataset", revision=revision).resolved
    return at_revision(name, commit)


def _row_count(stream: Any, split: str) -> int:
    """From the data set's card. If that does not say, the rows are counted."""
    declared = (stream.info.splits or {}).get(split)
    return (declared and declared.num_examples) or sum(map(len, stream.with_format("arrow").iter(_BATCH_ROWS)))


@contextmanager
def _asking(name: str, wanted: str) -> Iterator[None]:
    try:
        with silenced("datasets", "huggingface_hub"):
            yield
    except InputError:
        raise
    except Exception as error:  # the Hub's client, its HTTP library and each file format have their own kinds
        raise InputError(
            f"The path {name} does not exist, and the Hub gave no {wanted} of that name: "
            f"{cause_of(error)}. Check the name, Data.subset, Data.split and the network."
        ) from error


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Tokenising shows its own, which follows the download."""
    import datasets
    import huggingface_hub

    with ExitStack() as restore:
        for library in (datasets.utils, huggingface_hub.utils):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                restore.callback(library.enable_progress_bars)
        yield
