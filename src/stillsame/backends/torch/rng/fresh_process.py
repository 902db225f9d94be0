"""Runs a function of the user's in a new interpreter."""

from __future__ import annotations

import importlib.util
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing import spawn
from pathlib import Path
from typing import Any, cast

from stillsame.backends.remote import same_environment
from stillsame.backends.torch.rng.functions import of_function
from stillsame.core.capabilities.rng import Sample, Take
from stillsame.errors import UsageError, one_line

_REMEDY = "Define it at the top level of a file, or leave out processes=."


@dataclass(frozen=True)
class Parcel:
    """What a new process needs to find the functions. They are unpickled only once it can."""

    functions: bytes
    path: list[str]
    arguments: list[str]
    main: dict[str, str]
    files: dict[str, str]
    """By module name. A test runner may load a module that no import would find."""

    @classmethod
    def of(cls, fn: Callable[[], object], seed: Callable[[int], object] | None) -> Parcel:
        if same_environment.is_serving():
            raise UsageError(
                "reproducible(processes=...) is called while a new process imports your file. "
                'Put the call under `if __name__ == "__main__":`.'
            )
        for name, function in (("fn", fn), ("seed", seed)):
            try:
                pickle.dumps(function)
            except Exception as error:  # pickling runs the user's code
                raise UsageError(
                    f"{name} cannot be sent to a new process ({one_line(error, 150)}). {_REMEDY}"
                ) from None
        functions = pickle.dumps((fn, seed))
        homes = {getattr(getattr(f, "func", f), "__module__", "") for f in (fn, seed)} - {"__main__"}
        files = {home: file for home in homes if (file := getattr(sys.modules.get(home), "__file__", None))}
        return cls(
            functions, list(sys.path), list(sys.argv), _main() if b"__main__" in functions else {}, files
        )

    def run(self, take: Take, hash_seed: int) -> Sample:
        return cast(
            Sample, same_environment.once(partial(_sample, self, take), {"PYTHONHASHSEED": str(hash_seed)})
        )


def _main() -> dict[str, str]:
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return {"init_main_from_name": name}
    if (file := getattr(main, "__file__", None)) and Path(file).is_file():
        return {"init_main_from_path": str(Path(file).resolve())}
    raise UsageError(f"a new process cannot import what was defined at a prompt or in a notebook. {_REMEDY}")


def _sample(parcel: Parcel, take: Take) -> Sample:
    settings: dict[str, Any] = {"sys_path": parcel.path, "sys_argv": parcel.arguments, **parcel.main}
    spawn.prepare(settings)
    for name, file in parcel.files.items():
        _load(name, file)
    with of_function(*pickle.loads(parcel.functions)) as rng_watcher:
        return rng_watcher.sample(take)


def _load(name: str, file: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        # Unpickling imports the top package first, and that may not exist either.
        sys.modules.setdefault(name.partition(".")[0], sys.modules[name])
