"""A sweep's grid, expanded into checked configs."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnlab.checking import check_types
from attnlab.cli.config import KINDS, Config, literal, read_configs
from attnlab.cli.gin_files import Binding, Statement, find_config, read_flag
from attnlab.errors import InputError, require_at_least
from attnlab.storage import user_code
from attnlab.storage.descriptions import describe, users_classes
from attnlab.training.experiment import Experiment

MAX_RUNS = 1000


@dataclasses.dataclass(frozen=True)
class Sweep:
    overlays: tuple[str, ...] | tuple[tuple[str, ...], ...] = ()  # one axis of gin files, or several axes
    bindings: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)  # an axis for each name
    seeds: tuple[int, ...] = (0, 1)
    score_tokens: int | None = 262_144  # of the validation text. None: all of it
    sample_tokens: int = 8192  # for the longer contexts, and the heads' reach
    multiples: tuple[int, ...] = (1, 2, 4, 8)  # of SEQ_LEN
    slurm: dict[str, Any] = dataclasses.field(default_factory=dict)  # for submitit's SlurmExecutor

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "score_tokens", "sample_tokens")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"Sweep.seeds must list one or more different seeds, not {list(self.seeds)}.")
        if min(self.multiples, default=1) < 1:
            raise InputError(f"Sweep.multiples must be 1 or more, not {list(self.multiples)}.")


@dataclasses.dataclass
class Arm:
    """One cell of the grid, at one seed."""

    settings: dict[str, str]  # its place on each axis
    seed: int
    statements: list[Statement]
    workdir: Path | None = None  # the sweep's. An arm that has begun there keeps the base that it recorded

    def __post_init__(self) -> None:
        self.name = (
            ", ".join(
                value if axis.startswith("overlay") else f"{axis}={value}" for axis, value in self.settings.items()
            )
            or "base"
        )
        self.folder = Path(re.sub(r"[^\w=.+-]+", "_", self.name).lstrip(".")[:200] or "_", f"seed_{self.seed}")
        self.build()

    def build(self) -> None:
        try:
            self.config = Config(self.statements, _KINDS, self.workdir and self.workdir / self.folder)
            self.experiment: Experiment = self.config.experiment()
        except InputError as error:
            raise InputError(f"Arm {self.name}: {error}") from error


_KINDS = {**KINDS, "Sweep": Sweep}


def expand(files: list[Statement], flags: list[Statement], workdir: Path | None = None) -> tuple[Sweep, list[Arm]]:
    """An arm's overlays stand where Sweep.overlays is bound. Its bindings follow all files, and the flags those."""
    statements = [*files, *flags]
    declared = {each.parameter: each for each in statements if isinstance(each, Binding) and each.name == "Sweep"}
    if not declared:
        raise InputError("The config declares no sweep. Bind Sweep.overlays or Sweep.bindings, as in configs/sweeps/.")
    sweep = _read_sweep(declared, statements)
    axes: Any = (
        sweep.overlays if sweep.overlays and isinstance(sweep.overlays[0], tuple) else filter(None, [sweep.overlays])
    )
    overlay_axes = [[find_config(name, declared["overlays"].folder) for name in axis] for axis in axes]
    binding_axes = [
        [_grid_binding(key, value, declared["bindings"]) for value in values] for key, values in sweep.bindings.items()
    ]
    if (
        not 1
        <= (count := math.prod(map(len, overlay_axes)) * math.prod(map(len, binding_axes)) * len(sweep.seeds))
        <= MAX_RUNS
    ):
        raise InputError(f"The sweep has {count:,} runs, and may have from 1 to {MAX_RUNS:,}.")
    at = (
        len(files)
        if "overlays" not in declared or declared["overlays"].from_flag
        else files.index(declared["overlays"])
    )
    arms = []
    for overlays, bindings in itertools.product(itertools.product(*overlay_axes), itertools.product(*binding_axes)):
        settings = {f"overlay_{index + 1}": path.stem for index, path in enumerate(overlays)}
        settings |= {binding.key: literal(binding.value).strip("'") for binding in bindings}
        for seed in sweep.seeds:
            seeding = Binding("", "SEED", "", seed, "Sweep.seeds")
            in_order = [*files[:at], *read_configs(overlays), *files[at:], *bindings, seeding, *flags]
            arms.append(Arm(settings, seed, in_order, workdir))
    _score_the_same_tokens(arms)
    _require_distinct(arms)
    read = {key for arm in arms for key in arm.config.read} | {binding.key for binding in declared.values()}
    for arm in arms:
        arm.config.require_flags_read(elsewhere=read)
    return sweep, arms


