"""Checkpoints, through orbax. One counts only once it is whole, and restores on any devices."""

import contextlib
import logging
import os
import re
import textwrap
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.checkpoint_managers import preservation_policy

from attnlab.errors import InputError, is_out_of_memory
from attnlab.sharding import hosts
from attnlab.storage.checksums import checksum, format_1_checksum

logger = logging.getLogger(__name__)

type Items = Mapping[str, Any]  # trees of arrays, by name

# An item is saved with one checksum beside its values, whose key says how it was made.
_CHECKSUMS = {"mixed_checksum": checksum, "checksum": format_1_checksum}


def saved_steps(folder: epath.Path) -> list[int]:
    """Newest first."""
    if "://" not in str(folder):  # orbax gives a checkpoint's folder its bare number last of all
        return sorted((int(path.name) for path in Path(folder).glob("*") if path.name.isdecimal()), reverse=True)
    with _failing_as(f"{folder} cannot be read", "Check the bucket and your credentials."):
        return sorted(ocp.utils.checkpoint_steps(folder) if folder.exists() else (), reverse=True)


def restore(folder: epath.Path, steps: Sequence[int], like: Items) -> tuple[int, Items]:
    """The first of `steps` that is sound. `like` has the shapes; those without a sharding come as NumPy arrays."""
    faults: list[str] = []
    for step in steps:
        found = _read(folder / str(step), like)
        if not isinstance(found, str):
            for fault in faults:
                logger.warning("%s Using step %d.", fault, step)
            return step, found
        faults.append(f"The checkpoint {folder / str(step)} is damaged: {found}.")
    raise InputError(f"{faults[0]} No earlier one serves. Restore it from a copy, or start in a new --workdir.")


def set_aside(folder: epath.Path, after: int) -> None:
    """Later checkpoints are in the way of new ones. They are kept, in case the fault was the reader's."""
    for step in (step for step in saved_steps(folder) if step > after):
        kept = folder.parent / f"{folder.name}-damaged" / f"{step}-{time.time_ns()}"
        with _failing_as(f"{folder / str(step)} cannot be moved", "Move it away by hand."):
            kept.parent.mkdir(exist_ok=True)
            (folder / str(step)).rename(kept)
        logger.info("Moved the checkpoint of step %d to %s.", step, kept)


class Saver(contextlib.AbstractContextManager):
    """Saves in the background. A failure is raised by the next call, or on leaving."""

    def __init__(self, folder: epath.Path, keep: int, protected: Collection[int] = ()) -> None:
        """It keeps the newest `keep` checkpoints, and those of the `protected` steps."""
        self._folder = folder
        kept = [preservation_policy.LatestN(keep), preservation_policy.CustomSteps(list(protected))]
        policy = preservation_policy.AnyPreservationPolicy(kept)
        options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
        with self._reporting():
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, items: Items) -> None:
        sealed = {name: {"values": tree, "mixed_checksum": checksum(tree)} for name, tree in items.items()}
        arguments = ocp.args.Composite(**{name: ocp.args.StandardSave(tree) for name, tree in sealed.items()})
        with self._reporting():
            self._manager.save(step, args=arguments, force=True)

    def check(self) -> None:
        with self._reporting():
            self._manager.check_for_errors()

    def __exit__(self, *error: object) -> None:
        with self._reporting():
            self._manager.close()

    def _reporting(self) -> contextlib.AbstractContextManager:
        return _failing_as(f"Saving a checkpoint in {self._folder} failed", "The earlier checkpoints are whole.")


def _read(path: epath.Path, like: Items) -> Items | str:
    """Or what is wrong with it. A host reads only its own pieces, so all must agree on that."""
    like = jax.tree.map(lambda x: x if x.sharding else np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
    values, checks, fault = {}, [], ""
    try:
        for name, tree in like.items():
            handler = ocp.StandardCheckpointHandler()
            [key] = _CHECKSUMS.keys() & handler.metadata(path / name).keys()
            wanted = ocp.args.StandardRestore({"values": tree, key: np.zeros((), np.uint32)})
            sealed = handler.restore(path / name, args=wanted)
            values[name] = sealed["values"]
            checks.append((_CHECKSUMS[key], sealed["values"], sealed[key]))
    except Exception as error:  # orbax and tensorstore raise many kinds
        if is_out_of_memory(error):
            raise
        fault = _cause(error)
    if hosts.on_any(bool(fault)):
        return fault or "another host cannot read it"
    if any(int(compute(tree)) != saved for compute, tree, saved in checks):
        return "its values differ from those that were saved"
    return values


@contextlib.contextmanager
def _failing_as(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{what}: {_cause(error)}. {advice}") from error


def _cause(error: Exception) -> str:
    text = str(error.__cause__ or error)
    if code := re.search(r"os_error_code='(\d+)'", text):  # tensorstore buries it under several paths
        return os.strerror(int(code[1]))
    return textwrap.shorten(text.partition("\n")[0], 200).rstrip(".") or type(error).__name__
