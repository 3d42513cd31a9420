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
import numpy as np
import xxhash
from etils import epath

from attnlab.data.locations import is_hub_name
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError, cause_of, suggest
from attnlab.models.config import Model
from attnlab.models.transformer import Transformer
from attnlab.models.weights import Weights, by_path, joined, weight_shapes, without
from attnlab.sharding import hosts
from attnlab.storage import checkpoints, user_code
from attnlab.storage.checkpoints import Items
from attnlab.storage.descriptions import parameters, rebuild, users_classes
from attnlab.storage.hugging_face.pretrained import CONFIG, Pretrained
from attnlab.storage.migrations import FORMAT_VERSION, migrated
from attnlab.storage.stored import StoredModel

WEIGHTS, OPTIMIZER = "weights", "optimizer"  # the items of a checkpoint

# What model.json records of the model that a run started from. `training.start.read_start` lists the keys.
type StartRecord = dict[str, Any]


@dataclasses.dataclass
class Run(StoredModel):
    folder: Path
    step: int | None = None  # of the weights. None: the newest that is sound, which reading them settles
    checkpoint_folder: str | None = None  # of a run that is yet to start. Later, model.json tells

    def __post_init__(self) -> None:
        self.name = str(self.folder)
        self.manifest_file = self.folder / "model.json"
        self.config_file = self.folder / "config.gin"
        self.metrics_file = self.folder / "metrics.jsonl"
        self.tensorboard = self.folder / "tensorboard"
        self.tokenizer_folder = self.folder / "tokenizer"
        self.profile = self.folder / "profile"

    @classmethod
    def at(cls, folder: str | os.PathLike, checkpoint_folder: str | None = None) -> "Run":
        return cls(Path(folder).expanduser(), checkpoint_folder=checkpoint_folder)

    def manifest(self) -> dict[str, Any]:
        if not self.manifest_file.is_file():
            reason = (
                f"it has no model.json, nor the {CONFIG} of a pretrained model"
                if self.folder.exists()
                else "it does not exist"
            )
            raise InputError(f"{self.folder} is not a run folder: {reason}.")
        try:
            manifest = json.loads(self.manifest_file.read_bytes())
            if (version := manifest["format_version"]) in range(1, FORMAT_VERSION + 1):
                return migrated(manifest)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest_file} is damaged, or not attnlab's: {error!r}.") from error
        raise InputError(
            f"{self.folder} has format version {version}, and this attnlab reads up to {FORMAT_VERSION}. Upgrade it."
        )

    @property
    def checkpoints(self) -> epath.Path:
        elsewhere = self.checkpoint_folder
        if elsewhere is None and self.manifest_file.exists():
            elsewhere = self.manifest()["training"]["checkpoint_folder"]
        return epath.Path(elsewhere or self.folder.resolve() / "checkpoints")

    def owner_of_checkpoints(self) -> dict[str, Any] | None:
        """A folder outside the run's has a copy of model.json, so that no other run takes it over."""
        if self.checkpoint_folder is None:
            return None
        latest, copy = self.latest_step(), self.checkpoints / self.manifest_file.name
        # In a bucket, orbax deletes any folder that it finds there, as a save that was cut short.
        if not copy.exists() and any(not path.name.startswith(".") for path in self.checkpoints.glob("*")):
            raise InputError(f"{self.checkpoints} holds files that are not attnlab's. Choose an empty folder.")
        return None if latest is None else migrated(json.loads(copy.read_bytes()))

    def begun(self) -> dict[str, Any] | None:
        """The manifest of the run that training here would continue, if there is one."""
        return self.manifest() if self.has_results() else self.owner_of_checkpoints()

    def start_record(self) -> StartRecord | None:
        """The record of the base that a resumed run keeps. None without a checkpoint, as training then starts anew."""
        return begun["start"] if (begun := self.begun()) and self.latest_step() is not None else None

    def saved_steps(self) -> list[int]:
        return checkpoints.saved_steps(self.checkpoints)

    def latest_step(self) -> int | None:
        return max(self.saved_steps(), default=None)

    def restore(self, like: Items, up_to: int) -> tuple[int, Items]:
        """The newest sound checkpoint up to that step."""
        earlier = [step for step in self.saved_steps() if step < up_to]
        return checkpoints.restore(self.checkpoints, [up_to] if self.step else [up_to, *earlier], like)

    def has_results(self) -> bool:
        """Whether there is anything to lose. A folder with files of our names and no manifest is refused."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file. Choose another --workdir.")
        if not self.manifest_file.exists():
            ours = (
                self.config_file,
                self.metrics_file,
                self.tensorboard,
                self.folder / "checkpoints",
                self.tokenizer_folder,
            )
            if taken := [path.name for path in ours if path.exists()]:
                raise InputError(f"{self.folder} has a {taken[0]} and is no attnlab run. Choose another --workdir.")
            return False
        self.manifest()
        return self.latest_step() is not None or (self.metrics_file.exists() and self.metrics_file.stat().st_size > 0)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """All writing is done under this."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / ".lock", blocking=False):
                yield
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.folder}.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write in {self.folder}: {cause_of(error)}. What it holds is safe. Mend that and repeat the "
                "command, or choose another --workdir."
            ) from error

    def write(self, manifest: dict[str, Any], config: str | None, tokenizer: Tokenizer) -> None:
        self.write_manifest(manifest, config)
        if tokenizer.name != "bytes" and not (self.latest_step() and self.tokenizer_folder.exists()):
            tokenizer.save(self.tokenizer_folder)

    def write_manifest(self, manifest: dict[str, Any], config: str | None) -> None:
        replace_text(self.manifest_file, json.dumps({"format_version": FORMAT_VERSION} | manifest, indent=2) + "\n")
        if self.checkpoint_folder is not None:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            replace_text(self.checkpoints / self.manifest_file.name, self.manifest_file.read_text(encoding="utf-8"))
        if config is not None:
            replace_text(self.config_file, config)

    def tokenizer_name(self) -> str:
        return "bytes" if self.manifest()["tokenizer"]["name"] == "bytes" else str(self.tokenizer_folder.resolve())

    def model_config(self) -> Model:
        manifest = self.manifest()
        config = rebuild(manifest["model"])
        user_code.require_unchanged(manifest["sources"], users_classes(config), self.name)
        return config

    def revision(self) -> int:
        if (step := self.step or self.latest_step()) is None:
            raise InputError(f"{self.folder} has no checkpoint yet.")
        return step

    def weights(self) -> Weights:
        step, config = self.revision(), self.model_config()
        frozen = self.frozen_weights(self.manifest()["start"]) if config.lora else {}
        self.step, items = self.restore({WEIGHTS: _on_host(without(weight_shapes(config), by_path(frozen)))}, step)
        return joined(frozen, items[WEIGHTS])

    def frozen_weights(self, start: StartRecord) -> Weights:
        """A LoRA run's checkpoints hold only what it trains. The rest is in its copy of its base, or in the base."""
        if checkpoints.saved_steps(copy := self._base_copy(start)):
            like = {WEIGHTS: _on_host(weight_shapes(rebuild(start["model"])))}
            return checkpoints.restore(copy, [0], like)[1][WEIGHTS]
        advice = "If it has moved, repeat the training command with the new --model, and the run will record that."
        try:
            base = open_model(start["name"], start["revision"])
            weights = base.weights()
        except InputError as error:
            raise InputError(f"{self.name} holds only adapters, and needs {start['name']}. {error} {advice}") from error
        if fingerprint(weights) != start["fingerprint"]:
            raise InputError(f"{self.name} holds adapters for {start['name']}, whose weights have since changed.")
        return base.merged(weights)

    def keep_base(self, start: StartRecord, frozen: Weights) -> None:
        """Copies a base that is a run, since training that run further prunes its checkpoints. All hosts call it."""
        is_run = isinstance(start["revision"], int)
        if is_run and hosts.on_any(not checkpoints.saved_steps(self._base_copy(start))):
            with checkpoints.Saver(self._base_copy(start), keep=1) as saver:
                saver.save(0, {WEIGHTS: frozen})

    def _base_copy(self, start: StartRecord) -> epath.Path:
        """It lies beside the checkpoints, since orbax owns their folder."""
        return self.checkpoints.parent / f"{self.checkpoints.name}-base-{start['fingerprint'][:12]}"


