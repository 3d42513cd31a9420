"""Saves and restores checkpoints with orbax.

A checkpoint is a folder named after its step, which holds several items, such as the weights and the optimiser's
state. An item is any pytree of arrays, and is stored with its checksum. A checkpoint counts only once it is completely
written, and it can be restored on other devices than those that saved it.
"""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.checkpoint_managers import preservation_policy

from attnlab.errors import InputError, cause_of, is_out_of_memory
from attnlab.sharding import hosts
from attnlab.storage.checksums import checksum, format_1_checksum

logger = logging.getLogger(__name__)

type Items = Mapping[str, Any]  # Pytrees of arrays, by name.

# An item is stored as {"values": tree, key: checksum}, where the key tells which function made the checksum.
_CHECKSUM_KEY = "mixed_checksum"
_CHECKSUM_BY_KEY = {_CHECKSUM_KEY: checksum, "checksum": format_1_checksum}


class _DamagedCheckpoint(Exception):
    """A checkpoint cannot be read, or holds other values than were saved. The message says which."""


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the complete checkpoints in `folder`, newest first."""
    if "://" not in str(folder):
        # On a local disk, orbax renames a checkpoint's folder to the bare step once it is complete.
        steps = [int(path.name) for path in Path(folder).glob("*") if path.name.isdecimal()]
    else:
        with _as_input_error(f"{folder} cannot be read", "Check the bucket and your credentials."):
            steps = ocp.utils.checkpoint_steps(folder) if folder.exists() else []
    return sorted(steps, reverse=True)


def restore(folder: epath.Path, steps: Sequence[int], like: Items) -> tuple[int, Items]:
    """Restores the first of `steps` whose checkpoint is not damaged, and returns that step and its items.

    `like` has a `jax.ShapeDtypeStruct` for each array. One without a sharding is restored as a NumPy array.
    """
    faults: list[str] = []
    for step in steps:
        path = folder / str(step)
        try:
            items = _read(path, like)
        except _DamagedCheckpoint as damage:
            faults.append(f"The checkpoint {path} is damaged: {damage}.")
            continue
        for fault in faults:
            logger.warning("%s Using step %d.", fault, step)
        return step, items
    raise InputError(f"{faults[0]} No earlier one serves. Restore it from a copy, or start in a new --workdir.")


def set_aside(folder: epath.Path, after: int) -> None:
    """Moves the checkpoints later than step `after` out of `folder`, so that training can save those steps again.

    They were found damaged, but are not deleted, in case the fault lay with this machine and not with the files.
    """
    for step in saved_steps(folder):
        if step <= after:
            continue
        source = folder / str(step)
        destination = folder.parent / f"{folder.name}-damaged" / f"{step}-{time.time_ns()}"
        with _as_input_error(f"{source} cannot be moved", "Move it away by hand."):
            destination.parent.mkdir(exist_ok=True)
            source.rename(destination)
        logger.info("Moved the checkpoint of step %d to %s.", step, destination)


class Saver(contextlib.AbstractContextManager):
    """Saves checkpoints in the background. A failed save is raised by the next call, or on leaving the context.

    It keeps the newest `keep` checkpoints and those of the `protected` steps, and deletes the others.
    """

    def __init__(self, folder: epath.Path, keep: int, protected: Collection[int] = ()) -> None:
        self._folder = folder
        policies = [preservation_policy.LatestN(keep), preservation_policy.CustomSteps(list(protected))]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=preservation_policy.AnyPreservationPolicy(policies), cleanup_tmp_directories=True
        )
        with self._reporting_failure():
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, items: Items) -> None:
        """Starts to save `items` as the checkpoint of `step`. Every host must call it."""
        arguments = {}
        for name, tree in items.items():
            values = jax.tree.map(_to_stored, tree)
            arguments[name] = ocp.args.StandardSave({"values": values, _CHECKSUM_KEY: checksum(values)})
        with self._reporting_failure():
            self._manager.save(step, args=ocp.args.Composite(**arguments), force=True)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._reporting_failure():
            self._manager.check_for_errors()

    def __exit__(self, *error: object) -> None:
        with self._reporting_failure():
            self._manager.close()

    def _reporting_failure(self) -> contextlib.AbstractContextManager:
        return _as_input_error(f"Saving a checkpoint in {self._folder} failed", "The earlier checkpoints are whole.")


def _read(path: epath.Path, like: Items) -> Items:
    """Reads one checkpoint and verifies its checksums. If it is damaged, every host raises `_DamagedCheckpoint`."""
    targets = jax.tree.map(_restore_target, like)
    stored = {}
    fault = ""
    try:
        for name, target in targets.items():
            stored[name] = _read_item(path / name, target)
    except Exception as error:  # Orbax and tensorstore raise many kinds of error.
        if is_out_of_memory(error):
            raise
        fault = cause_of(error)

    # A host reads only its own shards, so one may fail where the others succeed.
    if hosts.on_any(bool(fault)):
        raise _DamagedCheckpoint(fault or "another host cannot read it")

    items = {}
    for name, item in stored.items():
        [key] = _CHECKSUM_BY_KEY.keys() & item.keys()
        if int(_CHECKSUM_BY_KEY[key](item["values"])) != item[key]:
            raise _DamagedCheckpoint("its values differ from those that were saved")
        items[name] = jax.tree.map(_from_stored, like[name], item["values"])
    return items


def _read_item(path: epath.Path, target: Any) -> dict[str, Any]:
    """An item as it is stored: its values, and its checksum under one of the keys of `_CHECKSUM_BY_KEY`."""
    handler = ocp.StandardCheckpointHandler()
    [key] = _CHECKSUM_BY_KEY.keys() & handler.metadata(path).keys()
    return handler.restore(path, args=ocp.args.StandardRestore({"values": target, key: np.zeros((), np.uint32)}))


def _to_stored(x: Any) -> Any:
    """A leaf as it is stored. Orbax refuses empty arrays, so they are left out. A PRNG key is stored as its bits."""
    if x.size == 0:
        return None
    return jax.random.key_data(x) if _is_prng_key(x) else x


def _restore_target(like: jax.ShapeDtypeStruct) -> Any:
    """What orbax must be given to read back what `_to_stored` made of such a leaf."""
    if like.size == 0:
        return None
    stored = jax.eval_shape(jax.random.key_data, like) if _is_prng_key(like) else like
    if like.sharding:
        return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=like.sharding)
    # A NumPy target asks for a NumPy array. Broadcasting gives it the shape without allocating it.
    return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)


def _from_stored(like: jax.ShapeDtypeStruct, stored: Any) -> Any:
    """The inverse of `_to_stored`."""
    if like.size == 0:
        if like.sharding:
            return jnp.zeros(like.shape, like.dtype, device=like.sharding)
        return np.zeros(like.shape, like.dtype)
    return jax.random.wrap_key_data(stored, dtype=like.dtype) if _is_prng_key(like) else stored


def _is_prng_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


@contextlib.contextmanager
def _as_input_error(what_failed: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{what_failed}: {cause_of(error)}. {advice}") from error
