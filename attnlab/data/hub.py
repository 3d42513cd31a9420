"""Reads a data set from the Hugging Face Hub. Importing this imports `datasets`, which is slow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import datasets
import huggingface_hub

from attnlab.data.locations import cause_of, silenced
from attnlab.data.tables import Fields, Row, select
from attnlab.errors import InputError

_BATCH_ROWS = 64  # few, since a row may be a book


def read_hub(name: str, subset: str | None, split: str, fields: Fields) -> Iterator[Row]:
    try:
        with _quiet():
            dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the Hub's client, its HTTP library and each file format have their own kinds
        raise InputError(
            f"The path {name} does not exist, and the Hub gave no split '{split}' of a data set of that name: "
            f"{cause_of(error)}. Check the name, Data.subset, Data.split and the network."
        ) from error
    yield from select(name, dataset.with_format("arrow").iter(_BATCH_ROWS), fields)


@contextmanager
def _quiet() -> Iterator[None]:
    with silenced("datasets", "huggingface_hub"), ExitStack() as restore:
        for library in (datasets.utils, huggingface_hub.utils):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                restore.callback(library.enable_progress_bars)
        yield
