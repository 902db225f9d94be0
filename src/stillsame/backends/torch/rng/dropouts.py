"""Notes, for each layer with a dropout rate, whether its calls drew anything and their result was used."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.rng.event_log import EventLog
from stillsame.backends.torch.rng.sites import first_argument, rate_of
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Dropout, RngSite

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_FUNCTIONAL = {id(code) for name in _FUNCTIONS if (code := getattr(getattr(F, name), "__code__", None))}


@dataclass
class _LayerCall:
    frame: FrameType
    module: nn.Module
    progress: tuple[int, ...]


class Dropouts:
    """A dropout module that is never called is not listed: fused attention only reads its rate."""

    def __init__(self, event_log: EventLog) -> None:
        self._event_log = event_log
        self.unused = UnusedDropouts()
        self._open: list[_LayerCall] = []
        self._found: dict[tuple[nn.Module, RngSite | None], Dropout] = {}

    @property
    def found(self) -> list[Dropout]:
        return [*self._found.values(), *self.unused.found]

    def _progress(self) -> tuple[int, ...]:
        # A custom kernel may draw from a global generator without telling the dispatcher.
        return self._event_log.draws, *map(generators.fingerprint, generators.torch_generators())

    def enter(self, frame: FrameType) -> None:
        if id(frame.f_code) in _FUNCTIONAL:
            self._functional(frame)
        elif frame.f_code.co_name == "forward" and _is_training(module := first_argument(frame)):
            empty = any(isinstance(v, torch.Tensor) and not v.numel() for v in frame.f_locals.values())
            if not empty and rate_of(module):
                self._open.append(_LayerCall(frame, module, self._progress()))

    def leave(self, frame: FrameType, value: object) -> None:
        self.unused.returned(frame, value)
        if id(frame.f_code) in _FUNCTIONAL and isinstance(value, torch.Tensor):
            self._await_use(frame, value)
        elif self._open and self._open[-1].frame is frame:
            self._close(frame)

    def _await_use(self, frame: FrameType, value: torch.Tensor) -> None:
        caller = self._event_log.sites.users_frame(frame)
        if value is first_argument(frame) or caller is None or not _is_training(first_argument(caller)):
            return  # it was off, or acted in place, or the caller is no layer
        if site := self._event_log.sites.of(frame):
            self.unused.add(value, Dropout(site, "p", frame.f_locals["p"], False, "thrown-away"), caller)

    def _close(self, frame: FrameType) -> None:
        call = self._open.pop()
        drew = self._progress() != call.progress
        why: Literal["single-layer"] | None = None
        if isinstance(call.module, nn.RNNBase):
            # cuDNN keeps a dropout state of its own, so stacked layers show no draw there.
            stacked = call.module.num_layers > 1
            drew = drew or (stacked and any(p.device.type != "cpu" for p in call.module.parameters()))
            why = None if stacked else "single-layer"
        if earlier := self._found.get((call.module, None)):
            self._found[call.module, None] = replace(earlier, drew=earlier.drew or drew)
        elif (rate := rate_of(call.module)) and (site := self._event_log.sites.of(frame)):
            self._found[call.module, None] = Dropout(site, *rate, drew, why)

    def _functional(self, frame: FrameType) -> None:
        """A functional dropout that is told not to act, by a module in training mode."""
        rate, caller = frame.f_locals.get("p"), frame.f_back
        if caller is None or not _is_training(module := first_argument(caller)):
            return
        if not isinstance(rate, float) or not 0 < rate < 1 or frame.f_locals.get("training"):
            return
        if site := self._event_log.sites.of(frame):
            self._found[module, site] = Dropout(site, "p", rate, False, "not-training")


def _is_training(module: object) -> bool:
    return isinstance(module, nn.Module) and bool(vars(module).get("training"))


@dataclass
class _PendingResult:
    tensor: weakref.ref[torch.Tensor]
    dropout: Dropout
    caller: FrameType | None
    """Until it returns."""


class UnusedDropouts:
    """Dropouts whose result the calling function throws away.

    A result counts as used if an operator takes it, its caller returns it, or anything keeps it.
    """

    def __init__(self) -> None:
        self._waiting: list[_PendingResult] = []
        self._used: set[str] = set()

    def add(self, tensor: torch.Tensor, dropout: Dropout, caller: FrameType) -> None:
        if dropout.site.source not in self._used:
            self._waiting.append(_PendingResult(weakref.ref(tensor), dropout, caller))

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

    def _clear(self, used: list[_PendingResult]) -> None:
        # By line, not by layer: a loop over layers may well have no use for the last one's.
        self._used.update(result.dropout.site.source for result in used)
        self._waiting = [result for result in self._waiting if result.dropout.site.source not in self._used]

    @property
    def found(self) -> list[Dropout]:
        return [result.dropout for result in self._waiting if result.tensor() is None]


def _flat(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)
