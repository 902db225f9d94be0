"""Lists what is in a PyTorch model."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from stillsame.backends.torch.runner import TorchRunner
from stillsame.backends.torch.state import reachable
from stillsame.backends.torch.summary import flags
from stillsame.backends.torch.summary.inventory import Inventory, Sizes
from stillsame.backends.torch.summary.shapes import find_shapes
from stillsame.backends.torch.summary.watch import Seen, forms
from stillsame.core.runner import Inputs, Runner
from stillsame.report.summary import Layer, Memory, Summary
from stillsame.wording import listing


def summarise(runner: Runner, inputs: Inputs | None) -> Summary:
    assert isinstance(runner, TorchRunner)
    seen = Seen("not-run") if inputs is None else find_shapes(runner, inputs)
    with runner.activated() as modules:
        return listed(modules, seen, None if inputs is None else flags.input_tensors(runner.model, inputs))


def listed(modules: dict[str, nn.Module], seen: Seen, inputs: dict[str, torch.Tensor] | None) -> Summary:
    inventory, arguments = Inventory(modules, seen.built), inputs or {}
    layers = [inventory.layer(path, seen) for path in inventory.in_tree_order()]
    found = [*flags.of_model(modules), *flags.of_inputs(arguments, modules)]
    notes = [*seen.notes, *_blind_spots(modules, layers, seen)]
    sizes = Sizes.of(inventory.whole())
    return Summary(
        parameters=sizes.parameters,
        trainable=sizes.trainable,
        frozen=sizes.parameters - sizes.trainable,
        memory=Memory(
            sizes.parameter_bytes, sizes.buffer_bytes, None if inputs is None else seen.output_bytes
        ),
        shapes=seen.shapes,
        complete=seen.failure is None,
        inputs=forms(arguments),
        layers=layers,
        flags=found,
        notes=notes,
    )


def _blind_spots(modules: dict[str, nn.Module], layers: list[Layer], seen: Seen) -> Iterator[str]:
    if not modules:
        yield "No torch.nn.Module was found behind this callable. Pass the module itself."
    if lazy := [layer.name or "the model" for layer in layers if layer.lazy]:
        yield (
            f"The lazy parameters of {listing(lazy, limit=3)} are not counted: "
            "they have no size until inputs reach them."
        )
    if packed := [path or "the model" for path, module in modules.items() if _is_packed(module)]:
        yield f"What is packed in {listing(packed, limit=3)}, as quantized weights are, is not counted."
    if seen.built:
        yield "Lazy layers are counted at the sizes that these inputs give them. They are still unbuilt."
    if seen.hidden:
        yield "TorchScript hides the calls inside it, so the layers there have no output shapes."


def _is_packed(module: nn.Module) -> bool:
    return any(isinstance(value, torch.ScriptObject) for value in reachable.attributes(module).values())
