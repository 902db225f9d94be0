"""Tells a Flax or Keras model, or a JAX function, from other callables. It imports no library to do so."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import Around, Engine, Model, Weight
from stillsame.backends.torch.state import reachable
from stillsame.core.runner import Inputs
from stillsame.errors import UsageError
from stillsame.portable.reachable import closure_of

_DEEPEST_WRAPPER = 3
_LONGEST_CONTAINER = 64


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _package(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def _has_state(value: object) -> bool:
    return _is(value, "keras", "Layer") or _is(value, "flax.nnx", "Module")


def model_for(given: object) -> Model | None:
    """None for whatever the torch back end should run."""
    if _has_state(given) and not callable(given):
        raise UsageError(
            f"{type(given).__name__} has no __call__. Pass the method to run, as in model.encode."
        )
    if _has_state(given):
        return _stateful([given])
    if isinstance(given, torch.nn.Module):
        return None
    if "flax.linen" in sys.modules:
        from stillsame.backends.jax_keras.flax import linen

        if model := linen.recognised(given):
            return model
    return _function(given) if callable(given) else None


def _stateful(models: list[Any]) -> Model:
    """Several become the children of one, so that all are watched and put back."""
    if _is(models[0], "keras", "Layer"):
        from stillsame.backends.jax_keras.keras.model import KerasModel

        return KerasModel.of([model for model in models if _is(model, "keras", "Layer")])
    from stillsame.backends.jax_keras.flax.nnx import NnxModel

    return NnxModel.of([model for model in models if not _is(model, "keras", "Layer")])


def _function(function: Any) -> Model | None:
    behind = list({id(value): value for value in _behind(function)}.values())
    if any(isinstance(value, torch.nn.Module) and not _has_state(value) for value in behind):
        return None
    if models := list(filter(_has_state, behind)):
        model = _stateful(models)
        return PlainFunction(function, model.engine, model)
    if any(_package(value) == "torch" for value in behind):
        return None
    if any(_package(value) == "keras" for value in behind):
        from stillsame.backends.jax_keras.keras.model import engine_in_use

        return PlainFunction(function, engine_in_use(), None)
    uses_linen = any(_is(value, "flax.linen", "Module") for value in behind)
    if not (uses_linen or any(trees.is_jax_array(v) or _package(v) in ("jax", "flax") for v in behind)):
        return None
    from stillsame.backends.jax_keras.jax.engine import JaxEngine

    if not uses_linen:
        return PlainFunction(function, JaxEngine(), None)
    from stillsame.backends.jax_keras.flax.linen import LinenLayers

    return PlainFunction(function, JaxEngine(), LinenLayers())


def _behind(value: Any, depth: int = 0) -> Iterator[Any]:
    """What a callable refers to, such as `variables` in `lambda x: module.apply(variables, x)`."""
    yield value
    if depth <= _DEEPEST_WRAPPER and not (_has_state(value) or isinstance(value, torch.nn.Module)):
        for inner in _references(value):
            yield from _behind(inner, depth + 1)


def _references(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, dict | list | tuple):
        return [*(value.values() if isinstance(value, dict) else value)][:_LONGEST_CONTAINER]
    if isinstance(value, FunctionType) and _package(value) not in ("jax", "flax", "keras", "torch", "numpy"):
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        return [*closure_of(value).values(), *(value.__defaults__ or ()), *used]
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # what jax.jit returns
        return [wrapped, type(value)] if callable(wrapped) else []
    if reachable.is_plain_object(value) and not trees.is_array(value) and callable(value):
        return [*vars(value).values(), type(value).__call__]
    return []


def _names(code: CodeType) -> Iterator[str]:
    """The globals that it reads. Its `co_names` hold attributes too, such as the `nn` of `jax.nn`."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class PlainFunction(Model):
    """A plain function that computes in JAX or Keras, and the model behind it if there is one."""

    is_module = False

    def __init__(self, function: Callable[..., Any], engine: Engine, behind: Model | None) -> None:
        self.given, self.engine, self._behind = function, engine, behind
        self.library = behind.library if behind else "JAX"

    def layers(self) -> dict[str, Any]:
        return self._behind.layers() if self._behind else {}

    def met_layers(self) -> dict[str, Any]:
        return self._behind.met_layers() if self._behind else {}

    def weights(self) -> list[Weight]:
        return self._behind.weights() if self._behind else []

    def settings(self, path: str, layer: Any) -> Mapping[str, Any]:
        return self._behind.settings(path, layer) if self._behind else {}

    def set(self, path: str, name: str, value: object) -> None:
        if self._behind:
            self._behind.set(path, name, value)

    def holders(self) -> list[object]:
        return [self.given, *(self._behind.holders() if self._behind else ())]

    def hooked(self, around: Around) -> AbstractContextManager[object]:
        return self._behind.hooked(around) if self._behind else nullcontext()

    def surroundings(self) -> AbstractContextManager[object]:
        return self._behind.surroundings() if self._behind else nullcontext()

    def call(self, inputs: Inputs) -> Any:
        with self._behind.in_force() if self._behind else nullcontext():
            try:
                return super().call(inputs)
            except AttributeError as error:
                if not (trees.is_jax_array(error.obj) and hasattr(torch.Tensor, error.name or "")):
                    raise
            # It converts torch's tensors by itself, as with `x.numpy()`.
            return super().call(trees.map_arrays(trees.as_tensor, inputs))

    def modes(self) -> dict[str, bool]:
        return self._behind.modes() if self._behind else {}

    def set_mode(self, *, training: bool) -> None:
        if self._behind:
            self._behind.set_mode(training=training)

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        if self._behind:
            self._behind.set_modes(modes)

    def versions(self) -> dict[str, str]:
        return self._behind.versions() if self._behind else {}
