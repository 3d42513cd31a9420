"""The flags that several commands share."""

from pathlib import Path

import pytest

from attnlab.cli.flags import default_workdir
from attnlab.cli.main import parser


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("books/", "books"),
        ("emma.txt", "emma"),
        ("shards/**/*.jsonl.zst", "shards"),
        ("data/train-*.parquet", "train"),
        ("data/part_[0-4]?.csv", "part"),
        ("*.txt", "here"),
    ],
)
def test_the_default_workdir_is_named_after_the_data_without_wildcards(data, name, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    options = parser().parse_args(["train", "--config=configs/quickstart.gin", f"--data={data}"])
    assert default_workdir(options) == Path(f"runs/quickstart-{name}")
