"""A run folder: what it holds, and the model in it."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
from flax import nnx

from attnlab.data.tokenizers import Tokenizer, load_tokenizer
from attnlab.errors import InputError
from attnlab.models.build import abstract_model
from attnlab.models.config import Model
from attnlab.models.transformer import Transformer
from attnlab.storage import checkpoints
from attnlab.storage.descriptions import rebuild

FORMAT_VERSION = 1
WEIGHTS, OPTIMIZER = "weights", "optimizer"  # the items of a checkpoint


@dataclasses.dataclass
class Run:
    folder: Path

    def __post_init__(self) -> None:
        self.manifest_file = self.folder / "model.json"
        self.config_file = self.folder / "config.gin"
        self.metrics_file = self.folder / "metrics.jsonl"
        self.tensorboard = self.folder / "tensorboard"
        self.checkpoints = self.folder / "checkpoints"
        self.tokenizer_folder = self.folder / "tokenizer"
        self.profile = self.folder / "profile"

    def manifest(self) -> dict[str, Any]:
        if not self.manifest_file.is_file():
            reason = "it has no model.json" if self.folder.exists() else "it does not exist"
            raise InputError(f"{self.folder} is not a run folder: {reason}.")
        try:
            manifest = json.loads(self.manifest_file.read_bytes())
            version = manifest["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest_file} is damaged, or not attnlab's: {error!r}.") from error
        if version != FORMAT_VERSION:
            raise InputError(f"{self.folder} has format version {version}, and this attnlab reads {FORMAT_VERSION}.")
        return manifest

    def latest_step(self) -> int | None:
        return checkpoints.latest_step(self.checkpoints)

    def has_results(self) -> bool:
        """Whether there is anything to lose. A folder with files of our names and no manifest is refused."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file. Choose another --workdir.")
        if not self.manifest_file.exists():
            ours = (self.config_file, self.metrics_file, self.tensorboard, self.checkpoints, self.tokenizer_folder)
            if taken := [path.name for path in ours if path.exists()]:
                raise InputError(f"{self.folder} has a {taken[0]} and is no attnlab run. Choose another --workdir.")
            return False
        self.manifest()
        return self.latest_step() is not None or (self.metrics_file.exists() and self.metrics_file.stat().st_size > 0)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.folder}.") from None
        with lock:
            yield

    def write(self, manifest: dict[str, Any], config: str | None, tokenizer: Tokenizer) -> None:
        replace_text(self.manifest_file, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2) + "\n")
        if config is not None:
            replace_text(self.config_file, config)
        if self.latest_step() is None:
            tokenizer.save(self.tokenizer_folder)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(
            "bytes" if self.manifest()["tokenizer"]["name"] == "bytes" else str(self.tokenizer_folder)
        )

    def model_config(self) -> Model:
        return rebuild(self.manifest()["model"])

    def model(self, config: Model | None = None) -> Transformer:
        """The newest weights. `config` may differ from the stored one in anything that leaves them as they are."""
        stored = nnx.to_pure_dict(nnx.state(abstract_model(self.model_config())))
        structure, wanted = nnx.split(abstract_model(config or self.model_config()))
        if nnx.to_pure_dict(wanted) != stored:
            raise InputError(f"Those settings need other weights than {self.folder} has.")
        if (step := self.latest_step()) is None:
            raise InputError(f"{self.folder} has no checkpoint yet.")
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        return nnx.merge(structure, checkpoints.restore(self.checkpoints, step, WEIGHTS, stored, here))


def load(folder: str | os.PathLike) -> tuple[Transformer, Tokenizer]:
    """The Flax model of a run's newest checkpoint, and its tokenizer."""
    run = Run(Path(folder).expanduser())
    return run.model(), run.tokenizer()


def replace_text(path: Path, text: str) -> None:
    """A kill leaves the old text or the new, never a part."""
    temporary = path.with_name(f".{path.name}.partial")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)
