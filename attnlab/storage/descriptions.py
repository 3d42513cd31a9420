"""Descriptions as JSON, and built again from untrusted values with their types checked."""

import functools
import inspect
import math
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

from flax import nnx

from attnlab.attention import patterns
from attnlab.attention.patterns import Pattern
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.data.synthetic import Task
from attnlab.errors import InputError, suggest
from attnlab.models import positions, variants
from attnlab.models.config import Model

BUILT_IN: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(Model, Data, Objective, variants.Linformer, variants.Perceiver, variants.Lora),
        *(patterns.Full, patterns.Causal, patterns.Window, patterns.Strided),
        *(patterns.Dilated, patterns.Prefix, patterns.TopK),
        *typing.get_args(positions.Positions),
        *typing.get_args(Task),
        *(positions.LinearScaling, positions.YarnScaling, positions.Llama3Scaling),
    )
}
OBJECT, LAYER = "@", "@layer"  # the keys that name a class: one to call now, and a layer that the model calls
_MISMATCH = object()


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
    return isinstance(kind, type) and (issubclass(kind, nnx.Module) or inspect.isfunction(getattr(kind, "parts", None)))


def conform(value: Any, annotation: Any, name: str) -> Any:
    """`value` as that type. Only exact changes are made: 1e3 serves as an int, and a list as a tuple."""
    if (result := _conform(value, annotation)) is _MISMATCH:
        options = [typing.get_args(annotation), *map(typing.get_args, typing.get_args(annotation))]
        words = [option for group in options for option in group if isinstance(option, str)]
        hint = f" {suggest(value, words)}" if words and isinstance(value, str) else ""
        raise InputError(f"{name} must be {_in_words(annotation)}, not {value!r}.{hint}")
    return result


def describe(value: Any) -> Any:
    if isinstance(value, type):
        value = functools.partial(value)
    if isinstance(value, functools.partial):
        return {LAYER: _name_of(value.func), **describe(value.keywords)}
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
    values = {key: conform(value, wanted[key].annotation, f"{name}.{key}") for key, value in values.items()}
    return functools.partial(kind, **values) if issubclass(kind, nnx.Module) else kind(**values)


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


def _conform(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return next(
            (each for each in (_conform(value, kind) for kind in arguments) if each is not _MISMATCH), _MISMATCH
        )
    if origin is typing.Literal:
        return value if value in arguments else _MISMATCH
    if origin in (tuple, list) and isinstance(value, tuple | list):
        items = [_conform(each, arguments[0] if arguments[1:] in ((), (...,)) else Any) for each in value]
        return _MISMATCH if any(each is _MISMATCH for each in items) else origin(items)
    if origin is dict and isinstance(value, dict):
        pairs = {_conform(key, arguments[0]): _conform(each, arguments[1]) for key, each in value.items()}
        return _MISMATCH if any(each is _MISMATCH for each in (*pairs, *pairs.values())) else pairs
    if annotation in (int, float):
        exact = type(value) in (int, float) and (annotation is float or (math.isfinite(value) and value == int(value)))
        return annotation(value) if exact else _MISMATCH
    if annotation in (Any, inspect.Parameter.empty) or not isinstance(origin or annotation, type):
        return value
    return value if isinstance(value, origin or annotation) else _MISMATCH


def _in_words(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_in_words, arguments)))
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin is dict:
        return f"a dict from {_in_words(arguments[0])} to {_in_words(arguments[1])}"
    words = {
        int: "a whole number",
        float: "a number",
        str: "a quoted string",
        bool: "True or False",
        type(None): "None",
    }
    words |= {tuple: "a list", list: "a list", Pattern: "a pattern such as @Causal()"}
    words |= dict.fromkeys((type, functools.partial), "a Flax layer")
    return words.get(origin or annotation) or f"@{annotation.__name__}()"