def _on_host(shapes: Weights) -> Weights:
    """Shapes without a sharding are restored as NumPy arrays."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)


def open_model(name: str | os.PathLike, revision: Any = None) -> StoredModel:
    """A run folder, a folder that transformers wrote, or a model on the Hub."""
    folder = Path(name).expanduser()
    if isinstance(name, str) and is_hub_name(name):
        return Pretrained(name, on_hub=True, revision=revision)
    run = Run(folder, revision)
    return Pretrained(str(folder.resolve())) if (folder / CONFIG).is_file() and not run.manifest_file.exists() else run


def load(name: str | os.PathLike, **changes: Any) -> tuple[Transformer, Tokenizer]:
    """The Flax model and the tokenizer of whatever `open_model` takes.

    `changes` are fields of `Model` that leave the weights as they are, such as attention=Window(256).
    """
    for key in changes.keys() - parameters(Model).keys():
        raise InputError(f"Model has no setting {key}. {suggest(key, parameters(Model))}")
    stored = open_model(name)
    return stored.model(dataclasses.replace(stored.model_config(), **changes)), stored.tokenizer()


def fingerprint(weights: Weights) -> str:
    digest = xxhash.xxh3_128()
    for each in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(each).data)
    return digest.hexdigest()


def replace_text(path: Path | epath.Path, text: str) -> None:
    """A kill leaves the old text or the new, never a part."""
    temporary = path.with_name(f".{path.name}.partial")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)
