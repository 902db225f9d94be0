"""JAX's arrays, precision and compiler."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.jax import private
from stillsame.backends.jax_keras.jax.operator_log import PrimitiveLog
from stillsame.backends.jax_keras.jax.widening import WideningInterpreter, is_float
from stillsame.backends.jax_keras.model import EngineRun
from stillsame.backends.jax_keras.recorder import failure_of
from stillsame.core.run import ROOT, Call
from stillsame.core.runner import Inputs, Plan
from stillsame.errors import StepFailed

_FLAGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


class JaxEngine:
    compiler = "jax.jit"

    def taken(self, array: Any) -> Any:
        if isinstance(array, jax.Array) and (is_key(array) or len(array.devices()) > 1):
            return array.copy()
        values = trees.values_of(array)
        place = array.device if isinstance(array, jax.Array) and array.committed else None
        return jax.device_put(values.data.astype(jnp.dtype(values.dtype), copy=False), place)

    def like(self, values: NDArray[Any], array: Any) -> Any:
        with private.paused():
            if is_key(array):
                return jax.random.wrap_key_data(values, impl=jax.random.key_impl(array))
            new = np.array(values, dtype=array.dtype)
            return new if isinstance(array, np.ndarray) else jax.device_put(new)

    def reseeded(self, state: Any, seed: int) -> Any:
        values = trees.values_of(state).data
        return self.like(values ^ np.array(seed * 0x9E37_79B1 % 2**31, values.dtype), state)

    @contextmanager
    def watching(
        self, plan: Plan, dtype: str | None, inputs: Inputs, running: Callable[[], Call]
    ) -> Iterator[EngineRun]:
        watch, bind = EngineRun(inputs), private.bind
        handle: private.Bind = bind
        with ExitStack() as stack:
            if plan.precision != "native":
                given = (
                    leaf.dtype.name
                    for _, leaf in trees.leaves((inputs.args, inputs.kwargs))
                    if is_float(leaf)
                )
                handle = widening = WideningInterpreter(plan, dtype or next(given, "float32"))
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")  # they would be about our run, not the user's
                if plan.precision == "float64":
                    stack.enter_context(jax.enable_x64(True))
                watch = EngineRun(trees.map_arrays(widening.lifted_input, inputs), widening.arithmetic)
            if plan.operators:
                handle = log = PrimitiveLog(handle, running, plan.edits.rewrites)
                log.add_inputs(watch.inputs)
                watch.operators = log.operators
            if handle is not bind:
                stack.enter_context(private.intercepted(handle))
            elif plan.layers:
                stack.enter_context(jax.disable_jit())
            yield watch

    def drawing(self, drawn: Callable[[int], int | None]) -> AbstractContextManager[object]:
        def handle(primitive: Any, operands: Sequence[Any], parameters: dict[str, Any]) -> Any:
            if primitive.name == "random_bits":
                seed = drawn(hash(trees.values_of(operands[0]).data.tobytes()))
                operands = operands if seed is None else [self.reseeded(operands[0], seed)]
            return private.bind(primitive, operands, parameters)

        return private.intercepted(handle)

    def compiled(
        self, function: Callable[[Any, Inputs], Any], jit: Callable[..., Any] = jax.jit
    ) -> Callable[[Any, Inputs], Any]:
        """Arrays are traced. Any other input is static, as flags such as `train` have to be."""
        forms: dict[str, Any] = {}

        def traced(held: Any, arrays: dict[str, Any], form: str) -> Any:
            return function(
                held, Inputs(*trees.mapped(lambda path, leaf: arrays.get(path, leaf), forms[form]))
            )

        staged = jit(traced, static_argnums=2)

        def call(held: Any, inputs: Inputs) -> Any:
            given = (inputs.args, inputs.kwargs)
            arrays = {path: leaf for path, leaf in trees.leaves(given) if trees.is_array(leaf)}
            rest = trees.mapped(lambda path, leaf: None if path in arrays else leaf, given)
            forms[repr(rest)] = rest
            try:
                return staged(held, arrays, repr(rest))
            except Exception as error:
                failure = failure_of(error, Call(ROOT, "", None, None, {}))
                why = failure.error.partition(" The error occurred while tracing")[0]  # in our function
                at = f" at {failure.source}" if failure.source else ""
                raise StepFailed(f"jax.jit fails on the model{at}: {why}") from error

        return call

    def environment(self) -> Mapping[str, str]:
        flags = {name: str(getattr(jax.config, name)) for name in _FLAGS}
        versions = {"jax": jax.__version__, "jaxlib": jax.lib.__version__}
        return {**versions, "device": jax.devices()[0].device_kind, **flags}
