"""Runs one file as a plan asks: untouched, unoptimised, widened or instrumented."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto

from stillsame.backends.runtimes.graph import Values
from stillsame.backends.runtimes.onnx.graph import editable, main_dtype, read_model, stored_tensors
from stillsame.backends.runtimes.onnx.rewriting import Instrument, narrow_casts, retyped
from stillsame.backends.runtimes.onnx.sessions import Session, refusal
from stillsame.backends.torch.arrays import rounded
from stillsame.core.run import Arithmetic, Operator
from stillsame.core.runner import Plan

# The reference evaluator holds each weight about 20 bytes wide, counting its copies.
_MOST_REFERENCE_WEIGHTS = 300_000_000


class Executor:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.model = read_model(path)
        self.dtype = main_dtype(self.model.graph)
        self._narrow_casts = narrow_casts(self.model, self.dtype)
        self._last_exact: tuple[object, Values | Exception] | None = None
        try:
            self._untouched = Session(self.path, self.path.parent, optimised=True)
        except Exception as error:  # the runtime's error types share no base
            raise refusal(path, error) from None

    def float_type(self, plan: Plan) -> str | None:
        """The one dtype that the plan computes in, or None for those that the graph declares."""
        if plan.precision == "plain" and self._narrow_casts:
            return "float64" if self.dtype == "float64" else "float32"
        return "float64" if plan.precision == "float64" else None

    def arithmetic(self, plan: Plan) -> Arithmetic:
        if plan.precision == "native":
            return Arithmetic()
        # Exporters fold constants in float32, and some kernels have no wider form.
        return Arithmetic(narrow_casts=self._narrow_casts, partly_native=plan.precision == "float64")

    def run(self, feeds: Values, plan: Plan) -> tuple[Values, list[Operator]]:
        if plan.precision == "float64" and plan.round_to:
            feeds = {name: _rounded(array, plan.round_to) for name, array in feeds.items()}
        if plan.operators:
            model = self._variant(plan)
            instrument = Instrument(model)
            values = self._evaluate(model, feeds, plan)
            return {name: values[name] for name in instrument.outputs}, instrument.operators(feeds | values)
        if plan.precision == "native":
            return self._untouched.run(feeds), []
        if plan.precision == "float64":
            return self._exact(feeds, plan), []
        return self._evaluate(self._variant(plan), feeds, plan), []

    def _variant(self, plan: Plan) -> ModelProto:
        dtype = self.float_type(plan)
        round_to = plan.round_to if plan.precision == "float64" else None
        return retyped(self.model, dtype, round_to) if dtype else editable(self.model)

    def _exact(self, feeds: Values, plan: Plan) -> Values:
        """A comparison asks for this run several times, with perturbations that a graph cannot follow."""
        key = plan.round_to, [(name, _fingerprint(value)) for name, value in feeds.items()]
        if self._last_exact is None or self._last_exact[0] != key:
            try:
                self._last_exact = key, self._evaluate(self._variant(plan), feeds, plan)
            except Exception as error:  # kept, so that a failure is not paid for twice
                self._last_exact = key, error.with_traceback(None)
        if isinstance(result := self._last_exact[1], Exception):
            raise result
        return result

    def _evaluate(self, model: ModelProto, feeds: Values, plan: Plan) -> Values:
        try:
            return Session(model, self.path.parent, optimised=False).run(feeds)
        except Exception:  # as a rule, a missing float64 kernel
            weights = sum(math.prod(tensor.dims) for tensor in stored_tensors(model.graph))
            if plan.precision != "float64" or weights > _MOST_REFERENCE_WEIGHTS:
                raise
        from stillsame.backends.runtimes.onnx.reference import Reference  # slow to import

        return Reference(model, self.path.parent).run(feeds)


def _rounded(value: Any, dtype: str) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return rounded(torch.from_numpy(value), dtype).numpy() if is_float else value


def _fingerprint(value: Any) -> object:
    array = np.asarray(value)
    return array.shape, array.dtype.name, hashlib.blake2b(array.tobytes()).digest()
