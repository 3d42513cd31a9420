"""Reads gin files and --set flags into statements that remember where they came from."""

import dataclasses
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gin import config_parser

from attnlab.cli.importing import import_module
from attnlab.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str


@dataclasses.dataclass(frozen=True)
class Reference:
    scope: str
    name: str
    called: bool


@dataclasses.dataclass(frozen=True)
class BareWord:
    """An unquoted value. It passes only as a string on the command line, where the shell eats quotes."""

    text: str


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/name.parameter = value`, or with no parameter a macro."""

    scope: str
    name: str
    parameter: str
    value: Any
    origin: str
    from_flag: bool = False
    folder: Path = Path()  # which its relative paths to other configs start from

    @property
    def key(self) -> str:
        return f"{self.scope}/{self.name}.{self.parameter}".strip("/.")


type Statement = Binding | ModuleType  # a module is an import


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        scope, _, name = scoped_configurable_name.rpartition("/")
        return Reference(scope, name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """Looks in `beside`, then among the shipped configs."""
    for path in (beside / Path(name).expanduser(), SHIPPED / name):
        if path.exists() and not path.is_dir():
            return path
    nearby = [str(Path(name).parent / path.name) for path in (beside / name).parent.glob("*.gin")]
    shipped = [str(path.relative_to(SHIPPED)) for path in (SHIPPED / "configs").rglob("*.gin")]
    raise InputError(f"There is no config file {name}. {suggest(str(name), nearby + shipped)}")


def read_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Statement]:
    if path.resolve() in including:
        raise InputError(f"{path} includes itself.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}.") from error
    for statement in _statements(text, str(path)):
        origin = f"{path}:{statement.location.line_num}"
        try:
            if isinstance(statement, config_parser.IncludeStatement):
                included = find_config(statement.filename, path.parent)
            elif isinstance(statement, config_parser.ImportStatement):
                yield import_module(statement.module, path.parent)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error
        if isinstance(statement, config_parser.IncludeStatement):
            yield from read_file(included, (*including, path.resolve()))
        elif isinstance(statement, config_parser.BindingStatement):
            yield _binding(statement, origin, folder=path.parent)


def read_flag(text: str, flag: str = "--set") -> Binding:
    origin, (key, equals, value) = f"{flag} {text}", text.partition("=")
    if not equals or not value.strip():
        raise InputError(f"{origin}: expected NAME=VALUE, such as STEPS=500 or Model.layers=2.")
    try:
        statements = _statements(text, origin, numbered=False)
    except InputError:
        if re.match(r"""\s*['"\[({@%]""", value):
            raise
        [statement] = _statements(f"{key}=0", origin, numbered=False)
        statements = [statement._replace(value=BareWord(value.strip()))]
    if len(statements) != 1:
        raise InputError(f"{origin}: give one binding to each flag.")
    return _binding(statements[0], origin, from_flag=True)


def explain_bare_word(word: str) -> str:
    constants = {"true": "True", "false": "False", "none": "None", "null": "None", "inf": "1e999"}
    if word.lower() in constants:
        return f"Write {constants[word.lower()]}, not {word}."
    name = word[0].upper() + word[1:].removesuffix("()")
    return (
        f"{word} is not a value. Write '{word}' for a string, @{name}() for an object, or %{word.upper()} for a macro."
    )


def _binding(parsed: config_parser.BindingStatement, origin: str, **where: Any) -> Binding:
    return Binding(parsed.scope, parsed.selector, parsed.arg_name, parsed.value, origin, **where)


def _statements(text: str, where: str, numbered: bool = True) -> list[Any]:
    try:
        return list(config_parser.ConfigParser(text, _Delegate()))
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError) as error:
        number = error.args[1][0] if isinstance(error, tokenize.TokenError) else getattr(error, "lineno", None)
        lines = text.splitlines()
        line = lines[min(number, len(lines)) - 1].strip() if number else ""
        place = f"{where}:{number}: {line}" if numbered and number else where
        raise InputError(f"{place}: {_cause(line, str(error.args[0]))}") from error


def _cause(line: str, message: str) -> str:
    """Gin says little more than that it could not parse."""
    if "unterminated" in message:
        return "A string is not closed."
    if "EOF in multi-line" in message:
        return "A bracket is not closed."
    value = re.sub(r"""'[^']*'|"[^"]*"|#.*|[@%][\w./]+""", "", line.partition("=")[2])
    words = [word for word in re.findall(r"(?<![\w.])[^\W\d][\w./]*", value) if word not in ("True", "False", "None")]
    if re.search(r"@[\w./]+\([^)]", line):
        return "A reference takes no arguments. Bind each on its own, as in Window.size = 64."
    if re.search("[\u2018\u2019\u201c\u201d]", value):
        return "Use straight quotes, not curly ones."
    return explain_bare_word(words[0]) if words else f"{message.splitlines()[0].rstrip('.')}. Expected NAME = VALUE."
