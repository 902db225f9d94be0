"""A model with chosen parts compiled, for as long as a step lasts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from types import FunctionType
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.export import dynamo
from stillsame.backends.torch.quiet import quiet, reason_of
from stillsame.backends.torch.runner import TorchRunner
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.core.capabilities.conversion import NothingCompiled
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan
from stillsame.errors import StepFailed


@dataclass
class Compiler:
    parts: dict[str, dynamo.Settings]
    """By path. Whatever else came compiled runs uncompiled."""
    without: tuple[str, ...] = ()
    graphs: int = 0
    failure: str | None = None
    _functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @contextmanager
    def installed(self, model: Any) -> Iterator[None]:
        with ExitStack() as changes:
            for path, module in named_modules(model).items():
                for change in dynamo.uncompiled(module):
                    changes.enter_context(change)
                if path in self.without:
                    forward = self._uncompiled(path, module.forward)
                    changes.enter_context(dynamo.entry(vars(module), "forward", forward))
                elif path in self.parts and (path or module is model):
                    call = self.compiled(path, private.plain_call(module))
                    changes.enter_context(dynamo.called_through(module, call))
            yield

    def _uncompiled(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        # Made once, like the compiled functions: a new one would fail the compiler's guards.
        return self._functions.setdefault(path, torch.compiler.disable(forward))

    def compiled(self, path: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if path not in self._functions:
            self._functions[path] = self._compile(function, self.parts[path])
        return self._functions[path]

    def _compile(self, function: Callable[..., Any], settings: dynamo.Settings) -> Callable[..., Any]:
        private.BACKENDS.require()
        backend = private.compiler_backend(settings.backend, settings.dynamic)

        def counting(graph: Any, example: Any) -> Any:
            self.graphs += 1
            return backend(graph, example)

        compiled = torch.compile(
            _with_own_code(function),
            backend=counting,
            dynamic=settings.dynamic,
            **dynamo.own_recompile_count(),
        )

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                with quiet(), private.never_quietly_eager():
                    return compiled(*args, **kwargs)
            except Exception as error:
                if private.is_compilers_error(error):
                    self.failure = reason_of(error)
                raise

        return call


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """CompiledRunner code is cached on the code object, which the user's own compiled models share."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)


@dataclass(frozen=True)
class CompiledRunner(TorchRunner):
    compiler: Compiler = field(default_factory=lambda: Compiler({}))

    @classmethod
    def like(cls, runner: TorchRunner, compiler: Compiler) -> CompiledRunner:
        state = {f.name: getattr(runner, f.name) for f in fields(TorchRunner)}
        model = state["model"] = dynamo.bare(runner.model)
        if not isinstance(model, nn.Module) and "" in compiler.parts:
            state["model"] = _standing_for(model, compiler.compiled("", model))
        return cls(**state, compiler=compiler)

    @contextmanager
    def activated(self) -> Iterator[dict[str, nn.Module]]:
        with super().activated() as modules, self.compiler.installed(self.model):
            yield modules

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.compiler.failure = None
        run = super().run(inputs, plan)
        if self.compiler.failure is not None:
            raise StepFailed(f"torch.compile fails on the model: {self.compiler.failure}")
        if plan == NATIVE and self.compiler.parts and not (self.compiler.graphs or run.failure):
            raise NothingCompiled(
                "torch.compile compiled nothing: it is turned off, or found no operator that it can capture"
            )
        return run


def _standing_for(function: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """With the function's signature, and a reference through which its modules are found."""

    def call(*args: Any, _function: Any = function, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call
