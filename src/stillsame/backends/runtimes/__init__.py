"""Exported files and their live objects, each run by its own runtime.

Each folder gives `open_file(path, **arguments)` and `of_object(model)`. Child processes import it, so it
loads torch and its runtime only inside functions.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from stillsame.backends.remote.hosted import Crashed, Hosted
from stillsame.backends.runtimes.engine import Engine
from stillsame.errors import StepFailed, UsageError
from stillsame.wording import listing

if TYPE_CHECKING:
    from stillsame.backends.runtimes.engine_runner import EngineRunner


def require_extra(needer: object, extra: str, *modules: str) -> None:
    """It imports nothing, since importing some runtimes sends telemetry."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UsageError(
            f"{needer} needs {listing(missing)}. "
            f"Install stillsame with its {extra} extra: pip install '.[{extra}]' in a clone."
        )


def in_child(runtime: str, label: Path | str, build: Callable[[], Engine]) -> EngineRunner:
    from stillsame.backends.runtimes.engine_runner import EngineRunner

    try:
        engine = Hosted(runtime, build)
        return EngineRunner(engine, engine.call("facts"))
    except Crashed as crash:
        raise UsageError(f"{label} cannot be opened: {crash}. It may be damaged. Convert it again.") from None
    except StepFailed as error:
        raise UsageError(
            f"{runtime} cannot open {label} ({error}). Convert it again, or reinstall {runtime}."
        ) from None


def in_this_process(engine: Engine) -> EngineRunner:
    from stillsame.backends.runtimes.engine_runner import EngineRunner, InThisProcess

    return EngineRunner(InThisProcess(engine), engine.facts())
