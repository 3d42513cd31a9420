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
    """A module by the path of its file, or by its name.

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
    """The modules that it imports in turn are looked for in `folder` first, as a script's are."""
    folder = folder.resolve()
    _forget_namesakes(folder)
    sys.path.extend(each for each in dict.fromkeys((str(folder), str(Path.cwd()))) if each not in sys.path)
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
    for kind in plugins_of(module).values():
        user_code.code_of(kind)  # now, before a namesake takes this module's place or its file is edited
    return module


def _forget_namesakes(folder: Path) -> None:
    """Python would give the module that it already has, though `folder` holds another file of that name."""
    packages = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if name != "__main__"
        and user_code.is_users(module)
        and (file := _file_of(name, folder))
        and not _comes_from(module, file)
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _file_of(name: str, folder: Path) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))), None)


def _comes_from(module: ModuleType, file: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == file.resolve()
