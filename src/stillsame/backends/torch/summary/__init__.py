"""Outlines a PyTorch model for `summary`."""

from __future__ import annotations

import torch

from stillsame.backends.torch import nested
from stillsame.backends.torch.branch import Branch
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.state import device_maps
from stillsame.backends.torch.state.reachable import TORCH
from stillsame.backends.torch.summary.shapes import find_shapes
from stillsame.backends.torch.summary.specs import layer_specs, placed_spec
from stillsame.core.capabilities.summary import ObservedShapes, Outline, TensorSpec
from stillsame.core.runner import Inputs
from stillsame.wording import count, listing

NO_MODULES = "No torch.nn.Module was found behind this callable. Pass the module itself."


def outline_of(runner: Branch, inputs: Inputs | None) -> Outline:
    seen = ObservedShapes("not-run") if inputs is None else find_shapes(runner, inputs)
    with runner.activated() as modules:
        notes = [] if modules else [NO_MODULES]
        if packed := [path or "the model" for path, module in modules.items() if _is_packed(module)]:
            notes.append(
                f"What is packed in {listing(packed, limit=3)}, as quantized weights are, is not counted."
            )
        if offloaded := device_maps.offloaded(modules.values()):
            notes.append(f"accelerate has offloaded {count(len(offloaded), 'tensor')}. They count as loaded.")
        given = None if inputs is None else _input_specs(runner.model, inputs)
        return Outline(layer_specs(modules), seen, given, notes)


def _input_specs(model: object, inputs: Inputs) -> dict[str, TensorSpec]:
    return {
        path: placed_spec(leaf)
        for name, value in calling.by_name(model, inputs).items()
        for path, leaf in nested.leaves(value, name if isinstance(name, str) else f"[{name}]")
        if isinstance(leaf, torch.Tensor)
    }


def _is_packed(module: torch.nn.Module) -> bool:
    return any(isinstance(value, torch.ScriptObject) for value in TORCH.attributes(module).values())
