"""One worker's target, and the values that pass between the two processes."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from stillsame.backends.remote.process import WorkerProcess
from stillsame.core.runner import Inputs
from stillsame.errors import StepFailed, UsageError
from stillsame.portable import parcels
from stillsame.worker.pytorch.tensors import TorchTensors

# Whatever the framework there, its tensors are torch's here: that is what --inputs files are read as.
HERE = TorchTensors()


class UnsentInputs(UsageError, StepFailed):
    """Inside a check it leaves that check undecided. Anywhere else it ends the command."""


class RemoteHandle:
    """For something that the worker holds, until this is dropped."""

    def __init__(self, process: WorkerProcess, number: int) -> None:
        self.number = number
        weakref.finalize(self, process.dropped.append, number)


@dataclass(frozen=True)
class RemoteObject:
    """An object in the worker that several requests in a row work with."""

    handle: RemoteHandle
    step: Callable[..., Any]

    def ask(self, method: str, *arguments: object) -> Any:
        return self.step(number=self.handle.number, method=method, arguments=arguments)


class WorkerLink:
    def __init__(self, process: WorkerProcess, loaded: dict[str, Any]) -> None:
        self.process = process
        self.signature = _signature(loaded["parameters"])
        self.constants: dict[int, list[int]] = {}
        """By fingerprint, how the worker knows each constant that a run has used."""
        self._originals: dict[int, tuple[object, int]] = {}

    def received(self, shared: dict[str, Any]) -> Inputs:
        """Copies, by which the worker's own objects are found again: a copy loses subclasses and devices."""

        def copy(number: int, parcel: list[Any]) -> Any:
            value = parcels.unpacked(HERE, parcel)
            if parcel[0] != "plain":
                self._originals[id(value)] = value, number
            return value

        return Inputs(
            tuple(copy(*argument) for argument in shared["args"]),
            {name: copy(*argument) for name, argument in shared["kwargs"].items()},
        )

    def substitute_unsent(self, ours: Inputs, theirs: Inputs) -> None:
        """Where another worker's inputs hold objects that cannot be sent, use this one's own."""
        for own, other in zip(_values(ours), _values(theirs), strict=False):
            unsent: list[str] = []
            parcels.packed(HERE, other, unsent)
            if unsent and id(own) in self._originals:
                self._originals[id(other)] = other, self._originals[id(own)][1]

    def sent(self, inputs: Inputs) -> dict[str, Any]:
        values, unsent = list(_values(inputs)), list[str]()
        parcel = parcels.packed(HERE, [v for v in values if id(v) not in self._originals], unsent)
        if unsent:
            raise UnsentInputs(
                f"The inputs hold a {unsent[0]}, which cannot be sent to another interpreter. "
                "Give arrays, numbers and text in tuples, lists and dicts, or pass --inputs FILE."
            )
        numbers = [self._originals[id(v)][1] if id(v) in self._originals else None for v in values]
        return {"numbers": numbers, "names": list(inputs.kwargs), "parcel": parcel}


def _values(inputs: Inputs) -> Iterator[Any]:
    yield from inputs.args
    yield from inputs.kwargs.values()


def _signature(parameters: list[list[Any]] | None) -> inspect.Signature | None:
    if parameters is None:
        return None
    empty = inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(name, kind, default=None if optional else empty)
            for name, kind, optional in parameters
        ]
    )
