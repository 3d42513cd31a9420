"""How a run relates to what its folder already holds: whether it is the same run, and where it starts from."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from attnlab.attention import selection
from attnlab.attention.devices import current_device
from attnlab.errors import InputError
from attnlab.models.config import COMPUTE_SETTINGS
from attnlab.models.weights import Weights
from attnlab.sharding import hosts
from attnlab.sharding.placement import place_weights, shardings_of
from attnlab.storage import checkpoints, user_code
from attnlab.storage.descriptions import OBJECT, describe, in_brief, rebuild, users_classes
from attnlab.storage.runs import OPTIMIZER, WEIGHTS, Run, StartRecord
from attnlab.training.base import RecordedBase, locate_base, read_base, warn_if_trained_further
from attnlab.training.compiling import CompiledStep
from attnlab.training.experiment import Training
from attnlab.training.plan import Plan
from attnlab.training.step import State, initial_state

type Manifest = dict[str, Any]  # the contents of model.json

_FIXED_IN_TRAINING = {"batch_size", "seed", "checkpoint_folder", "loss_terms"}
# The settings that a resumed run may change. Its data, tokenizer and base are compared by content, so they may move.
_MAY_CHANGE = {
    "model": set(COMPUTE_SETTINGS),
    "objective": set(),
    "optimizer": set(),
    "training": {field.name for field in dataclasses.fields(Training)} - _FIXED_IN_TRAINING,
}


def require_same_run(plan: Plan, run: Run) -> Plan:
    """Refuses a folder that holds another run. Returns the plan, with its base where that now lies."""
    if run.has_results() and (difference := next(_differences(plan, run.manifest()), None)):
        raise InputError(f"{run.folder} holds another run: {difference}. Choose another --workdir.")
    if (owner := run.owner_of_checkpoints()) and (difference := next(_differences(plan, owner), None)):
        raise InputError(f"{run.checkpoints} holds another run: {difference}. Choose another checkpoint_folder.")
    if manifest := run.begun():
        user_code.require_unchanged(manifest["sources"], plan.experiment.users_classes(), run.name)

    name = plan.experiment.training.start_from
    if name is None or (record := run.start_record()) is None:
        return plan
    if (base := locate_base(name, run, keep_weights=plan.experiment.freezes_base)) is None:
        raise InputError(
            f"{run.folder} holds another run: it started from {record['name']}, and {name} does not hold "
            "those weights. Choose another --workdir."
        )
    return dataclasses.replace(plan, start=base)


def follow_base(plan: Plan, run: Run, config: str | None) -> None:
    """Records the new path of a base that has moved. A finished run needs that too, to find a frozen base."""
    if not isinstance(plan.start, RecordedBase):
        return
    record = plan.start.record
    warn_if_trained_further(record)
    manifest = run.begun() or {}
    if hosts.is_leader() and run.manifest_file.exists() and manifest["start"]["name"] != record["name"]:
        training = manifest["training"] | {"start_from": record["name"]}
        run.write_manifest(manifest | {"start": record, "training": training}, config)
    hosts.wait_for_all("the base is recorded")


def starting_step(run: Run, steps: int) -> int:
    """The step of the newest checkpoint, or 0. A run counts as finished only if its last weights can be read."""
    latest = run.latest_step() or 0
    if latest < steps or not run.manifest_file.exists():
        return latest
    return run.newest_sound_step()


def backend_policy(run: Run) -> contextlib.AbstractContextManager[Any]:
    """Makes all hosts choose the same attention backends, and prefer those that the run used on this kind of device."""
    return selection.policy(hosts_agree=True, preferred=_recorded_backends(run).get(current_device().name, {}))


def load_state(compiled: CompiledStep, run: Run, step: int) -> tuple[State, int, StartRecord | None]:
    """Restores the newest sound checkpoint up to `step`, or at step 0 makes the initial state.

    Returns:
        The state with its layers not yet stacked, its step, and the record of the base for model.json.
    """
    plan = compiled.plan
    base_weights, base_record = read_base(plan.start, plan.experiment, plan.tokenizer)
    base_weights = place_weights(compiled.mesh, base_weights)
    if step:
        shapes = compiled.unstacked_shapes
        step, items = run.restore({WEIGHTS: shapes.weights, OPTIMIZER: shapes.optimizer}, step)
        return State(items[WEIGHTS], items[OPTIMIZER], frozen=base_weights), step, base_record
    return initial_state_on_mesh(compiled, base_weights), 0, base_record


def initial_state_on_mesh(compiled: CompiledStep, base_weights: Weights) -> State:
    initialise = functools.partial(initial_state, compiled.spec)
    seed: Any = np.int32(compiled.plan.experiment.training.seed)
    shardings = shardings_of(compiled.unstacked_shapes)
    if compiled.plan.experiment.model.scans_layers and not base_weights:
        # One program would compile every layer's random draws. Run eagerly, all layers share a few small programs.
        return jax.device_put(initialise(seed, base_weights), shardings)
    return jax.jit(initialise, donate_argnums=1, out_shardings=shardings)(seed, base_weights)


def prepare_folder(
    plan: Plan, run: Run, step: int, base_record: StartRecord | None, backends: dict[str, Any], config: str | None
) -> Manifest:
    """Writes model.json and config.gin, and moves away any checkpoint after `step`. Returns the manifest.

    `backends` holds the choices that were made on this kind of device.
    """
    manifest = plan.manifest() | _history(run, step, plan.experiment.training.steps)
    manifest["start"] = base_record
    manifest["backends"] = _recorded_backends(run)
    if backends:
        manifest["backends"][current_device().name] = backends
    hosts.wait_for_all("every host has read the folder")
    if hosts.is_leader():
        run.write(manifest, config, plan.tokenizer)
        checkpoints.set_aside(run.checkpoints, after=step)
    hosts.wait_for_all("the folder is ready")
    return manifest


def _recorded_backends(run: Run) -> dict[str, Any]:
    """For each kind of device, the order of the backends for each kind of attention call."""
    return (run.begun() or {}).get("backends", {})


def _history(run: Run, step: int, steps: int) -> Manifest:
    """For model.json: each value that STEPS has had, and the steps whose checkpoints are never pruned.

    A run of format 1 recorded neither, so its migrated manifest has None for both.
    """
    if not step or (manifest := run.begun()) is None:
        return {"schedule_steps": [steps], "protected_steps": []}
    schedule_steps = manifest["schedule_steps"]
    earlier_steps = manifest["training"]["steps"]
    if earlier_steps != steps:
        schedule_steps = [*(schedule_steps or [earlier_steps]), steps]
    protected_steps = manifest["protected_steps"]
    if protected_steps is None:
        protected_steps = run.saved_steps()
    return {"schedule_steps": schedule_steps, "protected_steps": protected_steps}


def _differences(plan: Plan, stored: Manifest) -> Iterator[str]:
    """Each way in which the stored run is not the planned one, in words."""
    if stored["tokenizer"]["fingerprint"] != plan.tokenizer.fingerprint:
        yield f"its tokenizer, {stored['tokenizer']['name']}, is not this {plan.tokenizer.name}"

    stored_base = stored["training"]["start_from"]
    planned_base = plan.experiment.training.start_from
    if (stored_base is None) != (planned_base is None):
        yield f"it started from {stored_base or 'random weights'}, not from {planned_base or 'random weights'}"

    experiment = plan.experiment.without_callbacks()
    for part, may_change in _MAY_CHANGE.items():
        description = getattr(experiment, part)
        ours = describe(description)
        theirs = _with_present_defaults(stored[part], description)
        for name, value in ours.items():
            if name not in may_change and value != theirs.get(name):
                yield f"its {ours[OBJECT]}.{name} is {in_brief(theirs.get(name))}, not {in_brief(value)}"

    if stored["data_fingerprint"] != plan.splits.fingerprint:
        source = stored["data"].get("source") or "Python's standard library"
        yield f"its data, from {in_brief(source)}, differs from this data or is split another way"


def _with_present_defaults(stored: dict[str, Any], planned: Any) -> dict[str, Any]:
    """A stored description with the settings that have been added since, which rebuilding it fills in."""
    stored = {name: value for name, value in stored.items() if name != "callbacks"}
    try:
        return describe(rebuild(stored, users_classes(planned)))
    except InputError:  # it names a class or a setting that the planned one lacks, which comparing them will show
        return stored
