"""Identifies a user's class by its code, so that a run notices when that code changes.

A class's digest covers its definition and all that it names, directly or not, in the user's own files. Comments,
docstrings, layout and the files' other definitions do not count.
"""

import ast
import functools
import importlib.util
import logging
import os
import site
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import xxhash

from attnlab.errors import InputError

logger = logging.getLogger(__name__)

ALLOW_CHANGES = "ATTNLAB_ALLOW_CHANGED_CODE"
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

type Digests = dict[str, str]  # by the name of each module that a class draws on


class _Code(NamedTuple):
    file: str
    digest: str


def digests(classes: Mapping[str, type]) -> dict[str, Digests]:
    """The digests of these classes, as model.json records them."""
    return {name: {module: code.digest for module, code in code_of(kind).items()} for name, kind in classes.items()}


def require_unchanged(recorded: Mapping[str, Digests], classes: Mapping[str, type], run: str) -> None:
    """Refuses a class whose code differs from that recorded by the run named `run`."""
    for name, kind in classes.items():
        if not recorded.get(name):
            continue
        files = [code.file for module, code in code_of(kind).items() if recorded[name].get(module) != code.digest]
        if not files:
            continue
        change = f"The code of {name}, in {' and '.join(files)}, is not the code that {run} was trained with."
        if os.environ.get(ALLOW_CHANGES) != "1":
            raise InputError(
                f"{change} Restore it, or train anew in another --workdir. "
                f"If it computes the same, set {ALLOW_CHANGES}=1."
            )
        _warn_once(change)


def is_users(module: ModuleType | None) -> bool:
    """Whether the module comes from a Python file outside the installed libraries."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_LIBRARY_FOLDERS):
        return False
    return _first_name(vars(module)["__name__"]) != "attnlab"


@functools.cache
def code_of(kind: type) -> dict[str, _Code]:
    """The file and the digest of each module that a class draws on, by the module's name.

    The files are read once for each class. The result is empty for a class that no file defines, as in a notebook.
    """
    home = sys.modules.get(kind.__module__)
    if not os.path.isfile(getattr(home, "__file__", None) or ""):
        return {}
    used: dict[ModuleType, set[str]] = {}  # the text of each statement that the class depends on
    visited = set()
    waiting: list[tuple[Any, str]] = [(home, _first_name(kind.__qualname__))]  # "*" stands for every name
    while waiting:
        module, name = waiting.pop()
        if (module, name) in visited:
            continue
        visited.add((module, name))
        for statement in _statements(Path(module.__file__).read_bytes()):
            if name == "*" or statement.defines & {name, "*"}:
                is_import = isinstance(statement.tree, ast.Import | ast.ImportFrom)
                texts = used.setdefault(module, set())
                if not is_import:
                    texts.add(statement.text)
                waiting += [(module, each) for each in statement.reads]
                waiting += _imports(statement.tree, module, name if is_import else "*")
    return {module.__name__: _Code(str(module.__file__), _digest(texts)) for module, texts in used.items()}


def _digest(statements: set[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(statements)).encode())


def _first_name(dotted_name: str) -> str:
    first, _, _ = dotted_name.partition(".")
    return first


class _Statement(NamedTuple):
    """A statement at the top level of a module."""

    tree: ast.stmt
    text: str
    defines: set[str]
    reads: set[str]  # of the module's global names


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if getattr(node, "body", None) == [] and not isinstance(node, ast.Module):
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node


@functools.cache
def _statements(source: bytes) -> list[_Statement]:
    """The top-level statements of a file, in a standard layout and without docstrings."""
    statements = []
    for tree in _WithoutDocstrings().visit(ast.parse(source)).body:
        text = ast.unparse(tree)
        table = symtable.symtable(text, "module", "exec")
        defines = {each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_imported()}
        if isinstance(tree, ast.ImportFrom) and tree.names[0].name == "*":
            defines.add("*")
        defines |= _changed_in_place(tree)
        statements.append(_Statement(tree, text, defines, reads=set(_global_reads([table]))))
    return statements


def _changed_in_place(statement: ast.stmt) -> set[str]:
    """The names in the targets of an assignment such as `SIZES["far"] = 512`."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _global_reads(tables: Iterable[symtable.SymbolTable]) -> Iterator[str]:
    for table in tables:
        yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
        yield from _global_reads(table.get_children())


def _imports(statement: ast.stmt, module: ModuleType, wanted: str) -> list[tuple[Any, str]]:
    """Where in the user's other modules the name `wanted` comes from. "*" stands for every name."""
    found = []
    for node in ast.walk(statement):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            if alias.name != "*" and wanted not in ("*", alias.asname or _first_name(alias.name)):
                continue
            if isinstance(node, ast.Import):
                found.append((alias.name, "*"))
            else:
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                name = wanted if alias.name == "*" else alias.name
                found += [(source, name), (f"{source}.{name}", "*")]
    return [(sys.modules[source], name) for source, name in found if is_users(sys.modules.get(source))]


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
