"""A Flax linen module with its variables: bound, or as `partial(module.apply, variables)`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import MethodType
from typing import Any

import flax
import jax
from flax import linen

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.flax import SWITCHES, read_checkpoint, write_checkpoint
from stillsame.backends.jax_keras.jax.engine import JaxEngine
from stillsame.backends.jax_keras.model import STATE_FORMAT, Around, Misfits, Model, Weight, with_parents
from stillsame.core.runner import Inputs
from stillsame.errors import NotApplicable, UsageError

_APPLY_OPTIONS = ("rngs", "method", "mutable", "capture_intermediates")
_RANDOM = "rngs"


def recognised(given: Any) -> Model | None:
    if isinstance(given, functools.partial) and _is_apply(given.func) and given.args:
        return LinenModel(given, given.func.__self__, given.args[0], given.args[1:], given.keywords)  # type: ignore[attr-defined]
    module = given.__self__ if isinstance(given, MethodType) else given
    if not isinstance(module, linen.Module):
        return None
    if module.scope is None or _is_apply(given):
        raise UsageError(
            f"{type(module).__name__} is a linen module without its variables. "
            "Pass module.bind(variables), or functools.partial(module.apply, variables)."
        )
    options = {
        "rngs": {name: rng.as_jax_rng() for name, rng in module.scope.rngs.items()},
        "mutable": module.scope.mutable,
        "method": given.__name__ if given is not module else None,
    }
    unbound, variables = module.unbind()
    return LinenModel(given, unbound, variables, (), options)


def _is_apply(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), linen.Module) and function.__name__ == "apply"


class LinenLayers(Model):
    """Whichever linen layers a call runs. They are made anew in each call, so all is done as they run."""

    library = "Flax"
    how_to_keep = "Give the new module the same fields, or hold the value in a collection with self.variable."

    def __init__(self) -> None:
        self.engine = JaxEngine()
        self._met: dict[str, Any] = {}
        self._held: dict[str, Any] = {"mode": None, "settings": {}}

    def layers(self) -> dict[str, Any]:
        return {}

    def met_layers(self) -> dict[str, Any]:
        known = {**self.layers(), **self._met}
        return {path: known.get(path) for path in with_parents(known)}

    def weights(self) -> list[Weight]:
        return []

    def holders(self) -> list[object]:
        return [self._held]

    def settings(self, path: str, layer: Any) -> Mapping[str, Any]:
        names = [] if layer is None else [field.name for field in dataclasses.fields(layer)]
        found = {name: getattr(layer, name, None) for name in names if name not in ("parent", "name")}
        return {
            name: self._held["settings"].get((path, name), value)
            for name, value in found.items()
            if not any(isinstance(leaf, linen.Module) for _, leaf in trees.leaves(value))
        }

    def set(self, path: str, name: str, value: object) -> None:
        self._held["settings"][path, name] = value

    def hooked(self, around: Around) -> AbstractContextManager[object]:
        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "setup" or context.module.scope is None:
                return call(*args, **kwargs)
            return around(".".join(context.module.path), context.module, call, args, kwargs)

        hooks: AbstractContextManager[object] = linen.intercept_methods(intercept)
        return hooks

    def in_force(self) -> AbstractContextManager[object]:
        hooks: AbstractContextManager[object] = linen.intercept_methods(self._apply_settings)
        return hooks

    def _apply_settings(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return call(*args, **kwargs)
        path = ".".join(module.path)
        if path not in self._met:
            self._met[path] = module.clone(parent=None)
        for (where, name), value in self._held["settings"].items():
            if where == path:
                object.__setattr__(module, name, value)  # a clone that `apply` made
        if self._held["mode"] is not None:
            args, kwargs = _switched(context, args, kwargs, on=not self._held["mode"])
        return call(*args, **kwargs)

    def modes(self) -> dict[str, bool]:
        return {"": bool(self._held["mode"])}

    def set_mode(self, *, training: bool) -> None:
        self._held["mode"] = None if training else False  # only its caller can give it keys to train with

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        """A function chooses its own."""

    def dropout_rate(self, layer: Any) -> float:
        return float(layer.rate) if isinstance(layer, linen.Dropout) else 0.0

    def versions(self) -> dict[str, str]:
        return {"flax": flax.__version__}


def _switched(context: Any, args: Any, kwargs: Any, *, on: bool) -> tuple[Any, Any]:
    """What nnx's `eval` and `train` do, for layers that take their mode as a field or an argument."""
    for name in SWITCHES:
        if isinstance(getattr(context.module, name, None), bool):
            object.__setattr__(context.module, name, on)
    bound = inspect.signature(context.orig_method).bind_partial(*args, **kwargs)
    bound.arguments.update({name: on for name in SWITCHES if isinstance(bound.arguments.get(name), bool)})
    return bound.args, bound.kwargs


