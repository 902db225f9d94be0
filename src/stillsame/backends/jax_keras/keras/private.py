"""Every use of an API that Keras keeps private."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import torch
from keras.src.backend.common import global_state

INPUT_CHECK = "_assert_input_compatibility"


@contextmanager
def own_globals() -> Iterator[None]:
    """Keras's global seed generator starts anew, from Python's; its counters of names are put back."""
    held = vars(global_state.GLOBAL_STATE_TRACKER)
    found = dict(held)
    held.update({name: copy.copy(value) for name, value in found.items() if isinstance(value, dict)})
    drop_global_generator()
    try:
        yield
    finally:
        held.clear()
        held.update(found)


def drop_global_generator() -> None:
    vars(global_state.GLOBAL_STATE_TRACKER).pop("global_seed_generator", None)


def attributes(layer: Any) -> dict[str, Any]:
    """On torch, a layer that is an attribute is held among the modules."""
    return {**vars(layer), **vars(layer).get("_modules", {})}


@functools.cache
def bookkeeping() -> frozenset[str]:
    """The attributes that every layer has."""
    with own_globals():
        return frozenset(vars(keras.Model())) | {"_called", "_build_shapes_dict", "_torch_params"}


def sublayers(layer: Any) -> list[Any]:
    return [inner for inner in layer._layers if not isinstance(inner, keras.layers.InputLayer)]


def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def is_statistic(variable: Any, layer: Any) -> bool:
    """It is not trained, and not because it or its layer was frozen."""
    return any(variable is other for other in layer._non_trainable_variables)


def generator_states(layer: Any) -> list[Any]:
    return [generator.state for generator in layer._seed_generators]


def value_of(variable: Any) -> Any:
    return variable._value


def put_value(variable: Any, value: Any) -> None:
    if isinstance(variable._value, torch.Tensor):
        variable._value.data = value.data
    else:
        variable._value = value
