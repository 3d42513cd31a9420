"""Reads gin files and --set flags into statements that remember where they came from."""

import contextlib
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
    """`%name`"""

    name: str


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name`, or `@scope/name()` if it is called."""

    scope: str
    name: str
    called: bool


@dataclasses.dataclass(frozen=True)
class BareWord:
    """An unquoted value. It is accepted as a string on the command line alone, where the shell removes quotes."""

    text: str


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/name.parameter = value`, or the definition of a macro if `parameter` is empty."""

    scope: str
    name: str
    parameter: str
    value: Any
    origin: str  # the file and line, or the flag, for messages
    from_flag: bool = False
    folder: Path = Path()  # relative paths to other configs start from here

    @property
    def key(self) -> str:
        return f"{self.scope}/{self.name}.{self.parameter}".strip("/.")


type Statement = Binding | ModuleType  # an `import` statement is represented by its module


class _Delegate(config_parser.ParserDelegate):
    """Makes gin's parser return references and macros as they are written, without looking them up."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        scope, _, name = scoped_configurable_name.rpartition("/")
        return Reference(scope, name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """The path of a config file. It is looked for in the folder `beside`, then among the shipped configs."""
    for path in (beside / Path(name).expanduser(), SHIPPED / name):
        if path.exists() and not path.is_dir():
            return path
    nearby = [str(Path(name).parent / path.name) for path in (beside / name).parent.glob("*.gin")]
    shipped = [str(path.relative_to(SHIPPED)) for path in (SHIPPED / "configs").rglob("*.gin")]
    raise InputError(f"There is no config file {name}. {suggest(str(name), nearby + shipped)}")


def read_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Statement]:
    """The statements of a file and of those that it includes. `including` holds the files that led to this one."""
    if path.resolve() in including:
        raise InputError(f"{path} includes itself.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}.") from error
    for statement in _parse(text, str(path)):
        origin = f"{path}:{statement.location.line_num}"
        if isinstance(statement, config_parser.IncludeStatement):
            with _errors_from(origin):
                included = find_config(statement.filename, path.parent)
            yield from read_file(included, (*including, path.resolve()))
        elif isinstance(statement, config_parser.ImportStatement):
            with _errors_from(origin):
                module = import_module(statement.module, path.parent)
            yield module
        elif isinstance(statement, config_parser.BindingStatement):
            yield _binding(statement, origin, folder=path.parent)


def read_flag(text: str, flag: str = "--set") -> Binding:
    """The binding in a flag's NAME=VALUE. A value that gin cannot parse is kept as a `BareWord`."""
    origin = f"{flag} {text}"
    key, equals, value = text.partition("=")
    if not equals or not value.strip():
        raise InputError(f"{origin}: expected NAME=VALUE, such as STEPS=500 or Model.layers=2.")
    try:
        statements = _parse(text, origin, numbered=False)
    except InputError:
        is_meant_as_gin = re.match(r"""\s*['"\[({@%]""", value)
        if is_meant_as_gin:
            raise
        [statement] = _parse(f"{key}=0", origin, numbered=False)
        statements = [statement._replace(value=BareWord(value.strip()))]
    if len(statements) != 1:
        raise InputError(f"{origin}: give one binding to each flag.")
    return _binding(statements[0], origin, from_flag=True)


def explain_bare_word(word: str) -> str:
    """A message that says how to write what an unquoted word was probably meant to be."""
    constants = {"true": "True", "false": "False", "none": "None", "null": "None", "inf": "1e999"}
    if word.lower() in constants:
        return f"Write {constants[word.lower()]}, not {word}."
    name = word[0].upper() + word[1:].removesuffix("()")
    return (
        f"{word} is not a value. Write '{word}' for a string, @{name}() for an object, or %{word.upper()} for a macro."
    )


@contextlib.contextmanager
def _errors_from(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _binding(parsed: config_parser.BindingStatement, origin: str, **where: Any) -> Binding:
    return Binding(parsed.scope, parsed.selector, parsed.arg_name, parsed.value, origin, **where)


def _parse(text: str, origin: str, numbered: bool = True) -> list[Any]:
    """Gin's statements in a text. If `numbered`, an error quotes its line."""
    try:
        return list(config_parser.ConfigParser(text, _Delegate()))
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError) as error:
        number = _line_number(error)
        lines = text.splitlines()
        line = lines[min(number, len(lines)) - 1].strip() if number else ""
        place = f"{origin}:{number}: {line}" if numbered and number else origin
        raise InputError(f"{place}: {_likely_cause(line, str(error.args[0]))}") from error


def _line_number(error: Exception) -> int | None:
    if isinstance(error, tokenize.TokenError):
        _, (line, _) = error.args
        return line
    return getattr(error, "lineno", None)


def _likely_cause(line: str, message: str) -> str:
    """Guesses what is wrong with a line, since gin says little more than that it could not parse it."""
    if "unterminated" in message:
        return "A string is not closed."
    if "EOF in multi-line" in message:
        return "A bracket is not closed."
    if re.search(r"@[\w./]+\([^)]", line):
        return "A reference takes no arguments. Bind each on its own, as in Window.size = 64."
    _, _, value = line.partition("=")
    rest = re.sub(r"""'[^']*'|"[^"]*"|#.*|[@%][\w./]+""", "", value)  # without strings, comments, references and macros
    if re.search("[\u2018\u2019\u201c\u201d]", rest):
        return "Use straight quotes, not curly ones."
    for word in re.findall(r"(?<![\w.])[^\W\d][\w./]*", rest):
        if word not in ("True", "False", "None"):
            return explain_bare_word(word)
    return f"{message.splitlines()[0].rstrip('.')}. Expected NAME = VALUE."
