"""Checks the types of a description's settings when it is constructed, so that Python and gin give the same errors.

A description is a frozen dataclass of settings, such as `Model`, `Data` or `Window`.
"""

import dataclasses
import functools
import inspect
import os
import types
import typing
from typing import Any

import numpy as np
import pydantic

from attnlab.errors import InputError, suggest

_FOR_NEW_RUNS = "for new runs"  # `kept_by_run` stores its argument in a field's metadata under this key.
_TYPE_IN_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "a quoted string",
    bool: "True or False",
    type(None): "None",
    tuple: "a list",
    list: "a list",
    type: "a Flax layer",
    functools.partial: "a Flax layer",
}
_SEAM_IN_WORDS = {  # by name, since the packages that define these classes import this module
    "Pattern": "a pattern such as @Causal()",
    "PositionSpec": "@Rope() or another position encoding",
    "RopeScaling": "@YarnScaling() or another scaling",
    "MixerSpec": "a mixer such as @Linformer()",
    "ModelSpec": "@Perceiver()",
    "Algorithm": "your own attnlab.Algorithm",
    "Schedule": "your own attnlab.Schedule",
}


def check_types(description: Any) -> None:
    """Makes each field of a frozen dataclass conform to its annotation. Call it first in `__post_init__`."""
    kind: type = type(description)
    for name, annotation in _annotations(kind).items():
        value = conform(getattr(description, name), annotation, f"{kind.__name__}.{name}")
        object.__setattr__(description, name, value)


def conform(value: Any, annotation: Any, name: str) -> Any:
    """Returns `value` as the type `annotation`, or raises an `InputError` that calls the setting `name`.

    Only conversions that lose nothing are made: 1e3 serves as an int, and a list as a tuple.
    """
    if annotation in (Any, inspect.Parameter.empty):
        return value
    value = _as_python_value(value)
    try:
        [converted] = _validator(annotation).validate_python((value,))
        if _is_same(value, converted):  # Pydantic alone would also take "3" for 3, and 1 for True.
            return converted
    except pydantic.ValidationError:
        pass
    choices = _literal_choices(annotation)
    hint = f" {suggest(value, choices)}" if choices and isinstance(value, str) else ""
    raise InputError(f"{name} must be {_in_words(annotation)}, not {value!r}.{hint}")


def kept_by_run(for_new_runs: str) -> Any:
    """Declares a field whose default has changed between releases, in a way that changes results.

    The field defaults to "auto". A run that has begun then keeps the value that it stored, and a new run takes
    `for_new_runs`. `with_kept_values` makes that choice.
    """
    return dataclasses.field(default="auto", metadata={_FOR_NEW_RUNS: for_new_runs})


def with_kept_values[T](description: T, stored: typing.Mapping[str, Any]) -> T:
    """Fills each `kept_by_run` field that is "auto" from the stored description, which is empty for a new run."""
    values = {
        field.name: stored.get(field.name, field.metadata[_FOR_NEW_RUNS])
        for field in dataclasses.fields(description)  # type: ignore[arg-type]
        if _FOR_NEW_RUNS in field.metadata and getattr(description, field.name) == "auto"
    }
    return dataclasses.replace(description, **values)  # type: ignore[type-var]


@functools.cache
def _annotations(kind: type) -> dict[str, Any]:
    """The types of attnlab's own fields. The fields that a user's subclass adds are the user's to check."""
    ours = next(base for base in kind.__mro__ if base.__module__.startswith("attnlab."))
    return {field.name: field.type for field in dataclasses.fields(ours)}


@functools.cache
def _validator(annotation: Any) -> pydantic.TypeAdapter:
    """A validator for a tuple of one such value, since pydantic takes no config for a bare dataclass."""
    return pydantic.TypeAdapter(tuple[annotation], config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def _as_python_value(value: Any) -> Any:
    """Turns paths into strings, and the scalars of NumPy and JAX into Python's, also inside lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_python_value, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():
        return np.asarray(value).item()
    return value


def _is_same(before: Any, after: Any) -> bool:
    """Whether a conversion kept the value. A list equals the tuple of its items, but 1 does not equal True."""
    if isinstance(before, list | tuple) and isinstance(after, list | tuple):
        return all(map(_is_same, before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        return _is_same(list(before.items()), list(after.items()))
    if isinstance(before, np.ndarray):
        return before is after
    return before is after or (before == after and isinstance(before, bool) == isinstance(after, bool))


def _literal_choices(annotation: Any) -> list[str]:
    """The strings that the `Literal`s in an annotation allow."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for argument in typing.get_args(annotation) for word in _literal_choices(argument)]


def _in_words(annotation: Any) -> str:
    """An annotation as an error message names it, such as "a whole number or None"."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_in_words, arguments)))
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin is dict:
        key_type, value_type = arguments
        return f"a dict from {_in_words(key_type)} to {_in_words(value_type)}"
    if annotation.__name__ in _SEAM_IN_WORDS:
        return _SEAM_IN_WORDS[annotation.__name__]
    return _TYPE_IN_WORDS.get(origin or annotation) or f"@{annotation.__name__}()"
