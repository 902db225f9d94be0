"""torch as the array library under Keras, with the torch back end's own modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import torch
from numpy.typing import NDArray

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import EngineRun
from stillsame.backends.torch import private
from stillsame.backends.torch.float64.precision import Precision
from stillsame.backends.torch.run.operator_log import OperatorLog
from stillsame.core.capabilities.conversion import NothingCompiled
from stillsame.core.run import Call
from stillsame.core.runner import Inputs, Plan
from stillsame.errors import StepFailed, raise_if_out_of_resources


def _device() -> torch.device:
    device: torch.device = keras.ops.zeros(()).device
    return device


class TorchEngine:
    compiler = "torch.compile"

    def taken(self, array: Any) -> Any:
        tensor = trees.as_tensor(array).detach().to(_device(), copy=True)
        # NumPy's default dtype says nothing of the model, and JAX would narrow it too.
        narrows = isinstance(array, np.ndarray) and tensor.dtype == torch.float64
        return tensor.to(getattr(torch, keras.config.floatx())) if narrows else tensor

    def like(self, values: NDArray[Any], array: Any) -> Any:
        with private.without_modes():
            return torch.tensor(np.array(values), dtype=array.dtype, device=array.device)

    def reseeded(self, state: Any, seed: int) -> Any:
        return state.detach() ^ (seed * 0x9E37_79B1 % 2**30)

    @contextmanager
    def watching(
        self, plan: Plan, dtype: str | None, inputs: Inputs, running: Callable[[], Call]
    ) -> Iterator[EngineRun]:
        watch = EngineRun(inputs)
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if plan.layers or plan.precision != "native":
                stack.enter_context(private.without_compilation())
            if plan.precision != "native":
                precision = Precision(plan, getattr(torch, dtype or keras.config.floatx()))
                watch = EngineRun(trees.map_arrays(precision.lifted_input, inputs), precision.arithmetic)
                stack.enter_context(precision.active())
            if plan.operators:
                log = stack.enter_context(OperatorLog(running, plan.edits.rewrites))
                log.add_inputs((watch.inputs.args, watch.inputs.kwargs))
                watch.operators = log.operators
            yield watch

    def drawing(self, drawn: Callable[[int], int | None]) -> AbstractContextManager[object]:
        return nullcontext()  # Keras seeds a new torch generator for each draw, so they tell nothing

    def compiled(self, function: Callable[[Any, Inputs], Any]) -> Callable[[Any, Inputs], Any]:
        from stillsame.backends.torch.export import compiling, dynamo  # slow to import

        compiler = compiling.Compiler({"": dynamo.Settings()})
        staged = compiler.compiled("", function)

        def call(held: Any, inputs: Inputs) -> Any:
            try:
                output = staged(held, inputs)
            except Exception as error:
                raise_if_out_of_resources(error)
                raise StepFailed(f"torch.compile fails on the model: {compiler.failure or error}") from error
            if not compiler.graphs:
                raise NothingCompiled("torch.compile compiled nothing")
            return output

        return call

    def environment(self) -> Mapping[str, str]:
        return {
            "torch": str(torch.__version__),
            "device": str(_device()),
            "float32_matmul_precision": torch.get_float32_matmul_precision(),
        }
