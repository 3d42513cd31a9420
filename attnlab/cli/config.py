"""Builds descriptions from gin statements, and refuses what gin would let pass in silence.

Gin only parses. The values are worked out here, with no global state, so that each error knows its file and line,
each value is checked against its type, and a sweep can hold many configs at once.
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

import attnlab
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
from attnlab.data.locations import is_hub_name
from attnlab.errors import InputError, suggest
from attnlab.storage.descriptions import built_in, conform_setting, parameters, plain_defaults, plugins_of
from attnlab.storage.runs import Run
from attnlab.training.base import open_base, pinned_name
from attnlab.training.experiment import Experiment, Training

# The classes that a gin file may name without importing them.
KINDS: dict[str, type] = {name: kind for name in attnlab.__all__ if (kind := built_in(name))}
_BASE = SHIPPED / "configs" / "base.gin"


def read_configs(names: Iterable[str | Path]) -> list[Statement]:
    return [statement for name in names for statement in read_file(find_config(name))]


class Config:
    """A set of bindings, from which descriptions are built.

    Settings apply in this order: configs/base.gin, those of the model that training starts from, then the given
    statements. The last binding of a key holds. A key is a macro, such as STEPS, or a setting, such as Window.size.

    Attributes:
        modules: the user's modules that the statements import.
        statements: all bindings, in order.
        bindings: the binding that holds for each key.
        read: each key that has been used so far, with its value as gin would write it. Defaults are included.
    """

    def __init__(
        self, statements: Iterable[Statement], kinds: Mapping[str, type] = KINDS, workdir: str | Path | None = None
    ) -> None:
        """If `workdir` holds a run to continue, the model that training starts from is the one that it recorded."""
        defaults = list(read_file(_BASE))
        statements = [*defaults, *statements]
        self.modules = _last_of_each_name(each for each in statements if isinstance(each, ModuleType))
        self.kinds = dict(kinds)
        for module in self.modules:
            self.kinds |= {f"{module.__name__}.{name}": kind for name, kind in plugins_of(module).items()}
        self.statements = [self._with_full_name(each) for each in statements if isinstance(each, Binding)]
        self.bindings = {binding.key: binding for binding in self.statements}
        self.read: dict[str, Any] = {}
        self._base_revision: str | int | None = None
        self._check_names()
        if "Training.start_from" in self.bindings:
            self._inherit_from_base(len(defaults), workdir)

    def experiment(self) -> Experiment:
        experiment = Experiment(
            model=self.build("Model"),
            data=self.build("Data"),
            objective=self.build("Objective"),
            optimizer=self.build("Optimizer"),
            training=self.build("Training"),
        )
        # `text` must repeat the run from any folder and at any later time, so it gets absolute paths and a commit.
        for part in (experiment.data, experiment.training):
            for name, value in vars(part.anchored()).items():
                if value != getattr(part, name):
                    self.read[f"{type(part).__name__}.{name}"] = value
        base = experiment.training.start_from
        if base and (pinned := pinned_name(base, self._base_revision)) != base:
            self.read["Training.start_from"] = pinned
        return experiment

    def setting(self, name: str, parameter: str) -> Any:
        """The value of one bound setting, without building the rest of its class."""
        return self._argument(self.bindings[f"{name}.{parameter}"], parameters(self.kinds[name])[parameter])

    def override[T](self, stored: T) -> T:
        """A stored description, with whatever the flags set in it or in its parts."""
        if isinstance(stored, tuple):
            return tuple(map(self.override, stored))  # type: ignore[return-value]
        name = next((name for name, kind in self.kinds.items() if kind is type(stored)), None)
        if name is None or not dataclasses.is_dataclass(stored):
            return stored
        changes = {}
        for key, parameter in parameters(type(stored)).items():
            binding = self.bindings.get(f"{name}.{key}")
            if binding and binding.from_flag:
                changes[key] = self._argument(binding, parameter)
            else:
                changes[key] = self.override(getattr(stored, key))
        return dataclasses.replace(stored, **changes)  # type: ignore[type-var]

    def require_flags_read(self, elsewhere: Container[str] = ()) -> None:
        """Refuses a flag that has had no effect. The keys in `elsewhere` count as read."""
        for binding in self.statements:
            if binding.from_flag and binding.key not in self.read and binding.key not in elsewhere:
                subject = f"@{binding.name}" if binding.parameter else f"%{binding.key}"
                hint = suggest(binding.key, self.read, or_list=False)
                raise InputError(
                    f"{binding.origin}: nothing in this run reads {binding.key}, as it uses no {subject}. {hint}"
                )

    def build(self, name: str, scope: str = "", called: bool = True, trail: tuple[str, ...] = ()) -> Any:
        """The value of the reference `@scope/name()`. For a layer, it is the class with its settings bound.

        Args:
            called: whether the reference was written with brackets.
            trail: the keys whose values led to this reference, outermost first.
        """
        referrer = self.bindings[trail[-1]].origin if trail else name
        kind = self.kinds[name]
        defaults = plain_defaults(kind)
        values = {}
        sources = {}  # for each key, the binding in which its value was written
        for parameter in parameters(kind).values():
            key = f"{name}.{parameter.name}"
            if binding := self._find(scope, key):
                values[parameter.name] = self._argument(binding, parameter, scope, trail)
                sources[key] = self._source(binding)
            elif parameter.default is parameter.empty:
                raise InputError(f"{referrer}: @{name} needs {key}, which nothing sets.")
            elif parameter.name in defaults:
                self.read[key] = parameter.default

        if issubclass(kind, nnx.Module):  # the model constructs one for each layer
            return functools.partial(kind, **values)
        if not called:
            raise InputError(f"{referrer}: Write @{name}(), with the brackets.")
        try:
            return kind(**values)
        except InputError as error:
            # Of the settings that the message names, the one that was bound last is taken to be at fault.
            named = [source for key, source in sources.items() if key in str(error)]
            at_fault = max(named, key=self.statements.index, default=None)
            raise InputError(f"{at_fault.origin}: {error}" if at_fault else str(error)) from error

    def text(self) -> str:
        """A gin file that alone gives what has been built: the imports, the macros, and a paragraph for each class."""
        macros = {key: each.value for key, each in self.bindings.items() if not each.parameter and key in self.read}
        macros |= {key: self.bindings[key].value for key in self._standard_macros}
        settings_by_class: dict[str, dict[str, Any]] = {}
        for key, value in self.read.items():
            if key not in macros:
                scoped_class, _, _ = key.rpartition(".")
                settings_by_class.setdefault(scoped_class, {})[key] = value
        imports = [f"import {module.__name__}" for module in self.modules]
        paragraphs = [imports, _lines(macros), *map(_lines, settings_by_class.values())]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"

    def _inherit_from_base(self, index: int, workdir: str | Path | None) -> None:
        """Inserts the settings of the model that training starts from at `index` among the statements."""
        if not (name := self.setting("Training", "start_from")):
            return
        run = None
        if workdir is not None:
            has_folder = "Training.checkpoint_folder" in self.bindings
            folder = self.setting("Training", "checkpoint_folder") if has_folder else None
            run = Run.at(workdir, Training(checkpoint_folder=folder).anchored().checkpoint_folder)
        base = open_base(name, run)
        self.statements[index:index] = map(self._with_full_name, inherited_bindings(base))
        self.bindings = {each.key: each for each in self.statements}
        if is_hub_name(name):
            self._base_revision = base.revision()

    @property
    def _standard_macros(self) -> list[str]:
        """The macros that configs/base.gin defines."""
        return [each.key for each in self.statements if not each.parameter and each.origin.startswith(str(_BASE))]

    def _find(self, scope: str, key: str) -> Binding | None:
        """The binding of `key` in the innermost scope that has one."""
        scopes = scope.split("/")
        for depth in range(len(scopes), -1, -1):
            scoped_key = "/".join([*scopes[:depth], key]).lstrip("/")
            if scoped_key in self.bindings:
                return self.bindings[scoped_key]
        return None

    def _source(self, binding: Binding) -> Binding:
        """The binding in which the value was written, at the end of any chain of macros."""
        return self._source(self.bindings[binding.value.name]) if isinstance(binding.value, Macro) else binding

    def _argument(
        self, binding: Binding, parameter: inspect.Parameter, scope: str = "", trail: tuple[str, ...] = ()
    ) -> Any:
        """The value of a binding, checked against the type of the parameter that it sets."""
        value = self._evaluate(binding, scope, trail)
        source = self._source(binding)
        name = f"{source.origin}: {source.key}"
        if isinstance(value, BareWord):
            takes_a_string = any(word in str(parameter.annotation) for word in ("Literal", "'str'", "str |"))
            if not takes_a_string:
                raise InputError(f"{name}: {explain_bare_word(value.text)}")
            value = value.text
        return conform_setting(value, parameter, name)

    def _evaluate(self, binding: Binding, scope: str, trail: tuple[str, ...]) -> Any:
        """The value of a binding, with its macros looked up and its references built."""
        if binding.key in trail:
            raise InputError(f"{binding.origin}: {binding.key} depends on itself.")
        self.read[binding.key] = binding.value
        trail = (*trail, binding.key)

        def evaluate(value: Any) -> Any:
            match value:
                case Macro(name):
                    return self._evaluate(self.bindings[name], scope, trail)
                case Reference(own_scope, name, called):
                    return self.build(self._full_name(name, binding), own_scope or scope, called, trail)
                case list() | tuple():
                    return tuple(map(evaluate, value))
                case dict():
                    return {key: evaluate(each) for key, each in value.items()}
            return value

        return evaluate(binding.value)

    def _full_name(self, name: str, binding: Binding) -> str:
        """A class's name in `kinds`. A user's class may be written without its module if that is unambiguous."""
        name = name.removeprefix("attnlab.")
        if name in self.kinds:
            return name
        matches = [full_name for full_name in self.kinds if full_name.endswith(f".{name}")]
        if not matches:
            short_names = {full_name.split(".")[-1] for full_name in self.kinds}
            raise InputError(f"{binding.origin}: {name} is unknown. {suggest(name, short_names)}")
        if len({self.kinds[match] for match in matches}) > 1:
            raise InputError(f"{binding.origin}: {name} is ambiguous. Write one of {', '.join(matches)}.")
        return matches[0]

    def _with_full_name(self, binding: Binding) -> Binding:
        if not binding.parameter:
            return binding
        return dataclasses.replace(binding, name=self._full_name(binding.name, binding))

    def _check_names(self) -> None:
        """Refuses a misspelt macro, scope, class or setting, even in a binding that nothing would read."""
        uses = [(use, binding) for binding in self.statements for use in _uses(binding.value)]
        used_macros = {use.name for use, _ in uses if isinstance(use, Macro)} | set(self._standard_macros)
        used_scopes = {use.scope for use, _ in uses if isinstance(use, Reference) and use.scope}
        for binding in self.statements:
            if binding.parameter:
                _require_known_setting(binding, self.kinds[binding.name])
                _require_used_scope(binding, used_scopes)
            else:
                _require_used_macro(binding, used_macros)
        for use, binding in uses:
            if isinstance(use, Reference):
                self._full_name(use.name, binding)
            elif use.name not in self.bindings:
                hint = suggest(use.name, [each.key for each in self.statements if not each.parameter])
                raise InputError(f"{binding.origin}: the macro %{use.name} is never set. {hint}")


def _require_known_setting(binding: Binding, kind: type) -> None:
    if binding.parameter not in parameters(kind):
        hint = suggest(binding.parameter, parameters(kind))
        raise InputError(f"{binding.origin}: {binding.name} has no setting {binding.parameter}. {hint}")


def _require_used_scope(binding: Binding, used_scopes: set[str]) -> None:
    if binding.scope and not any(f"{scope}/".startswith(f"{binding.scope}/") for scope in used_scopes):
        hint = suggest(binding.scope, used_scopes)
        raise InputError(f"{binding.origin}: no reference has the scope {binding.scope}, of {binding.key}. {hint}")


def _require_used_macro(binding: Binding, used_macros: set[str]) -> None:
    if binding.key in used_macros:
        return
    settings = [f"{name}.{key}" for name in ("Model", "Data") for key in parameters(KINDS[name])]
    nearest_macro = suggest(binding.key, used_macros, or_list=False)
    nearest_setting = suggest(binding.key, settings, or_list=False)
    hint = nearest_macro or nearest_setting or suggest("", used_macros)
    raise InputError(f"{binding.origin}: nothing uses the macro {binding.key}. {hint}")


def _last_of_each_name(modules: Iterable[ModuleType]) -> list[ModuleType]:
    """A run names a class with its module, so it can use only one file of each name."""
    by_name: dict[str, ModuleType] = {}
    for module in modules:
        earlier = by_name.get(module.__name__, module)
        lost_classes = plugins_of(earlier).keys() - plugins_of(module).keys()
        if lost_classes and earlier.__file__ != module.__file__:
            raise InputError(f"One run cannot use both {earlier.__file__} and {module.__file__}. Rename one of them.")
        by_name[module.__name__] = module
    return list(by_name.values())


def _uses(value: Any) -> Iterator[Macro | Reference]:
    """The macros and references within a value."""
    if isinstance(value, Macro | Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _uses(each)


def _lines(values: dict[str, Any]) -> list[str]:
    return [f"{key} = {literal(value)}" for key, value in values.items()]


def literal(value: Any) -> str:
    """A value as a gin file writes it."""
    match value:
        case Macro(name):
            return f"%{name}"
        case Reference(scope, name, called):
            scoped_name = f"{scope}/{name}" if scope else name
            return f"@{scoped_name}()" if called else f"@{scoped_name}"
        case BareWord(text):
            return repr(text)
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case dict():
            entries = [f"{key!r}: {literal(each)}" for key, each in value.items()]
            return "{" + ", ".join(entries) + "}"
        case float() if math.isinf(value):
            return repr(value).replace("inf", "1e999")
    return repr(value)
