"""Checkpoints, through orbax. One counts only once it is whole, and restores on any devices."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from attnlab.errors import InputError


def latest_step(folder: epath.Path) -> int | None:
    """Of those that are whole."""
    if "://" not in str(folder):  # orbax gives a checkpoint's folder its bare number last of all
        return max((int(path.name) for path in Path(folder).glob("*") if path.name.isdecimal()), default=None)
    with _failing_as(f"{folder} cannot be read", "Check the bucket and your credentials."):
        return max(ocp.utils.checkpoint_steps(folder) if folder.exists() else (), default=None)


def restore(folder: epath.Path, step: int, name: str, like: Any) -> Any:
    """One item of a checkpoint. `like` is a tree of its shapes; those without a sharding come as NumPy arrays."""
    like = jax.tree.map(lambda x: x if x.sharding else np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
    with _failing_as(f"The checkpoint {folder / str(step)} cannot be read", "Delete it to go back to the one before."):
        return ocp.StandardCheckpointer().restore(folder / str(step) / name, like)


class Saver(contextlib.AbstractContextManager):
    """Saves in the background. A failure is raised by the next call, or on leaving."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        with self._reporting():
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, items: Mapping[str, Any]) -> None:
        arguments = ocp.args.Composite(**{name: ocp.args.StandardSave(tree) for name, tree in items.items()})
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


@contextlib.contextmanager
def _failing_as(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # orbax and tensorstore raise many kinds
        cause = str(error.__cause__ or error).partition("\n")[0].partition(" [source locations")[0]
        raise InputError(f"{what}: {cause.rstrip('.')}. {advice}") from error
