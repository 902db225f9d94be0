"""Outlines the worker's model for `summary`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stillsame.backends.torch import private
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.summary import NO_MODULES
from stillsame.backends.torch.summary.specs import dtype_for
from stillsame.core.capabilities.summary import (
    LayerSpec,
    ObservedShapes,
    Outline,
    TensorSpec,
    WeightPlacement,
    WeightSpec,
    weights_in,
)
from stillsame.core.runner import Inputs, Plan
from stillsame.errors import UsageError

if TYPE_CHECKING:
    from stillsame.backends.remote.runner import RemoteRunner


def outline_of(runner: RemoteRunner, inputs: Inputs | None) -> Outline:
    private.require_basics()
    layers, given = _specs(runner, inputs)
    notes = [] if layers else [NO_MODULES]
    if inputs is None:
        return Outline(layers, ObservedShapes("not-run"), None, notes)
    usual = WeightPlacement.of(weights_in(layers).values())
    if any(usual.other_dtype(spec) or usual.other_device(spec, given.values()) for spec in given.values()):
        # Copies go by value, and the worker puts those on the model's device.
        inputs = calling.copied(inputs, lambda tensor: tensor.to(dtype_for(tensor, usual)))
    return Outline(layers, _shapes(runner, inputs), given, notes)


def _shapes(runner: RemoteRunner, inputs: Inputs) -> ObservedShapes:
    seen = ObservedShapes.in_run(runner.run(inputs, Plan(layers=True)))
    if seen.failure is None:
        return replace(seen, built=_built(runner, inputs))
    if mistake := runner.call_mistake(inputs, seen.failure.error, rank=True):
        raise UsageError(f"the model cannot be called: {mistake}")
    place = f" (in {seen.failure.where})" if seen.failure.where else ""
    note = f"The model stopped, so later layers have no shapes: {seen.failure.error.rstrip('.')}{place}."
    return replace(seen, notes=[note])


def _built(runner: RemoteRunner, inputs: Inputs) -> dict[str, int]:
    """The number of elements that a call gives to each tensor, if any is lazy."""
    ready = runner.initialised(inputs)
    if not isinstance(ready, type(runner)) or ready is runner:
        return {}
    weights = weights_in(_specs(ready, None)[0])
    return {path: size for path, weight in weights.items() if (size := weight.tensor.elements) is not None}


def _specs(runner: RemoteRunner, inputs: Inputs | None) -> tuple[dict[str, LayerSpec], dict[str, TensorSpec]]:
    layers, given = runner.ask("listing the layers", "outline", inputs=inputs and runner.link.sent(inputs))
    return (
        {path: _layer(layer) for path, layer in layers.items()},
        {path: TensorSpec.of(**form) for path, form in given.items()},
    )


def _layer(layer: dict[str, Any]) -> LayerSpec:
    weights = {name: _weight(held) for name, held in layer["held"].items()}
    loose = {name: [TensorSpec.of(**form) for form in forms] for name, forms in layer["loose"].items()}
    return LayerSpec(layer["type"], layer["training"], layer["children"], weights, loose)


def _weight(held: dict[str, Any]) -> WeightSpec:
    form = held["tensor"]
    tensor = TensorSpec.of(**form) if form else TensorSpec((), "float32", None, "cpu", identity=object())
    trainable = held["trainable"] and tensor.is_float
    return WeightSpec(tensor, held["role"] == "parameter", trainable, held["saved"])
