"""A model in another process of the same environment, driven through pipes.

Both ends are ours, so what is unpickled here is only what the other end just pickled.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, cast

from stillsame.backends.protocol import NATIVE, Inputs, Plan, StepFailed, Subject
from stillsame.errors import one_line
from stillsame.shortage import stop_if_short
from stillsame.trace.run import Run
from stillsame.trace.state import Census, Slot, SlotPair
from stillsame.trace.values import Tree

_ARGUMENTS = ["-c", f"import {__name__} as remote; remote.serve()"]
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError, RuntimeError, ValueError)


@contextmanager
def in_new_process(build: Callable[[], Subject]) -> Iterator[Subject]:
    """`build` must pickle. The subject can run, list its state and be called; it takes no other step."""
    with _started({}) as channel:
        yield cast(Subject, _Remote(channel, channel.ask(None, build)))


def once(work: Callable[[], object], variables: Mapping[str, str]) -> object:
    """What `work` gives in a new process with these environment variables. Both must pickle."""
    with _started(variables) as channel:
        return channel.ask(None, work)


def is_serving() -> bool:
    """Whether this is such a new process."""
    return sys.orig_argv[1:] == _ARGUMENTS


@contextmanager
def _started(variables: Mapping[str, str]) -> Iterator[_Channel]:
    command, pipe = [sys.executable, *_ARGUMENTS], subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env={**os.environ, **variables}
        ) as child,
    ):
        try:
            yield _Channel(child, log)
        finally:
            child.kill()


@dataclass
class _Channel:
    child: subprocess.Popen[bytes]
    log: IO[bytes]

    def ask(self, *request: object) -> Any:
        assert self.child.stdin and self.child.stdout
        try:
            message = pickle.dumps(request)
        except _PICKLING_ERRORS as error:
            raise StepFailed(f"the inputs cannot be sent to a new process ({one_line(error)})") from error
        try:
            self.child.stdin.write(message)
            self.child.stdin.flush()
            error_text, answer = pickle.load(self.child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self.child.wait()
            self.log.seek(0)
            last = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise StepFailed(f"the new process ended with code {code}. {last}".strip()) from None
        if error_text:
            stop_if_short(failure := StepFailed(f"in a new process, {error_text}"))
            raise failure
        return answer


@dataclass(frozen=True)
class _Remote:
    channel: _Channel
    number: int
    exported = False

    @property
    def dtype(self) -> str | None:
        return cast("str | None", self.channel.ask(self.number, _dtype))

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        slots = (SlotPair(pair.a, None) if pair.a else pair for pair in plan.edits.slots)
        edits = replace(plan.edits, slots=tuple(pair for pair in slots if _pickles(pair)))
        return cast(Run, self.channel.ask(self.number, partial(_run, inputs, replace(plan, edits=edits))))

    def census(self) -> Census:
        return cast(Census, self.channel.ask(self.number, _census))

    def after_calls(self, inputs: Inputs, calls: int) -> _Remote:
        return _Remote(self.channel, self.channel.ask(self.number, partial(_after_calls, inputs, calls)))


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except _PICKLING_ERRORS:
        return False
    return True


def _dtype(subject: Subject) -> str | None:
    return subject.dtype


def _run(inputs: Inputs, plan: Plan, subject: Subject) -> Run:
    return subject.run(inputs, plan)


def _after_calls(inputs: Inputs, calls: int, subject: Subject) -> Subject:
    return subject.after_calls(inputs, calls)


def _census(subject: Subject) -> Census:
    census = subject.census()
    return replace(census, slots={path: _values_only(slot) for path, slot in census.slots.items()})


def _values_only(slot: Slot) -> Slot:
    return replace(slot, read=partial(_recorded, slot.read(None)), handle=None)


def _recorded(tree: Tree, round_to: str | None) -> Tree:
    return tree


def serve() -> None:
    """Answer requests until the pipe closes. A step that gives a subject answers with its number."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # the user's prints must not land among the answers
    subjects: list[Subject] = []
    while requests.peek(1):
        number, step = pickle.load(requests)
        try:
            answer = step() if number is None else step(subjects[number])
            if hasattr(answer, "census"):
                subjects.append(answer)
                answer = len(subjects) - 1
            message = pickle.dumps((None, answer))
        except Exception as error:  # the other end makes it an undecided check
            message = pickle.dumps((one_line(error), None))
        answers.write(message)
        answers.flush()
