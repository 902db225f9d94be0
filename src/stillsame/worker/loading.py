"""Builds the target, and finds out which framework it is written in."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import UsageError, one_line, users_mistake
from ..portable import parcels
from ..portable.framework import Framework
from ..portable.generators import seed_all
from ..portable.reachable import named_modules
from ..portable.values import map_arrays, tensors_in
from . import functions, pretrained
from .facts import placement
from .running import Arguments
from .stage import Stage

_FRAMEWORKS = {"torch": ("pytorch", "Torch"), "mxnet": ("gluon", "Gluon")}


def load_target(
    spec: str, seed: int, device: str | None, trust: dict[str, bool]
) -> tuple[Stage, dict[str, Any]]:
    """`spec` is JSON text, as the user's arguments may hold any key."""
    wanted, frameworks = json.loads(spec), _installed()
    seed_all(frameworks, seed)
    build = pretrained.builder(wanted, trust) if wanted["kind"] == "pretrained" else functions.builder(wanted)
    seed_all(frameworks, seed)
    with users_mistake(wanted["label"]):
        target = build()
    seeds = itertools.count(seed + 1)

    def build_again() -> Any:
        # Another seed, as in the program that loads the checkpoint: unsaved random state has to show.
        seed_all(frameworks, next(seeds))
        return build()["model"]

    target["fresh"] = target.get("fresh") or build_again
    framework = _framework_of(target, frameworks)
    if device is not None:
        _move(framework, target, device)
    stage, model = Stage(framework, frameworks, target), target["model"]
    parameters = framework.parameters(model)
    modules = named_modules(framework, model)
    return stage, {
        "state": stage.kept(model),
        "inputs": None if target.get("inputs") is None else stage.shared(_as_inputs(target["inputs"])),
        "functions": [name for name in functions.FUNCTION_KEYS if target.get(name) is not None],
        "decoding": parcels.packed(framework, {n: target.get(n) for n in ("prompt", "settings")}, []),
        "type": type(model).__name__,
        "parameters": parameters and [[p.name, int(p.kind), p.default is not p.empty] for p in parameters],
        "takes_indices": any(framework.table_rows(module) for module in modules.values()),
        "transformers": pretrained.described(model),
        "notes": target.get("notes", []),
        "loaded": target.get("loaded", {}),
    }


def _installed() -> list[Framework]:
    """They are imported before the user's code, so that what it builds at import is seeded too."""
    found = []
    for library, (package, name) in _FRAMEWORKS.items():
        if importlib.util.find_spec(library) is not None:
            with suppress(Exception):  # if the target needs a broken one, its own import will say so
                importlib.import_module(library)
                found.append(getattr(importlib.import_module(f".{package}", __package__), name)())
    return found


def _framework_of(target: dict[str, Any], frameworks: list[Framework]) -> Framework:
    by_modules = (f for f in frameworks if named_modules(f, target["model"]))
    by_inputs = (f for f in frameworks if tensors_in(f, target.get("inputs")))
    return next(itertools.chain(by_modules, by_inputs, frameworks), Framework())


def _move(framework: Framework, target: dict[str, Any], device: str) -> None:
    model = target["model"]
    if not isinstance(model, framework.module_type):
        raise UsageError("--device needs a module, but the target gave a plain callable.")
    try:
        framework.move(model, device)
        device = placement(framework, named_modules(framework, model))[1]
        target["inputs"] = map_arrays(
            framework,
            lambda x: framework.copy(x, device=device) if isinstance(x, framework.tensor_type) else x,
            target.get("inputs"),
        )
    except Exception as error:  # each library has its own way of lacking a device
        raise UsageError(
            f"--device {device} cannot be used in that environment ({one_line(error, 100)}). "
            "Name a device that it has, such as cpu or cuda:0."
        ) from None


def _as_inputs(given: Any) -> Arguments:
    if type(given) is tuple:  # not a named tuple: a PackedSequence is one argument
        return Arguments(given, {})
    return Arguments((), dict(given)) if isinstance(given, Mapping) else Arguments((given,), {})
