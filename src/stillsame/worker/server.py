"""Carries out each request in the other interpreter, and sorts what it raises."""

from __future__ import annotations

import logging
import traceback
import warnings
from typing import Any

from ..errors import NotApplicable, NothingToCheck, UsageError, out_of_resources
from . import sources, wire
from .loading import load_target
from .stage import ModelInState, Stage
from .steps import STEPS


def serve(crash_log: str, timeout: float) -> None:
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *_, **__: None  # libraries put filters of their own in front at import
    logging.disable(logging.ERROR)
    wire.serve(_Server().answer, crash_log, timeout)


def _outcome(error: Exception) -> list[str]:
    exhausted = out_of_resources(error)
    if exhausted is not None:
        return ["out of resources", str(exhausted)]
    if isinstance(error, UsageError):
        frames = sources.user_frames(error.__cause__) if error.__cause__ else []
        return ["mistake", "\n".join([str(error), *frames])]
    if isinstance(error, NotApplicable):
        return ["nothing to check" if isinstance(error, NothingToCheck) else "skipped", str(error)]
    # The other end makes it an undecided check.
    innermost = traceback.extract_tb(error.__traceback__)[-1].filename
    ours = isinstance(error, (AttributeError, KeyError)) and sources.is_ours(innermost)
    return ["failed", sources.told(error) + " (in stillsame's worker, not in the model)" * ours]


class _Server:
    _stage: Stage

    def answer(self, request: dict[str, Any]) -> list[Any]:
        try:
            return ["done", self._carry_out(**request)]
        except SystemExit as error:
            return [
                "mistake",
                f"The model's code called sys.exit({error.code!r}) before the verdict. Remove that call.",
            ]
        except Exception as error:
            return _outcome(error)

    def _carry_out(self, step: str, runner: Any, arguments: dict[str, Any], dropped: list[int]) -> Any:
        if runner is None:
            self._stage, answer = load_target(**arguments)
            return answer
        for number in dropped:
            del self._stage.held[number]
        state = self._stage.held[runner.pop("number")]
        return STEPS[step](ModelInState(self._stage, state, **runner), **arguments)
