"""Imports a target's file or module so that its siblings import and its classes pickle."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from stillsame.cli.targets.seeding import seeded
from stillsame.cli.targets.user_code import UserCodeError, running_user_code
from stillsame.errors import UsageError

# The folders that targets have put on sys.path.
_target_folders: set[Path] = set()


def import_file(location: str) -> ModuleType:
    path = Path(location).absolute()
    root = path.parent.resolve()
    _search_first(root)
    names = [path.stem.replace(".", "_")]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names.insert(0, root.name)
        root = root.parent
    with _importing(location):
        if len(names) == 1:
            return _execute(path, names[0])
        # Imported as part of its package, or its relative imports would fail.
        _search_first(root)
        package = importlib.import_module(".".join(names[:-1]))
        return package if path.stem == "__init__" else _execute(path, ".".join(names))


def import_module(name: str) -> ModuleType:
    _search_first(Path.cwd().resolve())
    try:
        with _importing(name):
            return importlib.import_module(name)
    except UserCodeError as error:
        missing = error.__cause__
        if isinstance(missing, ModuleNotFoundError) and f"{name}.".startswith(f"{missing.name}."):
            raise UsageError(
                f"There is no module {missing.name}. Install it, run from the folder that holds it, "
                "or give a file, as in model.py:build."
            ) from None
        raise


@contextmanager
def _importing(label: str) -> Iterator[None]:
    # A script that parses its arguments at import must not see ours.
    arguments, sys.argv = sys.argv, [label]
    try:
        with seeded(), running_user_code(f"Importing {label}"):
            yield
    finally:
        sys.argv = arguments


def _execute(path: Path, name: str) -> ModuleType:
    while name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        if file and Path(file).resolve() == path.resolve():
            return sys.modules[name]
        name += "_"  # the file is named like a module in use, such as random.py
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_first(folder: Path) -> None:
    """Put `folder` first on the path, and forget an earlier target's modules that it has its own copy of.

    Otherwise new/model.py would import old/layers.py, and two different models would be `same`.
    """
    earlier = _target_folders - {folder}
    # pkgutil does not list packages that lack an __init__.py.
    names = {module.name for module in pkgutil.iter_modules([str(folder)])}
    names.update(child.name for child in folder.glob("*") if child.name.isidentifier())
    stale = {name for name in names if name in sys.modules and _folder_of(sys.modules[name]) in earlier}
    for name in list(sys.modules):
        if name.partition(".")[0] in stale:
            del sys.modules[name]
    _target_folders.add(folder)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    # As under `python -m`, the project that the command is run from can be imported.
    _target_folders.add(Path.cwd().resolve())
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _folder_of(module: ModuleType) -> Path | None:
    place = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    return Path(place).parent.resolve() if place else None
