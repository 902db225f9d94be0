"""Outlines a Flax or Keras model for `summary`."""

from __future__ import annotations

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.attributes import layer_type
from stillsame.backends.jax_keras.model import Model, Weight
from stillsame.core.capabilities.summary import (
    LayerSpec,
    ObservedShapes,
    Outline,
    TensorSpec,
    WeightSpec,
    parent_of,
    specs_in,
)
from stillsame.core.run import Run
from stillsame.core.values import within


def outline_of(model: Model, run: Run | None) -> Outline:
    """The run, if there was one, has recorded its layers."""
    seen = ObservedShapes("not-run") if run is None else _shapes(run)
    met, modes, notes = model.met_layers(), model.modes(), []
    types = {path: layer_type(layer) for path, layer in met.items()} or {"": "function"}
    # Most layers have no mode of their own.
    layers = {
        path: LayerSpec(kind, modes.get(path, any(modes.values())), [], {}) for path, kind in types.items()
    }
    for path in layers:
        if (parent := parent_of(path, layers)) is not None:
            layers[parent].children.append(path)
    weights = [weight for weight in model.weights() if weight.role != "generator"]
    for weight in weights:
        own = layers[weight.module].weights
        # Keras lets a layer give two weights one name.
        own[f"{weight.name}[{len(own)}]" if weight.name in own else weight.name] = _spec(weight)
    if run is None and any(layer is None for layer in met.values()):
        notes.append("A linen module makes its layers as it runs. Give inputs to see all, with their types.")
    if not model.is_module and not weights:
        notes.append("The weights that a plain function holds are not counted. Pass the model itself.")
    # Siblings go in the order that they ran in, where that is known.
    ran = [*seen.calls, *layers]
    order = sorted(layers, key=lambda path: next(n for n, inner in enumerate(ran) if within(inner, path)))
    inputs = None if run is None else specs_in(run.root.inputs)
    return Outline(layers, seen, inputs, notes, order, torch_rules=False)


def _shapes(run: Run) -> ObservedShapes:
    seen = ObservedShapes.in_run(run)
    first_calls = (call for call in run.root.walk() if not call.key.occurrence)
    seen.outputs = {call.key.path: list(specs_in(call.outputs or {}).items()) for call in first_calls}
    if run.failure:
        seen.notes.append(f"The model stopped at {run.failure.where or 'the top level'}: {run.failure.error}")
    return seen


def _spec(weight: Weight) -> WeightSpec:
    value, identity = weight.value, object() if weight.holder is None else id(weight.holder)
    tensor = TensorSpec.of(value.shape, trees.dtype_of(value), str(value.device), identity)
    return WeightSpec(tensor, weight.role == "parameter", weight.trainable, weight.saved)
