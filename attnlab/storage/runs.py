"""A run folder: the files that training writes there, and the model that they hold."""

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

# The items of a checkpoint.
WEIGHTS = "weights"
OPTIMIZER = "optimizer"

# What model.json records of the model that a run started from. `training.base.read_base` lists the keys.
type StartRecord = dict[str, Any]


@dataclasses.dataclass
class Run(StoredModel):
    """The folder of one training run, which need not exist yet. Its manifest, model.json, describes the run."""

    folder: Path
    pinned_step: int | None = None  # The step whose weights are wanted. None is the newest that is not damaged.
    checkpoint_folder: str | None = None  # Training's setting of that name. With None, model.json tells.

    def __post_init__(self) -> None:
        self._step_read: int | None = None  # The step whose checkpoint `weights` has read.
        self._checkpoint_folders: dict[bytes, str | None] = {}  # What model.json says, by the file's content.
        self.name = str(self.folder)
        self.manifest_file = self.folder / "model.json"
        self.config_file = self.folder / "config.gin"
        self.metrics_file = self.folder / "metrics.jsonl"
        self.tensorboard = self.folder / "tensorboard"
        self.tokenizer_folder = self.folder / "tokenizer"
        self.profile = self.folder / "profile"

    @classmethod
    def at(cls, folder: str | os.PathLike, checkpoint_folder: str | None = None) -> "Run":
        """The run in a folder as the user typed it, which may begin with a tilde."""
        return cls(Path(folder).expanduser(), checkpoint_folder=checkpoint_folder)

    def manifest(self) -> dict[str, Any]:
        """The contents of model.json, migrated to the current format."""
        if not self.folder.exists():
            raise InputError(f"{self.folder} is not a run folder: it does not exist.")
        if not self.manifest_file.is_file():
            raise InputError(
                f"{self.folder} is not a run folder: it has no model.json, nor the {CONFIG} of a pretrained model."
            )
        try:
            manifest = json.loads(self.manifest_file.read_bytes())
            version = manifest["format_version"]
            if version in range(1, FORMAT_VERSION + 1):
                return migrated(manifest)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest_file} is damaged, or not attnlab's: {error!r}.") from error
        raise InputError(
            f"{self.folder} has format version {version}, and this attnlab reads up to {FORMAT_VERSION}. Upgrade it."
        )

    @property
    def checkpoints(self) -> epath.Path:
        """The folder of the checkpoints. It lies in the run's, unless `Training.checkpoint_folder` names another."""
        elsewhere = self.checkpoint_folder or self._recorded_checkpoint_folder()
        return epath.Path(elsewhere or self.folder.resolve() / "checkpoints")

    def _recorded_checkpoint_folder(self) -> str | None:
        """The manifest is parsed again only when it has changed, as it does when the leading host starts a run."""
        if not self.manifest_file.is_file():
            return None
        content = self.manifest_file.read_bytes()
        if content not in self._checkpoint_folders:
            self._checkpoint_folders[content] = self.manifest()["training"]["checkpoint_folder"]
        return self._checkpoint_folders[content]

    def owner_of_checkpoints(self) -> dict[str, Any] | None:
        """The manifest of the run whose checkpoints are in `checkpoint_folder`, or None if there are none there.

        Such a folder has its own copy of model.json, so that no other run takes it over.
        """
        if self.checkpoint_folder is None:
            return None
        has_checkpoint = self.latest_step() is not None
        manifest_copy = self.checkpoints / self.manifest_file.name
        # In a bucket, orbax would take any other folder there for a save that was cut short, and delete it.
        if not manifest_copy.exists() and any(not path.name.startswith(".") for path in self.checkpoints.glob("*")):
            raise InputError(f"{self.checkpoints} holds files that are not attnlab's. Choose an empty folder.")
        return migrated(json.loads(manifest_copy.read_bytes())) if has_checkpoint else None

    def begun(self) -> dict[str, Any] | None:
        """The manifest of the run that training here would continue, if there is one."""
        return self.manifest() if self.has_results() else self.owner_of_checkpoints()

    def start_record(self) -> StartRecord | None:
        """The record of the base that a resumed run keeps. Without a checkpoint it is None, as training starts anew."""
        manifest = self.begun()
        if not manifest or self.latest_step() is None:
            return None
        return manifest["start"]

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        return checkpoints.saved_steps(self.checkpoints)

    def latest_step(self) -> int | None:
        return max(self.saved_steps(), default=None)

    def restore(self, like: Items, up_to: int) -> tuple[int, Items]:
        """Restores the checkpoint of step `up_to` or, if it is damaged, the newest earlier one that is not.

        Returns its step and its items. `like` is as in `checkpoints.restore`.
        """
        earlier_steps = [step for step in self.saved_steps() if step < up_to]
        return checkpoints.restore(self.checkpoints, [up_to, *earlier_steps], like)

    def newest_sound_step(self) -> int:
        """The newest step whose weights are not damaged. Only their checksum tells, so this reads all the weights."""
        reader = Run(self.folder, checkpoint_folder=self.checkpoint_folder)
        reader.weights()
        return reader.revision()

    def has_results(self) -> bool:
        """Whether the folder has a checkpoint or logged metrics, which starting anew would lose.

        A folder that has no manifest, but has files that training would overwrite, is refused.
        """
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file. Choose another --workdir.")
        if not self.manifest_file.exists():
            written_by_training = (
                self.config_file,
                self.metrics_file,
                self.tensorboard,
                self.folder / "checkpoints",
                self.tokenizer_folder,
            )
            for path in written_by_training:
                if path.exists():
                    raise InputError(
                        f"{self.folder} has a {path.name} and is no attnlab run. Choose another --workdir."
                    )
            return False
        self.manifest()  # This raises if the manifest is damaged, or of a later format.
        has_metrics = self.metrics_file.exists() and self.metrics_file.stat().st_size > 0
        return self.latest_step() is not None or has_metrics

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and holds its lock, so that no other process trains there. Write only under it."""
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
        """Writes model.json, config.gin and the tokenizer. A resumed run keeps the tokenizer that it has."""
        self.write_manifest(manifest, config)
        if tokenizer.name == "bytes":
            return
        if not self.latest_step() or not self.tokenizer_folder.exists():
            tokenizer.save(self.tokenizer_folder)

    def write_manifest(self, manifest: dict[str, Any], config: str | None) -> None:
        """Writes model.json, with its copy beside any checkpoints elsewhere, and config.gin if `config` is given."""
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
        """The step of the weights: the pinned one, or else the one that `weights` has read, or else the newest."""
        step = self.pinned_step or self._step_read or self.latest_step()
        if step is None:
            raise InputError(f"{self.folder} has no checkpoint yet.")
        return step

    def weights(self) -> Weights:
        """Reads the weights of the pinned step, or else those of the newest checkpoint that is not damaged.

        A later call reads the same step again, even if the run has been trained further meanwhile.
        """
        step = self.revision()
        config = self.model_config()
        frozen = self.frozen_weights(self.manifest()["start"]) if config.lora else {}
        trained_shapes = without(weight_shapes(config), by_path(frozen))
        is_settled = bool(self.pinned_step or self._step_read)
        earlier_steps = [] if is_settled else [each for each in self.saved_steps() if each < step]
        self._step_read, trained = _read_weights(self.checkpoints, [step, *earlier_steps], trained_shapes)
        return joined(frozen, trained)

    def frozen_weights(self, start: StartRecord) -> Weights:
        """The weights that a LoRA run does not train, and that its checkpoints therefore do not hold.

        They come from the run's copy of its base if it has one, and otherwise from the base that `start` records.
        """
        base_copy = self._base_copy(start)
        if checkpoints.saved_steps(base_copy):
            _, weights = _read_weights(base_copy, [0], weight_shapes(rebuild(start["model"])))
            return weights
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
        """Copies the base's weights if it is a run, since training it further would prune its checkpoints.

        Every host must call this.
        """
        base_is_run = isinstance(start["revision"], int)
        if base_is_run and hosts.on_any(not checkpoints.saved_steps(self._base_copy(start))):
            with checkpoints.Saver(self._base_copy(start), keep=1) as saver:
                saver.save(0, {WEIGHTS: frozen})

    def _base_copy(self, start: StartRecord) -> epath.Path:
        """The folder for the copy of the base. It lies beside the checkpoints' folder, which orbax manages."""
        return self.checkpoints.parent / f"{self.checkpoints.name}-base-{start['fingerprint'][:12]}"