class LinenModel(LinenLayers):
    is_given_its_keys = True

    def __init__(
        self, given: Any, module: Any, variables: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> None:
        super().__init__()
        if not isinstance(variables, Mapping) or not all(isinstance(v, Mapping) for v in variables.values()):
            raise UsageError("the variables are not a dict of collections. Pass {'params': params}.")
        self.given, self._module, self._args = given, module, args
        self._is_bound = not isinstance(given, functools.partial)
        self._keywords = {name: value for name, value in keywords.items() if name != _RANDOM}
        self._hold({**variables, _RANDOM: _by_stream(keywords.get(_RANDOM))})
        self._held["values"] = [v if isinstance(v, jax.Array) else self.engine.taken(v) for v in self._values]
        self._trains = bool(self._variables()[_RANDOM]) or bool(keywords.get("mutable"))

    @property
    def _values(self) -> list[Any]:
        values: list[Any] = self._held["values"]
        return values

    def _hold(self, variables: Mapping[str, Any]) -> None:
        found, self._held["form"] = jax.tree_util.tree_flatten_with_path(dict(variables))
        self._held["values"] = [value for _, value in found]
        self._held["keys"] = [tuple(str(k.key) for k in keys if hasattr(k, "key")) for keys, _ in found]

    def _variables(self) -> dict[str, Any]:
        return dict(self._held["form"].unflatten(self._values))

    @property
    def entry(self) -> Callable[..., Any]:
        method = self._keywords.get("method") or "__call__"
        function = getattr(type(self._module), method) if isinstance(method, str) else method
        function = getattr(function, "__func__", function)
        own = {name: value for name, value in self._keywords.items() if name not in _APPLY_OPTIONS}
        return functools.partial(function, self._module, *self._args, **own)

    def layers(self) -> dict[str, Any]:
        paths = with_parents(weight.module for weight in self.weights())
        return {path: None if path else self._module for path in paths}

    def weights(self) -> list[Weight]:
        found: dict[tuple[str, str], Weight] = {}
        for index, (collection, *route) in enumerate(self._held["keys"]):
            module, name = ".".join(route[:-1]), route[-1]
            if collection == _RANDOM or (module, name) in found:
                name = f"{collection}_{name}_{index}" if (module, name) in found else f"{collection}.{name}"
            role: Any = {"params": "parameter", _RANDOM: "generator"}.get(collection, "buffer")
            put = functools.partial(self._put, index)
            found[module, name] = Weight(
                module, name, role, self._values[index], put, None, role == "parameter", role != "generator"
            )
        return list(found.values())

    def _put(self, index: int, value: Any) -> None:
        self._values[index] = value

    def call(self, inputs: Inputs) -> Any:
        variables = self._variables()
        options = {**self._keywords, _RANDOM: variables.pop(_RANDOM), **inputs.kwargs}
        # A partial returns what it changed. A bound module keeps it, as training does.
        keeps = self._is_bound or (self._held["mode"] is True and not options.get("mutable"))
        if self._held["mode"] is True:
            # Any stream that has no key of its own draws from this one.
            options[_RANDOM] = {
                "params": jax.random.key(random.getrandbits(31)),
                **_by_stream(options[_RANDOM]),
            }
            options["mutable"] = options.get("mutable") or [name for name in variables if name != "params"]
        with self.in_force():
            output = self._module.apply(variables, *self._args, *inputs.args, **options)
        if not keeps or options.get("mutable", False) is False:
            return output
        if changed := {name: tree for name, tree in output[1].items() if name in variables}:
            self._hold({**self._variables(), **changed})
        return output[0]

    def modes(self) -> dict[str, bool]:
        return {"": self._trains if self._held["mode"] is None else self._held["mode"]}

    def set_mode(self, *, training: bool) -> None:
        self._held["mode"] = training

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        if "" in modes:  # in the mode that it came in, its own arguments decide
            self._held["mode"] = None if modes[""] == self._trains else modes[""]

    def hand_to(self, function: Callable[[Any], object]) -> None:
        variables = self._variables()
        rngs = variables.pop(_RANDOM)
        if not self._is_bound:
            keys = {_RANDOM: rngs} if rngs else {}
            function(functools.partial(self._module.apply, variables, *self._args, **self._keywords, **keys))
            return
        bound = self._module.bind(variables, rngs=rngs, mutable=self._keywords["mutable"])
        function(getattr(bound, method) if (method := self._keywords["method"]) else bound)
        self._hold({**bound.variables, _RANDOM: rngs})

    def _saved(self) -> dict[str, Weight]:
        return {weight.path: weight for weight in self.weights() if weight.saved}

    def write(self, file_format: str, path: Path) -> None:
        if file_format != STATE_FORMAT:
            raise self.refusal(file_format)
        write_checkpoint({key: weight.value for key, weight in self._saved().items()}, path)

    def read(self, file_format: str, path: Path) -> Misfits:
        weights = self._saved()
        loaded, misfits = read_checkpoint({key: weight.value for key, weight in weights.items()}, path)
        for key, value in loaded.items():
            weights[key].put(value)
        return misfits

    def copied(self) -> object:
        raise NotApplicable(
            "a linen module and its variables never change, so a copy shares nothing that can"
        )


def _by_stream(rngs: Any) -> dict[str, Any]:
    if isinstance(rngs, Mapping):
        return dict(rngs)
    return {} if rngs is None else {"params": rngs}
