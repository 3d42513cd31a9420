"""Processor time and peak memory to tokenise and split large inputs, and to open them again, in a fresh process.

python -m benchmarks.tokenising [--tokenizer=openai-community/gpt2] [--scale=0.1] [--only=document]
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from attnlab.data.files import standard_library_files
from attnlab.reports.tables import Table

INPUTS = {  # the count of documents, and the characters in each
    "corpus.jsonl": (200_000, 10_000),
    "books.csv": (1000, 2_000_000),
    "books.parquet": (1000, 2_000_000),
    "document.txt": (1, 200_000_000),
    "document.jsonl": (1, 200_000_000),
    "document.csv": (1, 200_000_000),
    "tiny.jsonl": (1_000_000, 40),
}
# The child reads its own peak memory. The figure that the system reports for a child starts at its parent's peak.
_LOAD = """
import re, sys
from attnlab.data import corpus, sources, tokenizers
corpus.load_splits(sources.Data(sys.argv[1]), tokenizers.load_tokenizer(sys.argv[2]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def documents(count: int, size: int) -> Iterator[str]:
    """`count` documents of about `size` characters, cut from repeats of Python's standard library."""
    text = "".join(path.read_text(encoding="utf-8") for path in standard_library_files()[:300])
    # Each round of the text has its number on every line, so that no long passage occurs twice.
    rounds = (text.replace("\n", f" {number}\n") for number in itertools.count())
    unread = ""
    start = 0
    for index in range(count):
        if len(unread) - start < size:
            unread = unread[start:] + "".join(itertools.islice(rounds, size // len(text) + 1))
            start = 0
        yield f"{index} {unread[start : start + size]}"
        start += size


def write(path: Path, texts: Iterable[str]) -> None:
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            for group in itertools.batched(texts, 50):
                writer.write_table(pa.table({"text": group}))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([text] for text in itertools.chain(["text"], texts))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
        else:
            file.writelines(texts)


def load(path: Path, tokenizer: str) -> tuple[float, int]:
    """Opens an input in a fresh process. Gives the CPU seconds, which other work disturbs little, and peak MB."""
    before = os.times()
    environment = os.environ | {"ATTNLAB_CACHE": str(path.parent / "cache")}
    peak = subprocess.check_output([sys.executable, "-c", _LOAD, str(path), tokenizer], env=environment)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, int(peak) // 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--scale", type=float, default=1, help="of each input's size")
    parser.add_argument("--only", default="", metavar="TEXT", help="the inputs whose names hold this")
    options = parser.parse_args()

    rows = []
    for name, (count, size) in INPUTS.items():
        if options.only not in name:
            continue
        if count == 1:
            size = int(size * options.scale)
        else:
            count = int(count * options.scale)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, name)
            write(path, documents(count, size))
            time.sleep(2)  # a file that is newer is hashed at every start
            first_seconds, peak_mb = load(path, options.tokenizer)
            second_seconds, _ = load(path, options.tokenizer)
        rows.append([name, count, count * size // 10**6, first_seconds, peak_mb, second_seconds])
    header = ["input", "documents", "MB", "first start, s", "peak, MB", "second, s"]
    print(Table(options.tokenizer, header, rows).text())


if __name__ == "__main__":
    main()