def _read_weights(folder: epath.Path, steps: list[int], shapes: Weights) -> tuple[int, Weights]:
    """The first of `steps` whose checkpoint is not damaged, and its weights as NumPy arrays."""
    without_shardings = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    step, items = checkpoints.restore(folder, steps, {WEIGHTS: without_shardings})
    return step, items[WEIGHTS]


def open_model(name: str | os.PathLike, revision: Any = None) -> StoredModel:
    """Opens a run folder, a folder that transformers wrote, or a model on the Hub. It reads no weights yet.

    `revision` is a run's step or a Hub model's commit, as `StoredModel.revision` gave it.
    """
    if isinstance(name, str) and is_hub_name(name):
        return Pretrained(name, on_hub=True, revision=revision)
    folder = Path(name).expanduser()
    run = Run(folder, pinned_step=revision)
    if (folder / CONFIG).is_file() and not run.manifest_file.exists():
        return Pretrained(str(folder.resolve()))
    return run


def load(name: str | os.PathLike, **changes: Any) -> tuple[Transformer, Tokenizer]:
    """Loads the Flax model and the tokenizer of a run folder, a folder that transformers wrote, or a model on the Hub.

    `changes` are fields of `Model` that leave the weights as they are, such as `attention=Window(256)`.
    """
    for key in changes.keys() - parameters(Model).keys():
        raise InputError(f"Model has no setting {key}. {suggest(key, parameters(Model))}")
    stored = open_model(name)
    config = dataclasses.replace(stored.model_config(), **changes)
    return stored.model(config), stored.tokenizer()


def fingerprint(weights: Weights) -> str:
    """A hash of the weights' bytes, by which a run recognises its base wherever that has moved."""
    digest = xxhash.xxh3_128()
    for each in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(each).data)
    return digest.hexdigest()


def replace_text(path: Path | epath.Path, text: str) -> None:
    """Writes a text file atomically. If the process is killed, the file has the old text or the new, never a part."""
    temporary = path.with_name(f".{path.name}.partial")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)
