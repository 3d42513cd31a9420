"""Everything that describes a training run."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attnlab.checking import check_types, with_kept_values
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.errors import InputError, require_at_least
from attnlab.models.config import Model
from attnlab.plugins import Plugin
from attnlab.sharding.mesh import MeshConstraints, require_axes
from attnlab.storage.descriptions import users_classes
from attnlab.training.callbacks import Callback
from attnlab.training.loss_terms import LossTerm
from attnlab.training.optimizers import Optimizer

_COUNTS = (
    "steps",
    "batch_size",
    "accumulation",
    "log_every",
    "validate_every",
    "validation_tokens",
    "checkpoint_every",
    "keep_checkpoints",
)


@dataclasses.dataclass(frozen=True)
class Training(Plugin):
    """How long a run is, what it adds to its loss, and how often it logs, validates and saves."""

    start_from: str | None = None  # a run folder or a pretrained model. None: random weights
    steps: int = 1000
    batch_size: int = 16  # sequences a step, over all devices and all microbatches
    accumulation: int = 1  # microbatches a step
    seed: int = 0
    log_every: int = 10
    validate_every: int = 250
    validation_tokens: int = 65_536  # about this many, spread over the validation text
    checkpoint_every: int = 250
    keep_checkpoints: int = 3
    checkpoint_folder: str | None = None  # such as gs://bucket/run. None: in the run's folder
    peak_tflops: float | None = None  # of one device, for MFU. None: an H100's or H200's in bfloat16, else no MFU
    mesh: dict[str, int] = dataclasses.field(default_factory=dict)  # sizes of data, fsdp, context and tensor
    loss_terms: tuple[LossTerm, ...] = ()  # added to the cross-entropy
    callbacks: tuple[Callback | Callable, ...] = ()  # a function stands for `Callback.on_step`

    def __post_init__(self) -> None:
        check_types(self)
        for callback in self.callbacks:
            if isinstance(callback, type):
                raise InputError(f"Training.callbacks takes instances. Write {callback.__name__}(), with the brackets.")
        require_at_least(1e-6, self, "peak_tflops")
        require_at_least(1, self, *_COUNTS)
        for name in ("seed", "steps"):
            if not 0 <= getattr(self, name) < 2**31:
                raise InputError(f"Training.{name} must be at least 0 and below 2**31, not {getattr(self, name)}.")
        require_axes(self.mesh)
        if self.batch_size % self.accumulation:
            raise InputError(f"Training.accumulation ({self.accumulation}) must divide BATCH_SIZE ({self.batch_size}).")

    def anchored(self) -> "Training":
        """This description with absolute paths, so that it works from any folder."""
        start = self.start_from
        if start and (path := Path(start).expanduser()).exists():
            start = str(path.resolve())
        folder = self.checkpoint_folder
        if folder and "://" not in folder:
            folder = str(Path(folder).expanduser().resolve())
        return dataclasses.replace(self, start_from=start, checkpoint_folder=folder or None)

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.accumulation

    def validates_at(self, step: int) -> bool:
        return self._is_due(step, self.validate_every)

    def logs_at(self, step: int) -> bool:
        return self._is_due(step, self.log_every) or self.validates_at(step)

    def saves_at(self, step: int) -> bool:
        return self._is_due(step, self.checkpoint_every)

    def _is_due(self, step: int, interval: int) -> bool:
        return step % interval == 0 or step == self.steps


@dataclasses.dataclass(frozen=True)
class Experiment:
    model: Model = dataclasses.field(default_factory=Model)
    data: Data = dataclasses.field(default_factory=Data)
    objective: Objective = dataclasses.field(default_factory=Objective)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    training: Training = dataclasses.field(default_factory=Training)

    def __post_init__(self) -> None:
        check_types(self)
        self.objective.stride(self.model)
        if self.freezes_base and not self.training.start_from:
            raise InputError("Model.lora adapts a trained model. Name one with --model.")
        if self.objective.task is not None and (source := self.data.source or self.data.validation_source):
            raise InputError(f"Objective.task makes its own data, so {source} would not be read.")

    def continuing(self, manifest: dict[str, Any] | None) -> "Experiment":
        """This experiment with each "auto" setting as the run of that manifest has it, or as a new run takes it."""
        stored = manifest or {}
        parts = {name: with_kept_values(part, stored.get(name, {})) for name, part in vars(self).items()}
        return Experiment(**parts)

    def without_callbacks(self) -> "Experiment":
        """The part of this experiment that its results depend on."""
        return dataclasses.replace(self, training=dataclasses.replace(self.training, callbacks=()))

    def users_classes(self) -> dict[str, type]:
        """The user's own classes that the results depend on: layers, patterns, optimisers and loss terms."""
        return users_classes(self.without_callbacks())

    @property
    def freezes_base(self) -> bool:
        """Whether the weights that training starts from stay fixed, so that only the added ones are trained."""
        return self.model.lora is not None

    @property
    def work(self) -> MeshConstraints:
        """The sizes that the axes of a mesh must divide."""
        return MeshConstraints(self.training.microbatch_size, self.objective.seq_len, self.model.key_heads)
