"""Every use of an API that JAX keeps private."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax._src import core

Bind = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""Runs one primitive, given its operands and parameters."""

# These only wrap a piece of the program, so they are opened.
_WRAPPERS = frozenset({"jit", "pjit", "checkpoint", "remat", "remat2", "closed_call"})


def bind(primitive: Any, operands: Sequence[Any], parameters: dict[str, Any]) -> Any:
    return primitive.bind(*operands, **parameters)


class _Intercepting(core.Trace):  # type: ignore[misc]
    """A trace with no tracers: the model works on real arrays, as in an eager run."""

    def __init__(self, handle: Bind) -> None:
        super().__init__()
        self._handle = handle
        self.requires_low = False
        # nnx refuses to change a variable under any trace but the one that it was made in.
        self._weakref = core.eval_trace._weakref

    def stage_value(self, value: Any) -> Any:
        with paused():
            return core.eval_trace.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Any, parameters: dict[str, Any], /) -> Any:
        inner = parameters.get("jaxpr", parameters.get("call_jaxpr")) if primitive.name in _WRAPPERS else None
        if inner is None:
            return self._handle(primitive, operands, parameters)
        with core.set_current_trace(self):
            return core.eval_jaxpr(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), *operands)

    def _called(self, function: Any, operands: Any) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*operands)

    def process_call(self, primitive: Any, function: Any, operands: Any, parameters: Any, /) -> Any:
        return self._called(function, operands)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        return self._called(function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call


@contextmanager
def intercepted(handle: Bind) -> Iterator[None]:
    """`handle` runs each primitive of this thread. Loops and jitted functions run as plain Python."""
    with jax.disable_jit(), core.set_current_trace(_Intercepting(handle)):
        yield


def paused() -> AbstractContextManager[object]:
    """For our own work on arrays in the middle of a watched run."""
    context: AbstractContextManager[object] = core.set_current_trace(core.eval_trace)
    return context
