"""Writes descriptions as JSON, and builds them again from untrusted values with their types checked.

A description is an object that holds nothing but settings, such as a `Model`, a `Window` or a user's loss term.
"""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

from flax import nnx

import attnlab
from attnlab.checking import conform
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.data.synthetic import Task
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.lora import Lora
from attnlab.plugins import Plugin

# The keys of the JSON that name a class. An object is constructed at once, and a layer later, by the model.
OBJECT = "@"
LAYER = "@layer"

_NOT_PLUGINS = (Model, Data, Objective, Lora, *typing.get_args(Task))  # descriptions that belong to no seam


def built_in(name: str) -> type | None:
    """attnlab's own description of that name. Listing a plugin in attnlab/__init__.py is what makes it one."""
    is_public_class = name in attnlab.__all__ and name[0].isupper()
    kind: Any = getattr(attnlab, name) if is_public_class else None
    is_description = dataclasses.is_dataclass(kind) and (is_plugin(kind) or kind in _NOT_PLUGINS)
    return kind if is_description else None


def is_plugin(kind: object) -> bool:
    """Whether it is a class for one of the seams: a Flax module, a pattern, or a subclass of `Plugin`."""
    if not isinstance(kind, type):
        return False
    return issubclass(kind, nnx.Module | Plugin) or inspect.isfunction(getattr(kind, "parts", None))


def plugins_of(module: types.ModuleType) -> dict[str, type]:
    """The plugins in a user's module, by their names there."""
    return {name: kind for name, kind in vars(module).items() if is_plugin(kind) and not _has_short_name(kind)}


def parameters(kind: type) -> dict[str, inspect.Parameter]:
    """The settings of a class. They exclude the config and the `rngs` that the model gives to a layer."""
    signature = inspect.signature(kind.__init__, eval_str=True)  # type: ignore[misc]
    given_by_caller = 2 if issubclass(kind, nnx.Module) else 1  # `self`, and a layer's config
    return {
        each.name: each
        for each in list(signature.parameters.values())[given_by_caller:]
        if each.name != "rngs" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def plain_defaults(kind: Any) -> dict[str, Any]:
    """The defaults of a class that a gin file can write: strings, numbers, booleans and None."""
    defaults = {name: each.default for name, each in parameters(kind).items()}
    return {name: value for name, value in defaults.items() if isinstance(value, str | int | float | None)}


def conform_setting(value: Any, parameter: inspect.Parameter, name: str) -> Any:
    """Checks a setting's type. Its default always passes, as a user may write `size: int = None`."""
    return value if value is parameter.default else conform(value, parameter.annotation, name)


def users_classes(value: Any) -> dict[str, type]:
    """The user's own classes in a description, by the names that `describe` gives them."""
    if isinstance(value, type):
        value = functools.partial(value)
    found: dict[str, Any] = {}
    if isinstance(value, tuple | list):
        children = list(value)
    elif isinstance(value, functools.partial):
        found[_name_of(value.func)] = value.func
        children = list(value.keywords.values())
    elif is_plugin(type(value)) or dataclasses.is_dataclass(value):
        found[_name_of(type(value))] = type(value)
        children = [getattr(value, name, None) for name in parameters(type(value))]
    else:
        return {}
    for child in children:
        found |= users_classes(child)
    return {name: kind for name, kind in found.items() if not _is_ours(kind)}


def describe(value: Any) -> Any:
    """A description as JSON. A layer's defaults are spelt out, so that equal descriptions give equal JSON."""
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
    kind = type(value)
    described = {OBJECT: _name_of(kind)}
    for name in parameters(kind):
        if not hasattr(value, name):
            raise InputError(f"{kind.__name__} cannot be saved: it has no attribute {name}. Make it a dataclass.")
        described[name] = describe(getattr(value, name))
    return described


def rebuild(described: Any, known: Mapping[str, type] | None = None) -> Any:
    """Undoes `describe`. It imports no user's code.

    It constructs only attnlab's own descriptions, the `known` classes, and plugins that are already imported.
    """
    if isinstance(described, list):
        return tuple(rebuild(each, known) for each in described)
    if not isinstance(described, dict):
        return described
    values = {key: rebuild(each, known) for key, each in settings_in(described).items()}
    if (name := class_name(described)) is None:
        return values
    kind = (known or {}).get(name) or built_in(name) or _imported_plugin(name)
    settings = parameters(kind)
    if unknown := values.keys() - settings.keys():
        raise InputError(f"{name} has no setting {min(unknown)}.")
    values = {key: conform_setting(value, settings[key], f"{name}.{key}") for key, value in values.items()}
    return functools.partial(kind, **values) if issubclass(kind, nnx.Module) else kind(**values)


def class_name(described: Any) -> str | None:
    """The name of the class of a described object or layer, and None for any other value."""
    return described.get(OBJECT) or described.get(LAYER) if isinstance(described, dict) else None


def settings_in(described: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in described.items() if key not in (OBJECT, LAYER)}


def in_brief(described: Any) -> str:
    """A described value, as a message shows it."""
    if name := class_name(described):
        settings = [f"{key}={in_brief(value)}" for key, value in settings_in(described).items()]
        return f"{name}({', '.join(settings)})"
    if isinstance(described, list):
        return f"[{', '.join(map(in_brief, described))}]"
    return repr(described)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("attnlab.")


def _has_short_name(kind: type) -> bool:
    """attnlab's descriptions are named without their module. Layers and a user's classes are named with it."""
    return _is_ours(kind) and not issubclass(kind, nnx.Module)


def _name_of(kind: Any) -> str:
    return kind.__name__ if _has_short_name(kind) else f"{kind.__module__}.{kind.__name__}"


def _imported_plugin(name: str) -> type:
    module, _, attribute = name.rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if not is_plugin(kind):
        raise InputError(
            f"This model uses {name}, and a model never makes attnlab run code. If you trust that file, "
            f"pass --import path/to/{module}.py, or in Python import {module} first."
        )
    return typing.cast(type, kind)
