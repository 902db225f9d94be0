"""Answers requests until the pipe closes."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
import traceback
import warnings
from typing import IO, Any

from ..errors import NotApplicable, UsageError
from . import sources, wire
from .loading import load_target
from .stage import Runner, Stage
from .steps import STEPS


def serve(last_words_file: str, timeout: float) -> None:
    """A crash, or a step that outlasts `timeout`, leaves its Python stack in that file."""
    requests, answers = _private_pipes()
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *_, **__: None  # libraries put filters of their own in front at import
    logging.disable(logging.ERROR)
    server = _Server()
    with open(last_words_file, "w") as last_words:
        faulthandler.enable(last_words)
        answers.write(b"\n" + wire.GREETING)
        answers.flush()
        while True:
            try:
                request = wire.receive(requests)
            except EOFError:
                os._exit(0)  # not through the user's threads and exit handlers, which may never end
            faulthandler.dump_traceback_later(timeout, file=last_words, exit=True)
            answer = server.answer(request)
            faulthandler.cancel_dump_traceback_later()
            for stream in (sys.__stdout__, sys.__stderr__):
                if stream is not None and not stream.closed:
                    stream.flush()
            wire.send(answers, answer)


def _private_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """The user's prints go to standard error, and `input()` meets the end of the file."""
    pipes = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # a data loader's workers would keep the pipes open after a crash
        os.register_at_fork(after_in_child=lambda: [os.dup2(nothing, pipe) for pipe in pipes])
    return os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")


class _Server:
    _stage: Stage

    def answer(self, request: dict[str, Any]) -> list[Any]:
        try:
            return ["done", self._carry_out(**request)]
        except UsageError as error:
            frames = sources.user_frames(error.__cause__) if error.__cause__ else []
            return ["mistake", "\n".join([str(error), *frames])]
        except NotApplicable as reason:
            return ["skipped", str(reason)]
        except SystemExit as error:
            return [
                "mistake",
                f"The model's code called sys.exit({error.code!r}) before the verdict. Remove that call.",
            ]
        except Exception as error:  # the other end makes it an undecided check
            innermost = traceback.extract_tb(error.__traceback__)[-1].filename
            ours = isinstance(error, (AttributeError, KeyError)) and sources.is_ours(innermost)
            return ["failed", sources.told(error) + " (in stillsame's worker, not in the model)" * ours]

    def _carry_out(self, step: str, runner: Any, arguments: dict[str, Any], dropped: list[int]) -> Any:
        if runner is None:
            self._stage, answer = load_target(**arguments)
            return answer
        for number in dropped:
            del self._stage.held[number]
        state = self._stage.held[runner.pop("number")]
        return STEPS[step](Runner(self._stage, state, **runner), **arguments)
