"""Takes the quantisers of torch.ao, torchao and bitsandbytes out of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.branch import Branch, attempt
from stillsame.backends.torch.quantised import bitsandbytes, fx_graphs, torch_ao, torchao
from stillsame.backends.torch.quantised.layer import QuantisedLayer
from stillsame.backends.torch.quantised.measuring import Measurements
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.core.capabilities.quantisation import Floats, QuantisedTensor, Quantisers, Unquantised
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import join, within

_LIBRARIES = (torch_ao, fx_graphs, torchao, bitsandbytes)


def quantisers_of(model: Branch) -> Quantisers | None:
    layers: dict[str, QuantisedLayer] = {}
    owner = None
    with model.activated() as modules:
        for path, module in modules.items():
            found = next(filter(None, (library.layer_of(module) for library in _LIBRARIES)), None)
            if found and not (owner is not None and within(path, owner)):
                layers[path], owner = found, path if found.owns_children else None
                found.dtype = model.placement.dtype or torch.float32
    return _TorchQuantisers(model, layers) if layers else None


class _TorchQuantisers(Quantisers):
    def __init__(self, model: Branch, layers: dict[str, QuantisedLayer]) -> None:
        self._model, self._layers = model, layers

    @property
    def tensors(self) -> Mapping[str, Callable[[], QuantisedTensor]]:
        return {
            join(path, name): partial(self._read, layer, name)
            for path, layer in self._layers.items()
            for name in layer.names
        }

    def _read(self, layer: QuantisedLayer, name: str) -> QuantisedTensor:
        with self._model.activated(), torch.no_grad():
            return attempt(layer.read, name)

    def keeps_norm(self, tensor: str, source: str, norm: str) -> bool:
        ours, theirs = tensor.split("."), source.split(".")
        while ours and theirs and ours[-1] == theirs[-1]:  # what is left is a wrapper's prefix
            del ours[-1], theirs[-1]
        if norm.split(".")[: len(theirs)] != theirs:  # the layers were renamed
            return bool(self._norms)
        return ".".join([*ours, *norm.split(".")[len(theirs) :]]) in self._norms

    @cached_property
    def _norms(self) -> set[str]:
        with self._model.activated() as modules:
            return {path for path, module in modules.items() if hasattr(module, "running_var")}

    @contextmanager
    def taken_out(self, sources: Mapping[str, Floats], inputs: Inputs) -> Iterator[Unquantised]:
        measured, floated = Measurements(), {}
        with self._model.restoring(), torch.no_grad():
            for path, layer in self._layers.items():
                given = {name: sources[key] for name in layer.names if (key := join(path, name)) in sources}
                floated[id(layer.module)] = attempt(layer.in_float, given)
                measured.watch(path, layer, floated[id(layer.module)])
            attempt(self._model.call, inputs)
        runner = self._with_layers(floated)
        assert isinstance(runner, Runner)
        yield Unquantised(runner, measured.layers, measured.kernels, measured.ranges)

    def _with_layers(self, floated: dict[int, nn.Module]) -> Branch:
        def put_in(model: Any) -> None:
            for module in (*named_modules(model).values(), *floated.values()):
                children = private.table_of_children(module)
                children.update({name: floated[id(c)] for name, c in children.items() if id(c) in floated})

        root = self._model.model
        return replace(self._model.after_adjusting(put_in), model=floated.get(id(root), root))
