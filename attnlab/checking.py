"""Checks the settings of a description when it is constructed, so that Python and gin give the same errors."""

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

_FOR_NEW_RUNS = "for new runs"  # the key of a field's metadata that `kept_by_run` sets
_WORDS = {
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


def check_types(description: Any) -> None:
    """Makes each field of a frozen dataclass conform to its annotation. Call it first in `__post_init__`."""
    kind: type = type(description)
    for name, annotation in _annotations(kind).items():
        value = conform(getattr(description, name), annotation, f"{kind.__name__}.{name}")
        object.__setattr__(description, name, value)


def conform(value: Any, annotation: Any, name: str) -> Any:
    """`value` as that type. Only exact conversions are made: 1e3 serves as an int, and a list as a tuple."""
    if annotation in (Any, inspect.Parameter.empty):
        return value
    value = _plain(value)
    try:
        [converted] = _validator(annotation).validate_python((value,))
        if _is_same(value, converted):  # pydantic alone would also take "3" for 3, and 1 for True
            return converted
    except pydantic.ValidationError:
        pass
    choices = _literals(annotation)
    hint = f" {suggest(value, choices)}" if choices and isinstance(value, str) else ""
    raise InputError(f"{name} must be {_in_words(annotation)}, not {value!r}.{hint}")


def kept_by_run(for_new_runs: str) -> Any:
    """A field whose default is "auto": a run that has begun keeps its own value, and a new run takes this one."""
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
    """It takes a tuple of one value, since pydantic accepts no config for a bare dataclass."""
    return pydantic.TypeAdapter(tuple[annotation], config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def _plain(value: Any) -> Any:
    """Paths as strings, and NumPy's and JAX's scalars as Python's."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value


def _is_same(before: Any, after: Any) -> bool:
    if isinstance(before, list | tuple) and isinstance(after, list | tuple):
        return all(map(_is_same, before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        return _is_same(list(before.items()), list(after.items()))
    if isinstance(before, np.ndarray):
        return before is after
    return before is after or (before == after and isinstance(before, bool) == isinstance(after, bool))


def _literals(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for argument in typing.get_args(annotation) for word in _literals(argument)]


def _in_words(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_in_words, arguments)))
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin is dict:
        return f"a dict from {_in_words(arguments[0])} to {_in_words(arguments[1])}"
    if annotation.__name__ == "Pattern":
        return "a pattern such as @Causal()"
    return _WORDS.get(origin or annotation) or f"@{annotation.__name__}()"
