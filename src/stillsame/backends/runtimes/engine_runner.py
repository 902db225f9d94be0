"""The runner over an `Engine`: in a child process for a file, and in this one for the user's own object."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stillsame.backends.remote.hosted import Hosted
from stillsame.backends.runtimes.engine import Engine, Facts
from stillsame.backends.runtimes.graph import Port, Values
from stillsame.backends.runtimes.runner import GraphRunner
from stillsame.core.capabilities.settings import HasSetting, Setting
from stillsame.core.run import Operator
from stillsame.core.runner import Plan, Runner, RunnerInfo

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class InThisProcess:
    engine: Engine

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self.engine, method)(*arguments)

    def close(self) -> None:
        """The object is the user's."""


@dataclass(frozen=True, eq=False)
class EngineRunner(GraphRunner, HasSetting):
    engine: Hosted | InThisProcess
    facts: Facts
    plain: bool = False

    @property
    def info(self) -> RunnerInfo:
        facts = self.facts
        return RunnerInfo(
            facts.framework,
            facts.name,
            facts.weights if facts.weights in _FLOATS else "float32",
            operators=facts.operators,
            exported=True,
            precision=self._precision,
        )

    @property
    def _precision(self) -> str | None:
        """The coarser of its weights and its arithmetic."""
        if self.facts.weights in _BYTES:
            return "int8"
        widest = "float32" if self.facts.widths_known else None
        used = self.facts.weights, "float32" if self.plain else self.facts.arithmetic
        return next((dtype for dtype in ("bfloat16", "float16") if dtype in used), widest)

    @property
    def ports(self) -> Sequence[Port]:
        return self.facts.ports

    @property
    def layer_type(self) -> str:
        return self.facts.layer_type

    def environment(self) -> dict[str, str]:
        return self.facts.environment

    def notes(self, name: str) -> list[str]:
        notes = [*super().notes(name), *self.facts.notes]
        if self.facts.weights not in (*_FLOATS, *_BYTES):
            notes.append(
                f"{name} holds {self.facts.weights} weights. The gap includes their unmodelled rounding."
            )
        return notes

    def execute(self, feeds: Values, plan: Plan) -> tuple[Values, list[Operator]]:
        if plan.operators:
            outputs, operators = self.engine.call("trace", feeds, self.plain)
            return outputs, operators
        return self.engine.call("run_plain" if self.plain else "run", feeds), []

    @property
    def setting(self) -> Setting | None:
        return None if self.plain else self.facts.setting

    def without_setting(self) -> Runner:
        return replace(self, plain=True)

    def close(self) -> None:
        self.engine.close()
