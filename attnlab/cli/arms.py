"""A sweep's grid, expanded into checked configs."""

import dataclasses
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

from attnlab.checking import check_types
from attnlab.cli.config import KINDS, Config, literal, read_configs
from attnlab.cli.gin_files import Binding, Statement, find_config, read_flag
from attnlab.errors import InputError, require_at_least
from attnlab.storage import user_code
from attnlab.storage.descriptions import describe
from attnlab.training.callbacks import callback_digests, describe_callback
from attnlab.training.experiment import Experiment

MAX_RUNS = 1000


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A grid of configs, and how its runs are scored."""

    overlays: tuple[str, ...] | tuple[tuple[str, ...], ...] = ()  # one axis of gin files, or several axes
    bindings: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)  # an axis for each name
    seeds: tuple[int, ...] = (0, 1)
    score_tokens: int | None = 262_144  # how much of the validation text to score. None: all of it
    sample_tokens: int = 8192  # how much to score at the longer contexts, and for the heads' reach
    multiples: tuple[int, ...] = (1, 2, 4, 8)  # the longer contexts, as multiples of SEQ_LEN
    slurm: dict[str, Any] = dataclasses.field(default_factory=dict)  # for submitit's SlurmExecutor

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "score_tokens", "sample_tokens")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"Sweep.seeds must list one or more different seeds, not {list(self.seeds)}.")
        if min(self.multiples, default=1) < 1:
            raise InputError(f"Sweep.multiples must be 1 or more, not {list(self.multiples)}.")

    @property
    def overlay_axes(self) -> Any:
        """`overlays` as a tuple of axes, each a tuple of files, even if it was given as a single axis."""
        is_single_axis = self.overlays and isinstance(self.overlays[0], str)
        return (self.overlays,) if is_single_axis else self.overlays


_KINDS = {**KINDS, "Sweep": Sweep}


@dataclasses.dataclass
class Arm:
    """One cell of the grid, at one seed."""

    settings: dict[str, str]  # its place on each axis
    seed: int
    statements: list[Statement]
    workdir: Path | None = None  # the sweep's folder. An arm that has begun there keeps the base that it recorded

    def __post_init__(self) -> None:
        self.build()

    @property
    def name(self) -> str:
        """Its label in tables and plots, such as "window, LEARNING_RATE=0.001"."""
        labels = [value if axis.startswith("overlay") else f"{axis}={value}" for axis, value in self.settings.items()]
        return ", ".join(labels) or "base"

    @property
    def folder(self) -> Path:
        """Its run folder, relative to the sweep's."""
        safe_name = re.sub(r"[^\w=.+-]+", "_", self.name).lstrip(".")[:200]
        return Path(safe_name or "_", f"seed_{self.seed}")

    @property
    def stride(self) -> int:
        return self.experiment.objective.stride(self.experiment.model)

    def build(self) -> None:
        """Makes `config` and `experiment` from the statements. Call it again after changing those."""
        try:
            self.config = Config(self.statements, _KINDS, self.workdir and self.workdir / self.folder)
            self.experiment: Experiment = self.config.experiment()
        except InputError as error:
            raise InputError(f"Arm {self.name}: {error}") from error


def expand(files: list[Statement], flags: list[Statement], workdir: Path | None = None) -> tuple[Sweep, list[Arm]]:
    """The sweep that some config files and flags declare, and an arm for each cell of its grid and each seed.

    An arm's overlays are read where Sweep.overlays is bound. Its bindings follow all files, and the flags come last.
    """
    statements = [*files, *flags]
    declared = {each.parameter: each for each in statements if isinstance(each, Binding) and each.name == "Sweep"}
    if not declared:
        raise InputError("The config declares no sweep. Bind Sweep.overlays or Sweep.bindings, as in configs/sweeps/.")
    sweep = _read_sweep(declared, statements)

    overlay_axes = [[find_config(name, declared["overlays"].folder) for name in axis] for axis in sweep.overlay_axes]
    binding_axes = [
        [_grid_binding(key, value, declared["bindings"]) for value in values] for key, values in sweep.bindings.items()
    ]
    run_count = math.prod(map(len, overlay_axes)) * math.prod(map(len, binding_axes)) * len(sweep.seeds)
    if not 1 <= run_count <= MAX_RUNS:
        raise InputError(f"The sweep has {run_count:,} runs, and may have from 1 to {MAX_RUNS:,}.")

    bound_in_file = "overlays" in declared and not declared["overlays"].from_flag
    overlays_at = files.index(declared["overlays"]) if bound_in_file else len(files)
    arms = []
    for overlays, bindings in itertools.product(itertools.product(*overlay_axes), itertools.product(*binding_axes)):
        settings = {f"overlay_{number}": path.stem for number, path in enumerate(overlays, start=1)}
        settings |= {binding.key: literal(binding.value).strip("'") for binding in bindings}
        for seed in sweep.seeds:
            with_overlays = [*files[:overlays_at], *read_configs(overlays), *files[overlays_at:]]
            seed_binding = Binding("", "SEED", "", seed, "Sweep.seeds")
            arms.append(Arm(settings, seed, [*with_overlays, *bindings, seed_binding, *flags], workdir))

    _equalise_strides(arms)
    _require_same_targets(arms)
    _require_distinct(arms)
    # A flag need not be read by every arm, as long as one of them reads it.
    read_anywhere = {key for arm in arms for key in arm.config.read} | {binding.key for binding in declared.values()}
    for arm in arms:
        arm.config.require_flags_read(elsewhere=read_anywhere)
    return sweep, arms


