"""Runs one file as a plan asks: untouched, unoptimised, widened or instrumented."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from stillsame.backends.onnx.graph import main_dtype, read_model
from stillsame.backends.onnx.sessions import Session, refusal
from stillsame.backends.protocol import Plan
from stillsame.trace.operators import Operator
from stillsame.trace.run import Arithmetic


class Runner:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.model = read_model(path)
        self.dtype = main_dtype(self.model.graph)
        try:
            self._untouched = Session(self.path, self.path.parent, optimised=True)
        except Exception as error:  # the runtime's error types share no base
            raise refusal(path, error) from None

    def run(self, feeds: dict[str, Any], plan: Plan) -> tuple[dict[str, Any], list[Operator]]:
        if plan.precision == "float64":
            raise NotImplementedError("the graph has no float64 form")
        if plan.precision == "plain":
            return Session(self.path, self.path.parent, optimised=False).run(feeds), []
        return self._untouched.run(feeds), []

    def arithmetic(self, plan: Plan) -> Arithmetic:
        return Arithmetic()
