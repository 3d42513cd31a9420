"""Imports users' modules. Files of one name in different folders each get their own module."""

import importlib
import sys
import weakref
from pathlib import Path
from types import ModuleType

from attnlab.errors import InputError
from attnlab.storage import user_code
from attnlab.storage.descriptions import plugins_of

_named_by_path: weakref.WeakSet[ModuleType] = weakref.WeakSet()


def import_module(name: str, beside: Path = Path()) -> ModuleType:
    """Imports a module, given the path of its file or its name.

    A name is looked for in `beside`, among the files that were imported by path, in the working folder, and last
    among the installed packages.
    """
    if name.endswith(".py"):
        path = Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"Cannot import {name}: there is no such file.")
        module = _import_from(path.parent, path.stem)
        _named_by_path.add(module)
        return module
    if _file_of(name, beside):
        return _import_from(beside, name)
    if sys.modules.get(name) in _named_by_path:
        return sys.modules[name]
    return _import_from(Path(), name)


def import_name(module: ModuleType) -> str:
    """The argument with which `import_module` gives this module in another process."""
    is_lone_file = "." not in module.__name__ and not hasattr(module, "__path__")
    return str(module.__file__) if is_lone_file else module.__name__


def _import_from(folder: Path, name: str) -> ModuleType:
    """Imports with `folder` first on the path, so that the module finds its neighbours as a script would."""
    folder = folder.resolve()
    _forget_namesakes(folder)
    for lasting_entry in (str(folder), str(Path.cwd())):  # for imports that the module makes later, in a function
        if lasting_entry not in sys.path:
            sys.path.append(lasting_entry)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {name}: {error}.") from error
    finally:
        sys.path.remove(str(folder))
    if (file := _file_of(name, folder)) and not _comes_from(module, file):
        raise InputError(f"Cannot import {file}: another module has the name {name}. Rename the file.")
    # The code is read now, before its file is edited or another module of the same name takes this one's place.
    for kind in plugins_of(module).values():
        user_code.code_of(kind)
    return module


def _forget_namesakes(folder: Path) -> None:
    """Unloads each user's module for which `folder` has another file, or Python would reuse the loaded one."""
    packages = set()
    for name, module in list(sys.modules.items()):
        if name != "__main__" and user_code.is_users(module):
            file = _file_of(name, folder)
            if file and not _comes_from(module, file):
                packages.add(_top_package(name))
    for name in list(sys.modules):
        if _top_package(name) in packages:
            del sys.modules[name]


def _top_package(name: str) -> str:
    package, _, _ = name.partition(".")
    return package


def _file_of(name: str, folder: Path) -> Path | None:
    """The file in `folder` that would define the package or module of that name."""
    stem = folder.joinpath(*name.split("."))
    candidates = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
    return next((path for path in candidates if path.is_file()), None)


def _comes_from(module: ModuleType, file: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == file.resolve()
