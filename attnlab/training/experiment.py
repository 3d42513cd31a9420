"""Everything that describes a training run."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import jax
import optax

from attnlab.checking import check_types, kept_by_run, with_kept_values
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.errors import InputError, require_at_least
from attnlab.models.config import Model
from attnlab.sharding.mesh import MeshConstraints, require_axes

_NOT_COUNTS = ("start_from", "checkpoint_folder", "seed", "mesh", "peak_tflops")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """AdamW. The rate rises linearly, then decays to `final_share` of its peak at the last step."""

    learning_rate: float = 3e-3
    warmup_steps: int = 50
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_share: float = 0.1
    weight_decay: float = 0.1  # of matrices, not of biases and norms
    clip_norm: float | None = 1.0
    beta1: float = 0.9
    beta2: float = 0.95
    trains: Literal["auto", "params", "variables"] = kept_by_run("params")  # each nnx.Param, or every nnx.Variable

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(0, self, "learning_rate", "warmup_steps", "weight_decay")
        require_at_least(1e-30, self, "clip_norm")
        for name, below in (("beta1", 1), ("beta2", 1), ("learning_rate", float("inf"))):
            if not 0 <= getattr(self, name) < below:
                raise InputError(f"Optimizer.{name} must be at least 0 and below {below}, not {getattr(self, name)}.")
        if not 0 <= self.final_share <= 1:
            raise InputError(f"Optimizer.final_share must be from 0 to 1, not {self.final_share}.")

    def schedule(self, steps: int) -> optax.Schedule:
        peak, warmup, remaining = self.learning_rate, self.warmup_steps, max(steps - 1 - self.warmup_steps, 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(peak, remaining, self.final_share),
            "linear": optax.linear_schedule(peak, peak * self.final_share, remaining),
            "constant": optax.constant_schedule(peak),
        }[self.decay]
        return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1)), decay], [warmup])

    def build(self, steps: int) -> optax.GradientTransformation:
        def matrices(weights: optax.Params) -> optax.Params:
            return jax.tree.map(lambda x: x.ndim > 1, weights)

        adamw = optax.adamw(self.schedule(steps), self.beta1, self.beta2, weight_decay=self.weight_decay, mask=matrices)
        return optax.chain(optax.clip_by_global_norm(self.clip_norm or float("inf")), adamw)


@dataclasses.dataclass(frozen=True)
class Training:
    start_from: str | None = None  # a run folder or a pretrained model. None: random weights
    steps: int = 1000
    batch_size: int = 16  # sequences a step, over all devices and all accumulated passes
    accumulation: int = 1  # passes a step
    seed: int = 0
    log_every: int = 10
    validate_every: int = 250
    validation_tokens: int = 65_536  # about this many, spread over the validation text
    checkpoint_every: int = 250
    keep_checkpoints: int = 3
    checkpoint_folder: str | None = None  # such as gs://bucket/run. None: in the run's folder
    peak_tflops: float | None = None  # of one device, for MFU. None: an H100's or H200's in bfloat16, else no MFU
    mesh: dict[str, int] = dataclasses.field(default_factory=dict)  # sizes of data, fsdp, context and tensor

    def __post_init__(self) -> None:
        check_types(self)
        counts = [field.name for field in dataclasses.fields(self) if field.name not in _NOT_COUNTS]
        require_at_least(1e-6, self, "peak_tflops")
        require_at_least(1, self, *counts)
        for name in ("seed", "steps"):
            if not 0 <= getattr(self, name) < 2**31:
                raise InputError(f"Training.{name} must be at least 0 and below 2**31, not {getattr(self, name)}.")
        require_axes(self.mesh)
        if self.batch_size % self.accumulation:
            raise InputError(f"Training.accumulation ({self.accumulation}) must divide BATCH_SIZE ({self.batch_size}).")

    def anchored(self) -> "Training":
        """With absolute paths, so that a stored description works from any folder."""
        start, folder = self.start_from, self.checkpoint_folder
        if start and (path := Path(start).expanduser()).exists():
            start = str(path.resolve())
        if folder and "://" not in folder:
            folder = str(Path(folder).expanduser().resolve())
        return dataclasses.replace(self, start_from=start, checkpoint_folder=folder or None)

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.accumulation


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
        if self.model.lora and not self.training.start_from:
            raise InputError("Model.lora adapts a trained model. Name one with --model.")
        if self.objective.task is not None and (source := self.data.source or self.data.validation_source):
            raise InputError(f"Objective.task makes its own data, so {source} would not be read.")

    def continuing(self, manifest: dict[str, Any] | None) -> "Experiment":
        """With each "auto" setting as the run of that manifest has it, or else as a new run takes it."""
        parts = {name: with_kept_values(part, (manifest or {}).get(name, {})) for name, part in vars(self).items()}
        return Experiment(**parts)

    @property
    def work(self) -> MeshConstraints:
        return MeshConstraints(self.training.microbatch_size, self.objective.seq_len, self.model.key_heads)
