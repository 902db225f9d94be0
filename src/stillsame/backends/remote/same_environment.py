"""A model in another process of the same environment, which is sent pickled functions to call.

Both ends are ours, so what is unpickled here is only what the other end just pickled.
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from stillsame.backends.remote.process import ChildProcess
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
from stillsame.errors import StepFailed, one_line, out_of_resources
from stillsame.worker import wire

_ARGUMENTS = ["-c", f"import {__name__} as remote; remote.serve()"]
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError, RuntimeError, ValueError)


@contextmanager
def in_new_process(build: Callable[[], Runner]) -> Iterator[Runner]:
    """`build` must pickle. The runner can run, list its state and be called; it takes no other step."""
    with _started({}) as process:
        yield _NewProcessRunner(process, process.ask(None, build))


def once(work: Callable[[], object], variables: Mapping[str, str]) -> object:
    """What `work` gives in a new process with these environment variables. Both must pickle."""
    with _started(variables) as process:
        return process.ask(None, work)


def is_serving() -> bool:
    """Whether this is such a new process."""
    return sys.orig_argv[1:3] == _ARGUMENTS


@contextmanager
def _started(variables: Mapping[str, str]) -> Iterator[_NewProcess]:
    with tempfile.TemporaryFile() as stderr, closing(_NewProcess(variables, stderr)) as process:
        yield process


class _NewProcess(ChildProcess):
    """Its prints are not shown, since this process has made the same. Its death leaves a check undecided."""

    def __init__(self, variables: Mapping[str, str], stderr: IO[bytes]) -> None:
        self._stderr = stderr
        super().__init__([sys.executable, *_ARGUMENTS], {**os.environ, **variables}, stderr)

    def ask(self, number: int | None, step: Callable[..., object]) -> Any:
        """`step()`, or `step` of the runner with this number."""
        try:
            request = _pickled((number, step))
        except _PICKLING_ERRORS as error:
            raise StepFailed(f"the inputs cannot be sent to a new process ({one_line(error)})") from error
        return pickle.loads(self.exchange("running your code", request))

    def _death(self, activity: str, code: int | None, crash_log: str) -> StepFailed:
        if hang := self._hang(activity, crash_log):
            return StepFailed(f"the new process {hang}")
        self._stderr.seek(0)
        last = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        how = "stopped answering" if code is None else f"ended with code {code}"
        return StepFailed(f"the new process {how}. {last}".strip())


@dataclass(frozen=True)
class _NewProcessRunner(Inspectable, Stateful):
    process: _NewProcess
    number: int

    @cached_property
    def info(self) -> RunnerInfo:
        return cast(RunnerInfo, self.process.ask(self.number, attrgetter("info")))

    @property
    def modes(self) -> dict[str, bool]:
        return dict(self.process.ask(self.number, modes_of))

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
        attributes = (AttributePair(pair.a, None) if pair.a else pair for pair in plan.edits.attributes)
        edits = replace(plan.edits, attributes=tuple(pair for pair in attributes if _pickles(pair)))
        return cast(Run, self.process.ask(self.number, partial(_run, inputs, replace(plan, edits=edits))))

    def model_state(self) -> ModelState:
        return cast(ModelState, self.process.ask(self.number, _model_state))

    def _after(self, step: Callable[[Runner], Runner]) -> Runner:
        return _NewProcessRunner(self.process, self.process.ask(self.number, step))

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        return self._after(partial(after_calls, inputs=inputs, calls=calls))

    def with_seed(self, seed: int) -> Runner:
        return self._after(partial(with_seed, seed=seed))

    def in_eval_mode(self) -> Runner:
        return self._after(in_eval_mode)

    def frozen(self) -> Runner:
        return self  # nothing but our own steps reaches it


def _pickled(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(pickle.dumps(value), np.uint8)


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except _PICKLING_ERRORS:
        return False
    return True


def _run(inputs: Inputs, plan: Plan, runner: Runner) -> Run:
    return runner.run(inputs, plan)


def _model_state(runner: Runner) -> ModelState:
    """Without the means to read its code, which would send the whole model along."""
    state = state_of(runner)
    return ModelState({path: _values_only(one) for path, one in state.attributes.items()}, state.layer_types)


def _values_only(attribute: Attribute) -> Attribute:
    return replace(attribute, read=partial(_recorded, attribute.read(None)), handle=None)


def _recorded(tree: Tree, round_to: str | None) -> Tree:
    return tree


def serve() -> None:
    """The new process. A step that gives a runner answers with its number."""
    crash_log, timeout = sys.argv[1:]
    del sys.argv[1:]  # the user's file may read them as it is imported
    runners: list[Runner] = []

    def answer(request: NDArray[np.uint8]) -> tuple[str, object]:
        try:
            number, step = pickle.loads(request.data)
            result = step() if number is None else step(runners[number])
            if isinstance(result, Runner):
                runners.append(result)
                result = len(runners) - 1
            return "done", _pickled(result)
        except Exception as error:  # the other end makes it an undecided check
            if exhausted := out_of_resources(error):
                return "out of resources", str(exhausted)
            return "failed", f"in a new process, {one_line(error)}"

    wire.serve(answer, crash_log, float(timeout))
