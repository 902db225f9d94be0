"""Compiling in the worker, which is Gluon's `hybridize`. Nothing is exported there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stillsame.backends.remote.runner import RemoteRunner
from stillsame.core.capabilities import after_calls
from stillsame.core.capabilities.conversion import Axes, Compilation, Export, Format
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import NotApplicable


@dataclass(frozen=True)
class RemoteConverter:
    runner: RemoteRunner
    compiler = "hybridize"

    @property
    def is_compiled(self) -> bool:
        return self.runner.is_compiled

    def uncompiled(self) -> Runner:
        return self._compiled(active=False, only=None) or self.runner

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Runner]:
        compiled = self._compiled(active=True, only=how.only)
        if compiled is None and how.only is None:
            raise NotApplicable("the model holds no HybridBlock")
        yield compiled or self.uncompiled()

    def _compiled(self, **how: object) -> Runner | None:
        facts = self.runner.ask("compiling the model", "compiled", **how)
        return None if facts is None else self.runner.leading_to(facts)

    def after_compiled_call(self, compiled: Runner, inputs: Inputs) -> Runner:
        called = after_calls(compiled, inputs, 1)
        assert isinstance(called, RemoteRunner)
        return called.converter().uncompiled()

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        raise NotApplicable("with --python the model is not exported; export it there, and compare the file")

    def input_names(self, inputs: Inputs) -> Sequence[str]:
        signature = self.runner.link.signature
        parameters = signature.parameters.values() if signature else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return [*(names[i] if i < len(names) else f"[{i}]" for i in range(len(inputs.args))), *inputs.kwargs]
