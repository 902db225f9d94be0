"""Compiling in the worker, which is Gluon's `hybridize`. Nothing is exported there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stillsame.backends.conversion import Axes, Compilation, Export, Format
from stillsame.backends.foreign.subject import ForeignSubject
from stillsame.backends.protocol import Inputs, NotApplicable, Subject


@dataclass(frozen=True)
class ForeignConverter:
    subject: ForeignSubject
    compiler = "hybridize"

    @property
    def is_compiled(self) -> bool:
        return self.subject.is_compiled

    def uncompiled(self) -> Subject:
        return self._compiled(active=False, only=None) or self.subject

    @contextmanager
    def compiled(self, how: Compilation) -> Iterator[Subject]:
        compiled = self._compiled(active=True, only=how.only)
        if compiled is None and how.only is None:
            raise NotApplicable("the model holds no HybridBlock")
        yield compiled or self.uncompiled()

    def _compiled(self, **how: object) -> Subject | None:
        facts = self.subject.ask("compiling the model", "compiled", **how)
        return None if facts is None else self.subject.leading_to(facts)

    def after_compiled_call(self, compiled: Subject, inputs: Inputs) -> Subject:
        called = compiled.after_calls(inputs, 1)
        assert isinstance(called, ForeignSubject)
        return called.converter().uncompiled()

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export:
        raise NotApplicable("with --python the model is not exported; export it there, and compare the file")

    def input_names(self, inputs: Inputs) -> Sequence[str]:
        signature = self.subject.link.signature
        parameters = signature.parameters.values() if signature else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return [*(names[i] if i < len(names) else f"[{i}]" for i in range(len(inputs.args))), *inputs.kwargs]
