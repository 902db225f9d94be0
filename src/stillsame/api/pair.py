"""Two loaded targets, to be compared on more than one input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from stillsame.api.compare_models import Options, compare_models
from stillsame.report import Report
from stillsame.targets.target import Target


@dataclass(frozen=True)
class Pair:
    a: Target
    b: Target
    options: Options
    reset: Callable[[Any], object] | None

    def compare(self, inputs: object, models: tuple[Any, Any] | None = None) -> Report:
        """The outputs alone, on one batch. `models` stand in for the targets' own."""
        a, b = models or (self.a.model, self.b.model)
        plain = replace(self.options, gradients=False, timing=False, timing_budget=None)
        return compare_models(a, b, inputs, plain, reset=self.reset)