def _read_sweep(declared: dict[str, Binding], statements: list[Statement]) -> Sweep:
    """Builds the Sweep from its own bindings alone, since all others are checked in each arm.

    The values in Sweep.bindings stay as gin's parser gave them, so that each arm resolves its own references.
    """
    plain = [binding for name, binding in declared.items() if name != "bindings"]
    values = {literal(binding.value) for binding in plain}
    macros = [each for each in statements if isinstance(each, Binding) and f"%{each.key}" in values]
    sweep = Config([*macros, *plain], _KINDS).build("Sweep")
    grid = declared.get("bindings")
    if grid is None:
        return sweep
    if not isinstance(grid.value, dict) or not all(isinstance(axis, list | tuple) for axis in grid.value.values()):
        raise InputError(f"{grid.origin}: Sweep.bindings must map names to lists, as in {{'Window.size': [32, 64]}}.")
    return dataclasses.replace(sweep, bindings=grid.value)


def _grid_binding(key: str, value: Any, grid: Binding) -> Binding:
    """The binding `key = value`. The key is parsed as a flag's is, with a placeholder for the value."""
    parsed = read_flag(f"{key}=0", grid.origin)
    return dataclasses.replace(parsed, value=value, origin=f"{grid.origin}: Sweep.bindings")


def _equalise_strides(arms: list[Arm]) -> None:
    """If an arm scores fewer targets in a row, as with Perceiver AR or a shorter SEQ_LEN, makes all arms do so."""
    strides = {arm.stride for arm in arms}
    if len(strides) == 1:
        return
    for arm in arms:
        if arm.experiment.objective.scored is None and arm.experiment.model.shape == "decoder":
            arm.statements.append(Binding("", "SCORED", "", min(strides), "the sweep"))
            arm.build()


def _target_settings(arm: Arm) -> dict[str, Any]:
    """Everything that decides which tokens are scored, by the name that the user knows it by."""
    model = arm.experiment.model
    objective = arm.experiment.objective
    return {
        "Model.shape": model.shape,
        "Prefix.length": model.unscored_prefix,
        "SCORED" if model.shape == "decoder" else "SEQ_LEN": arm.stride,
        "Objective.task": objective.task,
        "Objective.masked_share": objective.masked_share,
        "Model.max_documents": model.max_documents,
        **{f"Data.{name}": value for name, value in vars(arm.experiment.data).items()},
    }


def _require_same_targets(arms: list[Arm]) -> None:
    first, *others = arms
    expected = _target_settings(first)
    for arm in others:
        for name, value in _target_settings(arm).items():
            if value != expected[name]:
                raise InputError(
                    f"Arms {first.name} and {arm.name} differ in {name}, so they would not score the same tokens."
                )


def _require_distinct(arms: list[Arm]) -> None:
    """Refuses two arms that would train the same experiment, or in the same folder."""
    by_content: dict[str, Arm] = {}
    by_folder: dict[str, Arm] = {}
    for arm in arms:
        content = _content_of(arm.experiment)
        if twin := by_content.get(content):
            raise InputError(
                f"Arms {twin.name} (seed {twin.seed}) and {arm.name} (seed {arm.seed}) are identical: "
                f"{_why_identical(arm)}."
            )
        by_content[content] = arm

        folder = str(arm.folder).lower()  # some file systems ignore case
        if twin := by_folder.get(folder):
            raise InputError(f"Arms {twin.name} and {arm.name} would share the folder {arm.folder}. Rename an overlay.")
        by_folder[folder] = arm


def _content_of(experiment: Experiment) -> str:
    """All settings, and digests of the user's code, since two files may define different classes of one name."""
    callbacks = experiment.training.callbacks
    content = {
        "settings": describe(experiment.without_callbacks()),
        "callbacks": [describe_callback(callback) for callback in callbacks],
        "code": user_code.digests(experiment.users_classes()) | callback_digests(callbacks),
    }
    return json.dumps(content, sort_keys=True)


def _why_identical(arm: Arm) -> str:
    for statement in arm.config.statements:
        if statement.from_flag and statement.key not in arm.config.read and not statement.key.startswith("Sweep."):
            return f"nothing in them reads {statement.key}"
    return "a later binding undoes what sets them apart"
