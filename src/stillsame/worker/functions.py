"""Targets that name a Python function."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import UsageError, users_mistake
from ..wording import suggestion

FUNCTION_KEYS = ("fresh", "reset", "save", "load", "generate")
_KEYS = ("model", "inputs", "prompt", "settings", *FUNCTION_KEYS)
_SHAPES = "Return a model, (model, inputs), or a dict with 'model' and 'inputs'."


def builder(spec: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    location, label = spec["location"], spec["label"]
    sys.argv = [location]  # a script that parses its arguments at import must not see ours
    with users_mistake(f"Importing {location} with {sys.executable}"):
        module = (
            _import_file(Path(location).absolute()) if spec["kind"] == "file" else _import_module(location)
        )
    function: Any = module
    for name in spec["function"].split("."):
        if not hasattr(function, name):
            known = [
                n for n, v in vars(function).items() if getattr(v, "__module__", None) == module.__name__
            ]
            raise UsageError(f"{location} has no function {name!r}. {suggestion(name, known)}")
        function = getattr(function, name)
    if not callable(function) or (hasattr(function, "forward") and not isinstance(function, type)):
        raise UsageError(
            f"{label} is a {type(function).__name__}, not a function. Name one that builds the model."
        )
    _check_arguments(function, spec["arguments"], label)
    return lambda: _parts(function(**spec["arguments"]), label)


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """So that its siblings import and its classes pickle."""
    root, names = path.parent.resolve(), [path.stem.replace(".", "_")]
    sys.path[:] = [str(root), *sys.path, str(Path.cwd())]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names.insert(0, root.name)
        root = root.parent
    if len(names) > 1:  # as part of its package, or its relative imports would fail
        sys.path.insert(0, str(root))
        return importlib.import_module(".".join(names[:-1] if path.stem == "__init__" else names))
    name = names[0]
    while name in sys.modules:
        name += "_"  # the file is named like a module in use, such as random.py
    found = importlib.util.spec_from_file_location(name, str(path))
    assert found is not None and found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _check_arguments(function: Any, arguments: dict[str, Any], label: str) -> None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some compiled functions have no signature; the call itself will complain
        return
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for name, value in arguments.items():
        if name not in named and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            raise UsageError(f"{label} takes no argument {name!r}. {suggestion(name, list(named))}")
        # The text "False" is true, so the opposite model would be checked.
        is_flag = name in named and (
            isinstance(named[name].default, bool) or named[name].annotation in (bool, "bool")
        )
        if is_flag and isinstance(value, str) and value.lower() in ("true", "false"):
            raise UsageError(f"{name}={value} would be passed as text. Write {name}={value.lower()}.")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise UsageError(f"{label} needs the argument {name}. Write {label},{name}=VALUE.")


def _parts(built: Any, label: str) -> dict[str, Any]:
    if isinstance(built, (tuple, list)):
        if len(built) != 2:
            raise UsageError(f"{label} returned {len(built)} values. {_SHAPES}")
        built = {"model": built[0], "inputs": built[1]}
    parts = dict(built) if isinstance(built, Mapping) else {"model": built}
    for key, value in parts.items():
        if key not in _KEYS:
            raise UsageError(f"{label} returned the unknown key {key!r}. {suggestion(str(key), list(_KEYS))}")
        if key in FUNCTION_KEYS and value is not None and not callable(value):
            raise UsageError(f"The {key!r} that {label} returned is not callable. Give a function.")
    if parts.get("prompt") is None and (parts.get("generate") or parts.get("settings")):
        raise UsageError(f"{label} returned no 'prompt' to decode from. Add one, as a list of token ids.")
    if not isinstance(parts.get("settings") or {}, Mapping):
        raise UsageError(f"The 'settings' that {label} returned are no dict. Give one like {{'top_k': 40}}.")
    model = parts.get("model")
    if not callable(model):
        what = "no model" if model is None else f"a {type(model).__name__} in place of a model"
        raise UsageError(f"{label} returned {what}. {_SHAPES}")
    return parts
