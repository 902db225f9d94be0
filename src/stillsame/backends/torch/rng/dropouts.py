"""Notes, for each layer with a dropout rate, whether its calls drew anything."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FrameType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from stillsame.backends.torch.rng.journal import Journal
from stillsame.backends.torch.rng.leftovers import Leftovers
from stillsame.backends.torch.rng.rates import rate_of
from stillsame.backends.torch.rng.sites import first_argument
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Dropout, Site

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_FUNCTIONAL = {id(code) for name in _FUNCTIONS if (code := getattr(getattr(F, name), "__code__", None))}


@dataclass
class _Call:
    frame: FrameType
    module: nn.Module
    progress: tuple[int, ...]


class Dropouts:
    """A dropout module that is never called is not listed: fused attention only reads its rate."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.leftovers = Leftovers()
        self._open: list[_Call] = []
        self._found: dict[tuple[nn.Module, Site | None], Dropout] = {}

    @property
    def found(self) -> list[Dropout]:
        return [*self._found.values(), *self.leftovers.found]

    def _progress(self) -> tuple[int, ...]:
        # A custom kernel may draw from a global generator without telling the dispatcher.
        return self._journal.draws, *map(generators.fingerprint, generators.torch_generators())

    def enter(self, frame: FrameType) -> None:
        if id(frame.f_code) in _FUNCTIONAL:
            self._functional(frame)
        elif frame.f_code.co_name == "forward" and _is_training(module := first_argument(frame)):
            empty = any(isinstance(v, torch.Tensor) and not v.numel() for v in frame.f_locals.values())
            if not empty and rate_of(module):
                self._open.append(_Call(frame, module, self._progress()))

    def leave(self, frame: FrameType, value: object) -> None:
        self.leftovers.returned(frame, value)
        if id(frame.f_code) in _FUNCTIONAL and isinstance(value, torch.Tensor):
            self._await_use(frame, value)
        elif self._open and self._open[-1].frame is frame:
            self._close(frame)

    def _await_use(self, frame: FrameType, value: torch.Tensor) -> None:
        caller = self._journal.sites.users_frame(frame)
        if value is first_argument(frame) or caller is None or not _is_training(first_argument(caller)):
            return  # it was off, or acted in place, or the caller is no layer
        if site := self._journal.sites.of(frame):
            self.leftovers.add(value, Dropout(site, "p", frame.f_locals["p"], False, "thrown-away"), caller)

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
        elif (rate := rate_of(call.module)) and (site := self._journal.sites.of(frame)):
            self._found[call.module, None] = Dropout(site, *rate, drew, why)

    def _functional(self, frame: FrameType) -> None:
        """A functional dropout that is told not to act, by a module in training mode."""
        rate, caller = frame.f_locals.get("p"), frame.f_back
        if caller is None or not _is_training(module := first_argument(caller)):
            return
        if not isinstance(rate, float) or not 0 < rate < 1 or frame.f_locals.get("training"):
            return
        if site := self._journal.sites.of(frame):
            self._found[module, site] = Dropout(site, "p", rate, False, "not-training")


def _is_training(module: object) -> bool:
    return isinstance(module, nn.Module) and bool(vars(module).get("training"))
