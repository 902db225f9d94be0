"""Targets that name a Python function, and the import of its file or module."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from stillsame.backends.registry import runtime_of
from stillsame.errors import UsageError
from stillsame.targets.seeding import BUILD_SEED, seeded
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target
from stillsame.targets.user_code import UserCodeError, running_user_code
from stillsame.wording import suggestion

_FUNCTION_KEYS = ("fresh", "reset", "save", "load", "generate")
_KEYS = ("model", "inputs", "prompt", "settings", *_FUNCTION_KEYS)
_SHAPES = "Return a model, (model, inputs), or a dict with 'model' and 'inputs'."
_JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}
# The folders that targets have put on sys.path.
_target_folders: set[Path] = set()


def load_python(spec: TargetSpec) -> Target:
    module = import_file(spec.location) if spec.kind == "file" else import_module(spec.location)
    function = _find_function(module, spec)
    _check_arguments(function, spec)

    with seeded(), running_user_code(spec.label):
        built = function(**spec.arguments)
    target = Target(spec, **_parts(built, spec))
    target.notes.extend(
        f"{name}={value} was passed to {spec.label} as text. For Python's {value}, write {spelling}."
        for name, value in spec.arguments.items()
        if (spelling := _JSON_SPELLING.get(str(value))) and isinstance(value, str)
    )
    seeds = itertools.count(BUILD_SEED + 1)

    def build_again() -> Any:
        # Another seed, as in the program that loads the checkpoint: unsaved random state has to show.
        with seeded(next(seeds)):
            return _parts(function(**spec.arguments), spec)["model"]

    if target.fresh is None:
        target.fresh = build_again
    return target


def _find_function(module: ModuleType, spec: TargetSpec) -> Callable[..., Any]:
    found: Any = module
    for name in str(spec.function).split("."):
        if not hasattr(found, name):
            known = [
                key
                for key, value in getattr(found, "__dict__", {}).items()
                if callable(value) and getattr(value, "__module__", None) == module.__name__
            ]
            remedy = suggestion(name, known) if known else "Define one that returns the model."
            raise UsageError(f"{spec.location} has no function {name!r}. {remedy}")
        found = getattr(found, name)
    if isinstance(found, torch.nn.Module) or not callable(found):
        raise UsageError(
            f"{spec.label} is a {type(found).__name__}, not a function. Name one that builds the model."
        )
    function: Callable[..., Any] = found
    return function


def _check_arguments(function: Callable[..., Any], spec: TargetSpec) -> None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some compiled functions have no signature; the call itself will complain
        return
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name, value in spec.arguments.items():
        if name in named:
            is_flag = isinstance(named[name].default, bool) or named[name].annotation in (bool, "bool")
            # The text "False" is true, so the opposite model would be checked.
            if is_flag and isinstance(value, str) and value.lower() in ("true", "false"):
                raise UsageError(f"{name}={value} would be passed as text. Write {name}={value.lower()}.")
        elif not takes_any:
            remedy = suggestion(name, named) if named else "It takes none."
            raise UsageError(f"{spec.label} takes no argument {name!r}. {remedy}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in spec.arguments:
            raise UsageError(f"{spec.label} needs the argument {name}. Write {spec.label},{name}=VALUE.")


def _parts(built: Any, spec: TargetSpec) -> dict[str, Any]:
    if isinstance(built, Mapping):
        parts = dict(built)
    elif isinstance(built, tuple | list):
        if len(built) != 2:
            raise UsageError(f"{spec.label} returned {len(built)} values. {_SHAPES}")
        parts = {"model": built[0], "inputs": built[1]}
    else:
        parts = {"model": built}

    for key, value in parts.items():
        if key not in _KEYS:
            raise UsageError(f"{spec.label} returned the unknown key {key!r}. {suggestion(str(key), _KEYS)}")
        if key in _FUNCTION_KEYS and value is not None and not callable(value):
            raise UsageError(f"The {key!r} that {spec.label} returned is not callable. Give a function.")
    if parts.get("prompt") is None and (given := [k for k in ("generate", "settings") if parts.get(k)]):
        raise UsageError(
            f"{spec.label} returned {given[0]!r} but no 'prompt'. Add one, as a list of token ids."
        )
    if not isinstance(parts.get("settings") or {}, Mapping):
        raise UsageError(
            f"The 'settings' that {spec.label} returned are no dict. Give one like {{'top_k': 40}}."
        )
    model = parts.get("model")
    if not callable(model) and runtime_of(model) is None:
        what = "no model" if model is None else f"a {type(model).__name__} in place of a model"
        raise UsageError(f"{spec.label} returned {what}. {_SHAPES}")
    return parts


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