def _read_sweep(declared: dict[str, Binding], statements: list[Statement]) -> Sweep:
    """From its own bindings alone: the others are checked in each arm. The grid's values stay as gin wrote them."""
    plain = [binding for name, binding in declared.items() if name != "bindings"]
    used = {literal(binding.value) for binding in plain}
    macros = [each for each in statements if isinstance(each, Binding) and f"%{each.key}" in used]
    sweep = Config([*macros, *plain], _KINDS).build("Sweep")
    if (grid := declared.get("bindings")) is None:
        return sweep
    if not isinstance(grid.value, dict) or not all(isinstance(each, list | tuple) for each in grid.value.values()):
        raise InputError(f"{grid.origin}: Sweep.bindings must map names to lists, as in {{'Window.size': [32, 64]}}.")
    return dataclasses.replace(sweep, bindings=grid.value)


def _grid_binding(key: str, value: Any, grid: Binding) -> Binding:
    return dataclasses.replace(read_flag(f"{key}=0", grid.origin), value=value, origin=f"{grid.origin}: Sweep.bindings")


def _score_the_same_tokens(arms: list[Arm]) -> None:
    def stride(arm: Arm) -> int:
        return arm.experiment.objective.stride(arm.experiment.model)

    shortest = min(map(stride, arms))
    if max(map(stride, arms)) > shortest:  # Perceiver AR, or a shorter SEQ_LEN
        for arm in arms:
            if arm.experiment.objective.scored is None and arm.experiment.model.shape == "decoder":
                arm.statements.append(Binding("", "SCORED", "", shortest, "the sweep"))
                arm.build()

    def shared(arm: Arm) -> Iterator[tuple[str, Any]]:
        model, objective = arm.experiment.model, arm.experiment.objective
        yield from (("Model.shape", model.shape), ("Prefix.length", model.unscored_prefix))
        yield "SCORED" if model.shape == "decoder" else "SEQ_LEN", stride(arm)
        yield from (("Objective.task", objective.task), ("Objective.masked_share", objective.masked_share))
        yield "Model.max_documents", model.max_documents
        yield from ((f"Data.{key}", value) for key, value in vars(arm.experiment.data).items())

    for arm in arms:
        for (name, ours), (_, theirs) in zip(shared(arm), shared(arms[0]), strict=True):
            if ours != theirs:
                raise InputError(
                    f"Arms {arms[0].name} and {arm.name} differ in {name}, so they would not score the same tokens."
                )


def _require_distinct(arms: list[Arm]) -> None:
    contents: dict[str, Arm] = {}
    folders: dict[str, Arm] = {}
    for arm in arms:
        code = user_code.digests(users_classes(arm.experiment.model))  # two files may define classes of one name
        twin = contents.setdefault(json.dumps([describe(arm.experiment), code], sort_keys=True), arm)
        if twin is not arm:
            idle = [each.key for each in arm.config.statements if each.from_flag and each.key not in arm.config.read]
            idle = [key for key in idle if not key.startswith("Sweep.")]
            cause = f"nothing in them reads {idle[0]}" if idle else "a later binding undoes what sets them apart"
            raise InputError(
                f"Arms {twin.name} (seed {twin.seed}) and {arm.name} (seed {arm.seed}) are identical: {cause}."
            )
        if (twin := folders.setdefault(str(arm.folder).lower(), arm)) is not arm:
            raise InputError(f"Arms {twin.name} and {arm.name} would share the folder {arm.folder}. Rename an overlay.")
