"""The summary of a checkpoint, whose layers are known only from the dots in its keys."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from stillsame.core.capabilities.summary import (
    LayerSpec,
    ObservedShapes,
    Outline,
    TensorSpec,
    WeightSpec,
    parent_of,
)
from stillsame.core.progress import announce
from stillsame.core.tensors import Checkpoint, LazyTensor
from stillsame.report.summary import Flag, Summary
from stillsame.report.summary_builder import build_summary
from stillsame.weights.keys import in_layer_order
from stillsame.weights.layouts import named

_NO_CODE = (
    "A checkpoint does not tell layer types, modes or what is trainable. Each float tensor counts as a "
    "parameter, running statistics too, and any other as a buffer."
)


def summary_of_weights(checkpoint: Checkpoint) -> Summary:
    keys = in_layer_order(checkpoint.tensors)
    held: dict[str, dict[str, LazyTensor]] = {"": {}}
    for key in keys:
        *modules, name = key.split(".")
        for depth in range(len(modules)):
            held.setdefault(".".join(modules[: depth + 1]), {})
        held[".".join(modules)][name] = checkpoint.tensors[key]
    layers = {path: _layer(tensors) for path, tensors in held.items()}
    for path in layers:
        if (parent := parent_of(path, layers)) is not None:
            layers[parent].children.append(path)
    notes = [*checkpoint.notes, _NO_CODE]
    if checkpoint.unreadable:
        notes.append(f"There are shapes but no values for {named(checkpoint.unreadable)}.")
    summary = build_summary(Outline(layers, ObservedShapes("not-run"), None, notes))
    announce("looking for NaN and infinity")
    readable = (key for key in keys if key not in checkpoint.unreadable)
    if bad := [key for key in readable if not np.isfinite(checkpoint.tensors[key].extremes).all()]:
        summary.flags.insert(0, Flag("non-finite", bad, f"There is NaN or infinity in {named(bad)}."))
    return replace(summary, weights_only=True)


def _layer(tensors: dict[str, LazyTensor]) -> LayerSpec:
    weights = {
        name: WeightSpec(
            TensorSpec.of(t.shape, t.dtype, None, t.identity or object()), t.is_float, True, True
        )
        for name, t in tensors.items()
    }
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    return LayerSpec(shapes, False, [], weights)
