"""Builds descriptions from gin statements, and refuses what gin would let pass in silence.

Gin parses; the values are worked out here, with no global state. That is how each error knows its file and line,
each value is checked against its type, and a sweep holds many configs at once.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from flax import nnx

from attnlab.cli.gin_files import (
    SHIPPED,
    BareWord,
    Binding,
    Macro,
    Reference,
    Statement,
    explain_bare_word,
    find_config,
    read_file,
)
from attnlab.cli.inherited import inherited_bindings
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.errors import InputError, suggest
from attnlab.models.config import Model
from attnlab.storage.descriptions import BUILT_IN, conform_setting, parameters, plain_defaults, plugins_of
from attnlab.storage.runs import Run
from attnlab.training.experiment import Experiment, Optimizer, Training
from attnlab.training.start import open_start

KINDS: dict[str, type] = {**BUILT_IN, "Optimizer": Optimizer, "Training": Training}
_BASE = SHIPPED / "configs" / "base.gin"


def read_configs(names: Iterable[str | Path]) -> list[Statement]:
    return [statement for name in names for statement in read_file(find_config(name))]


class Config:
    """configs/base.gin, the model that training starts from if any, then the statements. The last binding holds."""

    def __init__(
        self, statements: Iterable[Statement], kinds: Mapping[str, type] = KINDS, workdir: str | Path | None = None
    ) -> None:
        """If `workdir` holds a run to continue, the model that it started from is the one that it recorded."""
        base = list(read_file(_BASE))
        statements = [*base, *statements]
        self.modules = _last_of_each_name(each for each in statements if isinstance(each, ModuleType))
        self.kinds = dict(kinds)
        for module in self.modules:
            self.kinds |= {f"{module.__name__}.{name}": kind for name, kind in plugins_of(module).items()}
        self.statements = [self._with_full_name(each) for each in statements if isinstance(each, Binding)]
        self.bindings = {binding.key: binding for binding in self.statements}
        self.read: dict[str, Any] = {}  # each key that was used, with its unevaluated value, defaults included
        self._check_names()
        if "Training.start_from" in self.bindings:
            self._inherit(len(base), workdir)

    def experiment(self) -> Experiment:
        experiment = Experiment(*(self.build(kind.__name__) for kind in (Model, Data, Objective, Optimizer, Training)))
        for part in (experiment.data, experiment.training):
            moved = {key: value for key, value in vars(part.anchored()).items() if value != getattr(part, key)}
            self.read |= {f"{type(part).__name__}.{key}": value for key, value in moved.items()}
        return experiment

    def setting(self, name: str, parameter: str) -> Any:
        """The value of one bound setting, without the rest of its class."""
        return self._argument(self.bindings[f"{name}.{parameter}"], parameters(self.kinds[name])[parameter], "", ())

    def override[T](self, stored: T) -> T:
        """A stored description, with whatever the flags set in it or in its parts."""
        if isinstance(stored, tuple):
            return tuple(map(self.override, stored))  # type: ignore[return-value]
        name = next((name for name, kind in self.kinds.items() if kind is type(stored)), None)
        if name is None or not dataclasses.is_dataclass(stored):
            return stored
        changes = {}
        for key, parameter in parameters(type(stored)).items():
            if (binding := self.bindings.get(f"{name}.{key}")) and binding.from_flag:
                changes[key] = self._argument(binding, parameter, "", ())
            else:
                changes[key] = self.override(getattr(stored, key))
        return dataclasses.replace(stored, **changes)  # type: ignore[type-var]

    def require_flags_read(self, elsewhere: Container[str] = ()) -> None:
        """`elsewhere` are keys that count as read all the same."""
        for binding in self.statements:
            if binding.from_flag and binding.key not in self.read and binding.key not in elsewhere:
                subject = f"@{binding.name}" if binding.parameter else f"%{binding.key}"
                hint = suggest(binding.key, self.read, or_list=False)
                raise InputError(
                    f"{binding.origin}: nothing in this run reads {binding.key}, as it uses no {subject}. {hint}"
                )

    def build(self, name: str, scope: str = "", called: bool = True, trail: tuple[str, ...] = ()) -> Any:
        """`trail` holds the keys whose values led here."""
        asker = self.bindings[trail[-1]].origin if trail else name
        kind, values, origins = self.kinds[name], {}, []
        defaults = plain_defaults(kind)
        for parameter in parameters(kind).values():
            if binding := self._find(scope, f"{name}.{parameter.name}"):
                values[parameter.name] = self._argument(binding, parameter, scope, trail)
                origins.append(self._source(binding))
            elif parameter.default is parameter.empty:
                raise InputError(f"{asker}: @{name} needs {name}.{parameter.name}, which nothing sets.")
            elif parameter.name in defaults:
                self.read[f"{name}.{parameter.name}"] = parameter.default
        if issubclass(kind, nnx.Module):  # the model makes one for each layer
            return functools.partial(kind, **values)
        if not called:
            raise InputError(f"{asker}: Write @{name}(), with the brackets.")
        try:
            return kind(**values)
        except InputError as error:
            named = [source for key, source in zip(values, origins, strict=True) if f"{name}.{key}" in str(error)]
            blamed = max(named, key=self.statements.index, default=None)
            raise InputError(f"{blamed.origin}: {error}" if blamed else str(error)) from error

    def text(self) -> str:
        """A gin file that alone gives what has been built."""
        macros = {key: each.value for key, each in self.bindings.items() if not each.parameter and key in self.read}
        macros |= {key: self.bindings[key].value for key in self._base_macros}
        groups = [[f"import {module.__name__}" for module in self.modules], _lines(macros)]
        owners = dict.fromkeys(key.rpartition(".")[0] for key in self.read if key not in macros)
        groups += [_lines({k: v for k, v in self.read.items() if k.rpartition(".")[0] == owner}) for owner in owners]
        return "\n\n".join("\n".join(group) for group in groups if group) + "\n"

    def _inherit(self, place: int, workdir: str | Path | None) -> None:
        if not (name := self.setting("Training", "start_from")):
            return
        run = None
        if workdir is not None:
            is_elsewhere = "Training.checkpoint_folder" in self.bindings
            folder = self.setting("Training", "checkpoint_folder") if is_elsewhere else None
            run = Run.at(workdir, Training(checkpoint_folder=folder).anchored().checkpoint_folder)
        self.statements[place:place] = map(self._with_full_name, inherited_bindings(open_start(name, run)))
        self.bindings = {each.key: each for each in self.statements}

    @property
    def _base_macros(self) -> list[str]:
        return [each.key for each in self.statements if not each.parameter and each.origin.startswith(str(_BASE))]

    def _find(self, scope: str, key: str) -> Binding | None:
        """The binding in the innermost scope that has one."""
        scopes = scope.split("/")
        keys = ("/".join([*scopes[:depth], key]).lstrip("/") for depth in range(len(scopes), -1, -1))
        return next((self.bindings[each] for each in keys if each in self.bindings), None)

    def _source(self, binding: Binding) -> Binding:
        """Where the value was written, at the end of a chain of macros."""
        return self._source(self.bindings[binding.value.name]) if isinstance(binding.value, Macro) else binding

    def _argument(self, binding: Binding, parameter: inspect.Parameter, scope: str, trail: tuple[str, ...]) -> Any:
        value = self._value_of(binding, scope, trail)
        source = self._source(binding)
        name = f"{source.origin}: {source.key}"
        if isinstance(value, BareWord):
            if not any(word in str(parameter.annotation) for word in ("Literal", "'str'", "str |")):
                raise InputError(f"{name}: {explain_bare_word(value.text)}")
            value = value.text
        return conform_setting(value, parameter, name)

    def _value_of(self, binding: Binding, scope: str, trail: tuple[str, ...]) -> Any:
        if binding.key in trail:
            raise InputError(f"{binding.origin}: {binding.key} depends on itself.")
        self.read[binding.key], trail = binding.value, (*trail, binding.key)

        def evaluate(value: Any) -> Any:
            match value:
                case Macro(name):
                    return self._value_of(self.bindings[name], scope, trail)
                case Reference(own_scope, name, called):
                    return self.build(self._full_name(name, binding), own_scope or scope, called, trail)
                case list() | tuple():
                    return tuple(map(evaluate, value))
                case dict():
                    return {key: evaluate(each) for key, each in value.items()}
            return value

        return evaluate(binding.value)

    def _full_name(self, name: str, binding: Binding) -> str:
        name = name.removeprefix("attnlab.")
        matches = [name] if name in self.kinds else [full for full in self.kinds if full.endswith(f".{name}")]
        if len({self.kinds[match] for match in matches}) != 1:
            hint = (
                f"Write one of {', '.join(matches)}."
                if matches
                else suggest(name, {*(k.rpartition(".")[2] for k in self.kinds)})
            )
            raise InputError(f"{binding.origin}: {name} is {'ambiguous' if matches else 'unknown'}. {hint}")
        return matches[0]

    def _with_full_name(self, binding: Binding) -> Binding:
        return (
            dataclasses.replace(binding, name=self._full_name(binding.name, binding)) if binding.parameter else binding
        )

    def _check_names(self) -> None:
        uses = [(use, binding) for binding in self.statements for use in _uses(binding.value)]
        macros = {use.name for use, _ in uses if isinstance(use, Macro)} | set(self._base_macros)
        scopes = {use.scope for use, _ in uses if isinstance(use, Reference) and use.scope}
        for binding in self.statements:
            if not binding.parameter and binding.key not in macros:
                keys = [f"{name}.{key}" for name in ("Model", "Data") for key in parameters(KINDS[name])]
                hint = suggest(binding.key, macros, or_list=False) or suggest(binding.key, keys, or_list=False)
                raise InputError(
                    f"{binding.origin}: nothing uses the macro {binding.key}. {hint or suggest('', macros)}"
                )
            if binding.parameter and binding.parameter not in (known := parameters(self.kinds[binding.name])):
                hint = suggest(binding.parameter, known)
                raise InputError(f"{binding.origin}: {binding.name} has no setting {binding.parameter}. {hint}")
            if binding.parameter and binding.scope and not any(f"{s}/".startswith(f"{binding.scope}/") for s in scopes):
                hint = suggest(binding.scope, scopes)
                raise InputError(
                    f"{binding.origin}: no reference has the scope {binding.scope}, of {binding.key}. {hint}"
                )
        for use, binding in uses:
            if isinstance(use, Reference):
                self._full_name(use.name, binding)
            elif use.name not in self.bindings:
                hint = suggest(use.name, [each.key for each in self.statements if not each.parameter])
                raise InputError(f"{binding.origin}: the macro %{use.name} is never set. {hint}")


def _last_of_each_name(modules: Iterable[ModuleType]) -> list[ModuleType]:
    """A run names a class with its module, so it can use only one file of each name."""
    by_name: dict[str, ModuleType] = {}
    for module in modules:
        earlier = by_name.get(module.__name__, module)
        if plugins_of(earlier).keys() - plugins_of(module).keys() and earlier.__file__ != module.__file__:
            raise InputError(f"One run cannot use both {earlier.__file__} and {module.__file__}. Rename one of them.")
        by_name[module.__name__] = module
    return list(by_name.values())


def _uses(value: Any) -> Iterator[Macro | Reference]:
    if isinstance(value, Macro | Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _uses(each)


def _lines(values: dict[str, Any]) -> list[str]:
    return [f"{key} = {literal(value)}" for key, value in values.items()]


def literal(value: Any) -> str:
    match value:
        case Macro(name):
            return f"%{name}"
        case Reference(scope, name, called):
            return f"@{scope}{'/' if scope else ''}{name}{'()' if called else ''}"
        case BareWord(text):
            return repr(text)
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case dict():
            return f"{{{', '.join(f'{key!r}: {literal(each)}' for key, each in value.items())}}}"
        case float() if math.isinf(value):
            return repr(value).replace("inf", "1e999")
    return repr(value)
