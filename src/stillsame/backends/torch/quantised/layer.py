"""What each quantisation library has to tell about one of its layers."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.core.capabilities.quantisation import Floats, QuantisedTensor
from stillsame.errors import NotApplicable

Step = Callable[[torch.Tensor, torch.Tensor], None]
"""Is shown a quantised result, and what float arithmetic makes of the same operands."""


class QuantisedLayer(ABC):
    owns_children = True
    """The modules inside it are part of how it is stored."""
    methods: tuple[str, ...] = ("forward",)
    recurrent = False
    """It rounds a state of its own too, which cannot be seen."""
    dtype = torch.float32
    """Of the model's float weights."""

    def __init__(self, module: nn.Module, names: tuple[str, ...]) -> None:
        """`names`: of its quantised weights, as the float layer calls them."""
        self.module, self.names = module, names

    def read(self, name: str) -> QuantisedTensor:
        raise NotApplicable(f"the weights of a {type(self.module).__name__} cannot be read")

    @abstractmethod
    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        """The float layer with these float32 weights, and all else as this one has it."""

    def show_steps(self, step: Step) -> None:  # noqa: B027
        """Inside `restoring`, for one that quantises between its children."""

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """Its input, rounded as coarsely as its kernel does."""
        return x

    def arithmetic(self) -> torch.dtype:
        """The narrowest float that its kernel uses, its input's apart."""
        return torch.float32

    def in_float(self, given: Mapping[str, Floats]) -> nn.Module:
        """Weights that are not given are dequantised."""
        arrays = {name: given[name] if name in given else self.read(name).values for name in self.names}
        layer = self.built(
            {n: torch.from_numpy(np.array(x, np.float32, order="C")) for n, x in arrays.items()}
        )
        if self.owns_children:
            layer.eval()  # quantised layers ignore their mode
        for name, table in vars(self.module).items():
            if "forward" in name and "hooks" in name:  # the user's hooks are part of the model
                vars(layer)[name] = copy.copy(table)
        return layer


def recast(module: nn.Module, kind: type[nn.Module], weights: Mapping[str, torch.Tensor | None]) -> nn.Module:
    """A module of that class with this one's attributes, and other weights."""
    layer = kind.__new__(kind)

    def own(value: Any) -> Any:
        """accelerate, for one, patches `forward` with functions that are bound to the module."""
        if isinstance(value, MethodType) and value.__self__ is module:
            is_stock = value.__func__ is type(module).forward
            return MethodType(kind.forward if is_stock else value.__func__, layer)
        if isinstance(value, partial) and value.args and value.args[0] is module:
            return partial(value.func, layer, *value.args[1:], **value.keywords)
        return copy.copy(value) if isinstance(value, dict | set) else value

    vars(layer).update({name: own(value) for name, value in vars(module).items()})
    for name, weight in weights.items():
        vars(layer).pop(name, None)
        layer.register_parameter(name, None if weight is None else nn.Parameter(weight.detach(), False))
    return layer


def floats(tensor: torch.Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def to_levels(x: torch.Tensor, levels: int, *, by_row: bool) -> torch.Tensor:
    """Rounded to that many levels on either side of zero, up to its largest value."""
    peak = x.abs().amax(-1, keepdim=True) if by_row else x.abs().max()
    step = (peak / levels).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / step).round() * step
