"""The runner of an ONNX file."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stillsame.backends.remote.hosted import Hosted
from stillsame.backends.runtimes.graph import Port, Values
from stillsame.backends.runtimes.onnx import NO_TELEMETRY, quantised
from stillsame.backends.runtimes.onnx.executor import Executor
from stillsame.backends.runtimes.onnx.graph import module_path, needed_inputs, port_of
from stillsame.backends.runtimes.onnx.providers import CPU, provider_named
from stillsame.backends.runtimes.onnx.sessions import Session, error_text
from stillsame.backends.runtimes.runner import GraphRunner
from stillsame.core.capabilities import this_python
from stillsame.core.capabilities.quantisation import Floats, MayBeQuantised, Quantisers, StoresTensors
from stillsame.core.capabilities.settings import HasSetting, Setting
from stillsame.core.run import Arithmetic, Failure, Operator
from stillsame.core.runner import Plan, Runner, RunnerInfo
from stillsame.errors import StepFailed, UsageError

_FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'([^']*)'")
_BAD_INDICES = re.compile(r"indices element out of data bounds|invalid index found")


@dataclass(frozen=True)
class _Provider:
    """The untouched file on another provider than the CPU. Drivers crash, so it is in a child process."""

    name: str
    session: Hosted
    note: str | None

    @classmethod
    def started(cls, name: str, path: Path) -> _Provider:
        build = partial(Session, path.absolute(), path.absolute().parent, optimised=True, provider=name)
        try:
            session = Hosted(name, build, {NO_TELEMETRY: "1"})
        except StepFailed as error:
            raise UsageError(f"{name} cannot load {path} ({error}). Try it without provider=.") from None
        try:
            return cls(name, session, session.call("fallback_note", name, path))
        except BaseException:
            session.close()
            raise


@dataclass(frozen=True, eq=False)
class OnnxRunner(GraphRunner, HasSetting, MayBeQuantised, StoresTensors):
    executor: Executor
    provider: _Provider | None = None

    @classmethod
    def of(cls, path: Path, provider: str | None = None) -> OnnxRunner:
        name = CPU if provider is None else provider_named(provider)
        return cls(Executor(path), None if name == CPU else _Provider.started(name, path))

    @property
    def info(self) -> RunnerInfo:
        return RunnerInfo(
            "onnx", "an ONNX file", self.executor.dtype, float64=True, operators=True, exported=True
        )

    @property
    def ports(self) -> list[Port]:
        return [port_of(value) for value in needed_inputs(self.executor.model.graph)]

    @property
    def layer_type(self) -> str:
        return "ONNX graph"

    def environment(self) -> dict[str, str]:
        return {
            **this_python("onnx", "onnxruntime"),
            "device": self.provider.name if self.provider else "cpu",
        }

    def notes(self, name: str) -> list[str]:
        return [*super().notes(name), *filter(None, [self.provider.note if self.provider else None])]

    def float_type(self, plan: Plan) -> str | None:
        return self.executor.float_type(plan)

    def arithmetic(self, plan: Plan) -> Arithmetic:
        return self.executor.arithmetic(plan)

    def execute(self, feeds: Values, plan: Plan) -> tuple[Values, list[Operator]]:
        if self.provider and plan.precision == "native" and not plan.operators:
            return self.provider.session.call("run", feeds), []
        return self.executor.run(feeds, plan)

    def quantisers(self) -> Quantisers | None:
        return quantised.quantisers_of(
            self.executor,
            lambda inputs: self._bound(inputs).feeds(None),
            lambda feeds: self.execute(feeds, Plan())[0],
            lambda own: replace(self, executor=own, provider=None),
        )

    def float_tensors(self) -> dict[str, Floats]:
        return quantised.float_tensors(self.executor)

    def failure(self, error: Exception) -> Failure:
        named = _FAILED_NODE.search(str(error))
        nodes = (node for node in self.executor.model.graph.node if named and node.name == named[2])
        where = next(map(module_path, nodes), "")
        return Failure(
            error_text(error),
            where,
            named[1] if named and where else self.layer_type,
            None,
            [],
            is_about_indices=bool(_BAD_INDICES.search(str(error))),
        )

    @property
    def setting(self) -> Setting | None:
        if self.provider is None:
            return None
        return Setting(
            f"ONNX Runtime runs it on {self.provider.name}",
            "on the CPU provider",
            "Look at the provider's precision options, such as use_tf32 or trt_fp16_enable. If a lower "
            "precision is meant, say so with precision=.",
        )

    def without_setting(self) -> Runner:
        return replace(self, provider=None)

    def close(self) -> None:
        if self.provider:
            self.provider.session.close()
