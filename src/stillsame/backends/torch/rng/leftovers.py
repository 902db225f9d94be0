"""Finds dropouts whose result the calling function throws away."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

import torch

from stillsame.backends.torch import nested
from stillsame.core.capabilities.rng import Dropout


@dataclass
class _Result:
    tensor: weakref.ref[torch.Tensor]
    dropout: Dropout
    caller: FrameType | None
    """Until it returns."""


class Leftovers:
    """A result counts as used if an operator takes it, its caller returns it, or anything keeps it."""

    def __init__(self) -> None:
        self._waiting: list[_Result] = []
        self._used: set[str] = set()

    def add(self, tensor: torch.Tensor, dropout: Dropout, caller: FrameType) -> None:
        if dropout.site.source not in self._used:
            self._waiting.append(_Result(weakref.ref(tensor), dropout, caller))

    def use(self, values: Iterable[object]) -> None:
        if self._waiting:
            given = {id(value) for value in _flat(values) if value is not None}
            self._clear([result for result in self._waiting if id(result.tensor()) in given])

    def use_all(self) -> None:
        """For code that may read any tensor unseen."""
        self._clear([result for result in self._waiting if result.tensor() is not None])

    def returned(self, frame: FrameType, value: object) -> None:
        if own := [result for result in self._waiting if result.caller is frame]:
            self.use(nested.tensors(value).values())
            for result in own:
                result.caller = None

    def _clear(self, used: list[_Result]) -> None:
        # By line, not by layer: a loop over layers may well have no use for the last one's.
        self._used.update(result.dropout.site.source for result in used)
        self._waiting = [result for result in self._waiting if result.dropout.site.source not in self._used]

    @property
    def found(self) -> list[Dropout]:
        return [result.dropout for result in self._waiting if result.tensor() is None]


def _flat(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)
