"""Targets that name a Python function."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from stillsame.cli.targets.importing import import_file, import_module
from stillsame.cli.targets.seeding import BUILD_SEED, seeded
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Target
from stillsame.cli.targets.user_code import running_user_code
from stillsame.errors import UsageError
from stillsame.wording import suggestion

_FUNCTION_KEYS = ("fresh", "reset", "save", "load", "generate")
_KEYS = ("model", "inputs", "prompt", "settings", *_FUNCTION_KEYS)
_SHAPES = "Return a model, (model, inputs), or a dict with 'model' and 'inputs'."
_JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}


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
    if not callable(model):
        what = "no model" if model is None else f"a {type(model).__name__} in place of a model"
        raise UsageError(f"{spec.label} returned {what}. {_SHAPES}")
    return parts
