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
        dtype = facts.weights if "float" in facts.weights else "float32"
        return RunnerInfo(facts.framework, facts.name, dtype, operators=facts.operators, exported=True)

    @property
    def ports(self) -> Sequence[Port]:
        return self.facts.ports

    @property
    def layer_type(self) -> str:
        return self.facts.layer_type

    def environment(self) -> dict[str, str]:
        return self.facts.environment

    def notes(self, name: str) -> list[str]:
        return [*super().notes(name), *self.facts.notes]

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
