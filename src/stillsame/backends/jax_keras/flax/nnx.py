"""A Flax nnx module."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import flax
from flax import nnx

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.flax import SWITCHES, read_checkpoint, write_checkpoint
from stillsame.backends.jax_keras.jax.engine import JaxEngine
from stillsame.backends.jax_keras.model import STATE_FORMAT, Around, Misfits, Model, Weight
from stillsame.core.runner import Inputs
from stillsame.core.values import join
from stillsame.errors import refusal_skips

_NODES = (nnx.Module, nnx.Rngs, nnx.RngStream)
_BOOKKEEPING = ("_pytree__", "_object__")


def _attributes(node: Any) -> dict[str, Any]:
    return {str(name): value for name, value in vars(node).items() if not str(name).startswith(_BOOKKEEPING)}


def _held(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The modules and variables in an attribute."""
    if isinstance(value, nnx.Module | nnx.Variable):
        yield name, value
    elif isinstance(value, _NODES):
        for key, item in _attributes(value).items():
            yield from _held(join(name, key), item)
    elif isinstance(value, dict | list | tuple):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _held(f"{name}.{place}", item)


def _contents(module: Any) -> Iterator[tuple[str, Any]]:
    return (entry for name, value in _attributes(module).items() for entry in _held(name, value))


class NnxModel(Model):
    library = "Flax"
    how_to_keep = "Pass it to the constructor when loading, or hold it in an nnx.Variable."
    engine: JaxEngine

    def __init__(self, module: Any) -> None:
        self.given, self.engine = module, JaxEngine()

    @classmethod
    def of(cls, modules: list[Any]) -> NnxModel:
        return cls(nnx.List(modules) if len(modules) > 1 else modules[0])

    def layers(self) -> dict[str, Any]:
        found: dict[int, tuple[str, Any]] = {}

        def register(path: str, module: Any) -> None:
            found[id(module)] = path, module
            for name, held in _contents(module):
                if isinstance(held, nnx.Module) and id(held) not in found:
                    register(join(path, name), held)

        register("", self.given)
        return dict(found.values())

    def weights(self) -> list[Weight]:
        found = []
        for path, module in self.layers().items():
            for name, held in _contents(module):
                if isinstance(held, nnx.Variable) and trees.is_array(value := held.get_raw_value()):
                    learns = isinstance(held, nnx.Param)
                    role: Any = "generator" if isinstance(held, nnx.RngState) else "buffer"
                    put = functools.partial(object.__setattr__, held, "_raw_value")  # under any trace
                    found.append(
                        Weight(path, name, "parameter" if learns else role, value, put, held, learns)
                    )
            for name, value in _attributes(module).items():
                if trees.is_array(value):  # nnx.state holds a bare array too
                    put = functools.partial(vars(module).__setitem__, name)
                    found.append(Weight(path, name, "buffer", value, put))
        return found

    def settings(self, path: str, layer: Any) -> Mapping[str, Any]:
        return {
            name: value
            for name, value in _attributes(layer).items()
            if name not in SWITCHES and not trees.is_array(value) and not any(_held(name, value))
        }

    @contextmanager
    def hooked(self, around: Around) -> Iterator[None]:
        """nnx has no hooks, and Python looks `__call__` up on the class, so the classes are patched."""
        layers = self.layers()
        paths = {id(layer): path for path, layer in layers.items()}

        def wrapped(call: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(call)
            def hook(layer: Any, *args: Any, **kwargs: Any) -> Any:
                if id(layer) not in paths:
                    return call(layer, *args, **kwargs)
                return around(paths[id(layer)], layer, functools.partial(call, layer), args, kwargs)

            return hook

        hooks = {type(layer): wrapped(type(layer).__call__) for layer in layers.values() if callable(layer)}
        with ExitStack() as stack:
            for kind, hook in hooks.items():
                stack.enter_context(mock.patch.object(kind, "__call__", hook))
            yield

    def modes(self) -> dict[str, bool]:
        switches = {path: self._switches(layer) for path, layer in self.layers().items()}
        return {path: not all(found.values()) for path, found in switches.items() if found}

    def _switches(self, layer: Any) -> dict[str, bool]:
        return {name: value for name in SWITCHES if isinstance(value := vars(layer).get(name), bool)}

    def set_mode(self, *, training: bool) -> None:
        self.given.train() if training else self.given.eval()

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        for path, layer in self.layers().items():
            for name in self._switches(layer) if path in modes else ():
                setattr(layer, name, not modes[path])

    def dropout_rate(self, layer: Any) -> float:
        return float(layer.rate) if isinstance(layer, nnx.Dropout) else 0.0

    def is_switched_by_caller(self, arguments: Mapping[str, Any]) -> bool:
        return any(arguments.get(name) is not None for name in SWITCHES)

    def versions(self) -> dict[str, str]:
        return {"flax": flax.__version__}

    def compiled(self) -> Callable[[Inputs], Any]:
        staged = self.engine.compiled(lambda module, given: module(*given.args, **given.kwargs), nnx.jit)
        return functools.partial(staged, self.given)

    def _state(self) -> dict[str, Any]:
        flat = nnx.to_flat_state(nnx.state(self.given))
        values = ((path, v.get_raw_value() if isinstance(v, nnx.Variable) else v) for path, v in flat)
        return {".".join(map(str, path)): value for path, value in values if trees.is_array(value)}

    def write(self, file_format: str, path: Path) -> None:
        if file_format == STATE_FORMAT:
            write_checkpoint(self._state(), path)
        elif file_format == "pickle":
            with refusal_skips("pickle"):
                path.write_bytes(pickle.dumps(self.given))
        else:
            raise self.refusal(file_format)

    def read(self, file_format: str, path: Path) -> Misfits:
        loaded, misfits = read_checkpoint(self._state(), path)
        state = nnx.state(self.given)
        paths = {".".join(map(str, parts)): parts for parts, _ in nnx.to_flat_state(state)}
        nnx.update(self.given, nnx.traversals.unflatten_mapping({paths[key]: v for key, v in loaded.items()}))
        return misfits

    def open(self, file_format: str, path: Path) -> object:
        # The file is the one just written, so unpickling it runs nothing that the model did not bring.
        return pickle.loads(path.read_bytes())

    def copied(self) -> object:
        with refusal_skips("deepcopy"):
            return copy.deepcopy(self.given)
