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
from functools import cached_property, partial
from operator import attrgetter
from typing import IO, Any, cast

from stillsame.core.capabilities import (
    Inspectable,
    Stateful,
    after_calls,
    in_eval_mode,
    modes_of,
    state_of,
    with_seed,
)
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo
from stillsame.core.state import Attribute, AttributePair, ModelState
from stillsame.core.values import Tree
from stillsame.errors import StepFailed, one_line, raise_if_out_of_resources

_ARGUMENTS = ["-c", f"import {__name__} as remote; remote.serve()"]
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError, RuntimeError, ValueError)


@contextmanager
def in_new_process(build: Callable[[], Runner]) -> Iterator[Runner]:
    """`build` must pickle. The subject can run, list its state and be called; it takes no other step."""
    with _started({}) as channel:
        yield _Remote(channel, channel.ask(None, build))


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
            raise_if_out_of_resources(failure := StepFailed(f"in a new process, {error_text}"))
            raise failure
        return answer


@dataclass(frozen=True)
class _Remote(Inspectable, Stateful):
    channel: _Channel
    number: int

    @cached_property
    def info(self) -> RunnerInfo:
        return cast(RunnerInfo, self.channel.ask(self.number, attrgetter("info")))

    @property
    def modes(self) -> dict[str, bool]:
        return dict(self.channel.ask(self.number, modes_of))

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        attributes = (AttributePair(pair.a, None) if pair.a else pair for pair in plan.edits.attributes)
        edits = replace(plan.edits, attributes=tuple(pair for pair in attributes if _pickles(pair)))
        return cast(Run, self.channel.ask(self.number, partial(_run, inputs, replace(plan, edits=edits))))

    def model_state(self) -> ModelState:
        return cast(ModelState, self.channel.ask(self.number, _model_state))

    def _after(self, step: Callable[[Runner], Runner]) -> Runner:
        return _Remote(self.channel, self.channel.ask(self.number, step))

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        return self._after(partial(after_calls, inputs=inputs, calls=calls))

    def with_seed(self, seed: int) -> Runner:
        return self._after(partial(with_seed, seed=seed))

    def in_eval_mode(self) -> Runner:
        return self._after(in_eval_mode)

    def frozen(self) -> Runner:
        return self  # nothing but our own steps reaches it


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except _PICKLING_ERRORS:
        return False
    return True


def _run(inputs: Inputs, plan: Plan, runner: Runner) -> Run:
    return runner.run(inputs, plan)


def _model_state(runner: Runner) -> ModelState:
    model_state = state_of(runner)
    return replace(
        model_state,
        attributes={path: _values_only(attribute) for path, attribute in model_state.attributes.items()},
    )


def _values_only(attribute: Attribute) -> Attribute:
    return replace(attribute, read=partial(_recorded, attribute.read(None)), handle=None)


def _recorded(tree: Tree, round_to: str | None) -> Tree:
    return tree


def serve() -> None:
    """Answer requests until the pipe closes. A step that gives a subject answers with its number."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # the user's prints must not land among the answers
    runners: list[Runner] = []
    while requests.peek(1):
        number, step = pickle.load(requests)
        try:
            answer = step() if number is None else step(runners[number])
            if isinstance(answer, Runner):
                runners.append(answer)
                answer = len(runners) - 1
            message = pickle.dumps((None, answer))
        except Exception as error:  # the other end makes it an undecided check
            message = pickle.dumps((one_line(error), None))
        answers.write(message)
        answers.flush()
