"""Descriptions as JSON, and built again from untrusted values with their types checked."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

from flax import nnx

from attnlab.attention import patterns
from attnlab.checking import conform
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.data.synthetic import Task
from attnlab.errors import InputError
from attnlab.models import positions
from attnlab.models.config import Model
from attnlab.models.lora import Lora
from attnlab.models.mixers.linformer import Linformer
from attnlab.models.mixers.perceiver import Perceiver
from attnlab.plugins import Plugin

BUILT_IN: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(Model, Data, Objective, Linformer, Perceiver, Lora),
        *(patterns.Full, patterns.Causal, patterns.Window, patterns.Strided),
        *(patterns.Dilated, patterns.Prefix, patterns.TopK),
        *(positions.Rope, positions.Sinusoidal, positions.Learned, positions.Alibi, positions.NoPositions),
        *typing.get_args(Task),
        *(positions.LinearScaling, positions.YarnScaling, positions.Llama3Scaling),
    )
}
OBJECT, LAYER = "@", "@layer"  # the keys that name a class: one to call now, and a layer that the model calls


def parameters(kind: type) -> dict[str, inspect.Parameter]:
    """What can be set. The model gives a layer its first argument and `rngs`."""
    found = list(inspect.signature(kind.__init__, eval_str=True).parameters.values())  # type: ignore[misc]
    found = found[2:] if issubclass(kind, nnx.Module) else found[1:]
    return {
        each.name: each
        for each in found
        if each.name != "rngs" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def is_plugin(kind: object) -> bool:
    """Whether it is a class for one of the seams: a Flax module, a pattern, or a subclass of `Plugin`."""
    if not isinstance(kind, type):
        return False
    return issubclass(kind, nnx.Module | Plugin) or inspect.isfunction(getattr(kind, "parts", None))


def plugins_of(module: types.ModuleType) -> dict[str, type]:
    """The patterns and layers in a user's module, by their names there."""
    return {name: kind for name, kind in vars(module).items() if is_plugin(kind) and kind not in BUILT_IN.values()}


def users_classes(value: Any) -> dict[str, type]:
    """The user's own classes in a description, by the names that `describe` gives them."""
    found: dict[str, Any] = {}
    if isinstance(value, type):
        value = functools.partial(value)
    if isinstance(value, tuple | list):
        parts = list(value)
    elif isinstance(value, functools.partial):
        found = {_name_of(value.func): value.func}
        parts = list(value.keywords.values())
    elif is_plugin(type(value)) or dataclasses.is_dataclass(value):
        found = {_name_of(type(value)): type(value)}
        parts = [getattr(value, name, None) for name in parameters(type(value))]
    else:
        return {}
    for part in parts:
        found |= users_classes(part)
    return {name: kind for name, kind in found.items() if not kind.__module__.startswith("attnlab.")}


def conform_setting(value: Any, parameter: inspect.Parameter, name: str) -> Any:
    """A user's class may have a default that its annotation does not allow, as in `size: int = None`."""
    return value if value is parameter.default else conform(value, parameter.annotation, name)


def plain_defaults(kind: Any) -> dict[str, Any]:
    """The defaults of a class that a gin file can write: strings, numbers, booleans and None."""
    defaults = {name: each.default for name, each in parameters(kind).items()}
    return {name: value for name, value in defaults.items() if isinstance(value, str | int | float | None)}


def describe(value: Any) -> Any:
    """As JSON. A layer's defaults are spelt out, so that equal descriptions give equal JSON."""
    if isinstance(value, type):
        value = functools.partial(value)
    if isinstance(value, functools.partial):
        return {LAYER: _name_of(value.func), **describe(plain_defaults(value.func) | value.keywords)}
    if isinstance(value, Mapping):
        return {key: describe(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [describe(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    names = parameters(type(value))
    if missing := [name for name in names if not hasattr(value, name)]:
        raise InputError(
            f"{type(value).__name__} cannot be saved: it has no attribute {missing[0]}. Make it a dataclass."
        )
    return {OBJECT: _name_of(type(value)), **{name: describe(getattr(value, name)) for name in names}}


def rebuild(described: Any, known: Mapping[str, type] = BUILT_IN) -> Any:
    """Undoes `describe`. It imports nothing, and calls only `known` classes and a user's patterns."""
    if isinstance(described, list):
        return tuple(rebuild(each, known) for each in described)
    if not isinstance(described, dict):
        return described
    values = {key: rebuild(each, known) for key, each in described.items() if key not in (OBJECT, LAYER)}
    if (name := described.get(OBJECT) or described.get(LAYER)) is None:
        return values
    kind = known.get(name) or _imported_plugin(name)
    wanted = parameters(kind)
    if unknown := values.keys() - wanted.keys():
        raise InputError(f"{name} has no setting {min(unknown)}.")
    values = {key: conform_setting(value, wanted[key], f"{name}.{key}") for key, value in values.items()}
    return functools.partial(kind, **values) if issubclass(kind, nnx.Module) else kind(**values)


def in_brief(described: Any) -> str:
    """A described value, as a message shows it."""
    if isinstance(described, dict) and (kind := described.get(OBJECT) or described.get(LAYER)):
        settings = (f"{name}={in_brief(value)}" for name, value in described.items() if name not in (OBJECT, LAYER))
        return f"{kind}({', '.join(settings)})"
    return f"[{', '.join(map(in_brief, described))}]" if isinstance(described, list) else repr(described)


def _name_of(kind: Any) -> str:
    return (
        kind.__name__
        if kind.__module__.startswith("attnlab.") and not issubclass(kind, nnx.Module)
        else f"{kind.__module__}.{kind.__name__}"
    )


def _imported_plugin(name: str) -> type:
    module, _, attribute = name.rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if not is_plugin(kind):
        raise InputError(
            f"This model uses {name}, and a model never makes attnlab run code. If you trust that file, "
            f"pass --import path/to/{module}.py, or in Python import {module} first."
        )
    return typing.cast(type, kind)
