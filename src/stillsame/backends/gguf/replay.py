"""Runs the twin as llama.cpp rounds, or with each layer given what llama.cpp's had."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils import parametrize

from stillsame.backends.gguf.contents import Contents
from stillsame.backends.gguf.engine import Seen
from stillsame.backends.gguf.file import EMBEDDING
from stillsame.backends.gguf.twin import Rows, Twin, logits_of
from stillsame.backends.torch.twin.formats import stored
from stillsame.core.precision import Format, Grid
from stillsame.core.tensors import LazyTensor, Values


class Spot(NamedTuple):
    """The input or the output of the layer that holds a tensor."""

    tensor: str
    output: bool


def _operand_format(weight: LazyTensor) -> Format:
    """What llama.cpp's CPU kernels round an activation to before they multiply it by this weight."""
    if weight.is_float:
        return weight.dtype
    return Grid(8, 32 if weight.dtype.endswith(("_0", "_1", "_NL")) and weight.dtype[0] != "T" else 256)


def _layers(twin: Twin, model: Any, contents: Contents) -> dict[str, Any]:
    """By tensor: the module that holds it, each once."""
    found: dict[Any, str] = {}
    for name, link in twin.links.items():
        if name.endswith(".weight") and name in contents.tensors and name != EMBEDDING:
            module = model.get_submodule(link.parameter.rpartition(".")[0])
            if not isinstance(module, torch.nn.Embedding):
                found.setdefault(module, name)
    return {name: module for module, name in found.items()}


def _round_input(weight: LazyTensor, module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return stored(arguments[0], _operand_format(weight)), *arguments[1:]


def _round_output(module: Any, arguments: object, output: Any) -> Any:
    # The cache, the attention weights and the table for GELU are float16.
    return stored(output, "float16") if isinstance(output, torch.Tensor) else output


def _round_like_the_engine(module: Any, weight: LazyTensor) -> None:
    if len(weight.shape) > 1:
        module.register_forward_pre_hook(partial(_round_input, weight))
        module.register_forward_hook(_round_output)


def rounded_logits(twin: Twin, contents: Contents, rows: Rows) -> Values:
    model = twin.model(contents)
    for name, module in _layers(twin, model, contents).items():
        _round_like_the_engine(module, contents.tensors[name])
    return logits_of(model, rows)


@dataclass
class Replay:
    """One run of the twin on one row, with the engine's values put in at the `forced` spots, or at all."""

    twin: Twin
    contents: Contents
    seen: Mapping[str, Seen]
    rounding: bool = False
    """Also round as the engine does, which shows how far each spot may be off."""
    forced: Collection[Spot] | None = None
    made: dict[Spot, Values] = field(default_factory=dict)
    """What the twin had at each spot before that, in the order of the run."""
    engine: dict[Spot, Values] = field(default_factory=dict)
    """The engine's values there, in the twin's layout."""

    def run(self, row: Sequence[int]) -> Values:
        model = self.twin.model(self.contents)
        for name, module in _layers(self.twin, model, self.contents).items():
            if name in self.seen:
                module.register_forward_pre_hook(partial(self._before, name))
                module.register_forward_hook(partial(self._after, name))
            if self.rounding:
                _round_like_the_engine(module, self.contents.tensors[name])
        return logits_of(model, [row])

    def _before(self, name: str, module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._put_in(Spot(name, False), arguments[0], self.seen[name].input), *arguments[1:]

    def _after(self, name: str, module: Any, arguments: object, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):  # a router also gives its choices
            return output
        theirs, order = self.seen[name].output, self.twin.links[name].layout.order
        theirs = theirs if order is None else theirs[..., np.argsort(order)]
        if parametrize.is_parametrized(module, "bias"):
            theirs = theirs + module.bias.numpy()
        return self._put_in(Spot(name, True), output, theirs)

    def _put_in(self, spot: Spot, ours: torch.Tensor, theirs: Values) -> torch.Tensor:
        if ours.numel() != theirs.size:
            return ours
        if ours.ndim == 4 and ours.shape[1:3] == theirs.shape[2:0:-1]:  # heads before positions
            theirs = theirs.swapaxes(1, 2)
        self.made[spot], self.engine[spot] = ours.numpy().copy(), theirs.reshape(ours.shape)
        return torch.tensor(self.engine[spot]) if self.forced is None or spot in self.forced else ours
