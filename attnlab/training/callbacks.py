"""The seam for code that follows a run, such as a logger."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from attnlab.errors import InputError, cause_of
from attnlab.plugins import Plugin
from attnlab.storage import user_code
from attnlab.storage.descriptions import OBJECT, describe

logger = logging.getLogger(__name__)

type Scalars = dict[str, float]  # the keys are TensorBoard's tags


class Callback(Plugin):
    """Follows a run, on the leading host. Override any method, and list an instance in `Training.callbacks`."""

    def on_start(self, folder: Path, step: int, manifest: dict[str, Any]) -> None:
        """Called before training. `step` is 0 or the step that is resumed from, and `manifest` is model.json."""

    def on_step(self, step: int, scalars: Scalars) -> None:
        """Called at each logged step, with every scalar that TensorBoard gets."""

    def on_end(self, step: int, error: BaseException | None) -> None:
        """Called last, with the last step that was logged. `error` is what ended the run early, if anything did."""


class _Function(Callback):
    """A plain function that stands for `on_step`."""

    def __init__(self, function: Callable[[int, Scalars], Any]) -> None:
        self.function = function

    def on_step(self, step: int, scalars: Scalars) -> None:
        self.function(step, scalars)


class Callbacks(contextlib.AbstractContextManager):
    """Calls a run's callbacks from its start to its end. One that raises is reported, and training goes on."""

    def __init__(self, callbacks: Sequence[Any], folder: Path, step: int, manifest: dict[str, Any]) -> None:
        self._last_step = step
        self._reported: set[tuple[str, str]] = set()
        self._started: list[tuple[str, Callback]] = []
        for given in callbacks:
            name = _name_of(given)
            callback = given if isinstance(given, Callback) else _Function(given)
            if self._call(name, callback.on_start, folder, step, copy.deepcopy(manifest)):
                self._started.append((name, callback))

    def on_step(self, step: int, scalars: Scalars) -> None:
        self._last_step = step
        for name, callback in self._started:
            self._call(name, callback.on_step, step, dict(scalars))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for name, callback in self._started:
            self._call(name, callback.on_end, self._last_step, error)

    def _call(self, name: str, hook: Callable[..., None], *arguments: Any) -> bool:
        """Returns whether the hook succeeded. Each distinct failure of a callback is reported once."""
        try:
            hook(*arguments)
        except (Exception, SystemExit) as error:
            failure = type(error).__name__
            if (name, failure) not in self._reported:
                self._reported.add((name, failure))
                logger.warning("The callback %s raised %s: %s. The run is unaffected.", name, failure, cause_of(error))
            return False
        return True


def describe_callback(callback: Any) -> Any:
    """For model.json. A function, or an object whose settings cannot be saved, is recorded by its name alone."""
    if isinstance(callback, Callback):
        with contextlib.suppress(InputError, RecursionError):
            return describe(callback)
    return {OBJECT: _name_of(callback)}


def callback_digests(callbacks: Sequence[Any]) -> dict[str, user_code.Digests]:
    """The digests of the callbacks' code. They are only a record, since a resumed run may change its callbacks."""
    definitions = {_name_of(callback): _definition_of(callback) for callback in callbacks}
    own = {name: each for name, each in definitions.items() if user_code.is_users(inspect.getmodule(each))}
    return user_code.digests(own)


def _definition_of(callback: Any) -> Any:
    """A function itself, or the class of an object."""
    return callback if hasattr(callback, "__qualname__") else type(callback)


def _name_of(callback: Any) -> str:
    definition = _definition_of(callback)
    return f"{getattr(definition, '__module__', None) or 'builtins'}.{definition.__qualname__}"
