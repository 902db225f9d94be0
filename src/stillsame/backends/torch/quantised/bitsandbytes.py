"""The 4-bit and 8-bit linear layers of bitsandbytes."""

from __future__ import annotations

import copy
import sys
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.private.bitsandbytes import unpacked_4bit
from stillsame.backends.torch.quantised.layer import QuantisedLayer, floats, recast, to_levels
from stillsame.core.capabilities.quantisation import QuantisedTensor
from stillsame.errors import NotApplicable

# Double quantisation keeps each scale's distance from their mean in an 8-bit code with gaps of up to this.
_SCALE_STEP = 0.015


def layer_of(module: Any) -> QuantisedLayer | None:
    if (library := sys.modules.get("bitsandbytes")) is None:
        return None
    if isinstance(module, library.nn.Linear4bit) and module.weight.quant_state is not None:
        return _FourBit(module)
    if isinstance(module, library.nn.Linear8bitLt) and module.weight.dtype == torch.int8:
        return _EightBit(module)
    return None


def require_loadable(modules: Iterable[nn.Module]) -> None:
    for layer in map(layer_of, modules):
        if isinstance(layer, _FourBit):
            raise NotApplicable("bitsandbytes' 4-bit layers cannot be filled by load_state_dict")
        if isinstance(layer, _EightBit) and layer.module.weight.SCB is None:
            raise NotApplicable("once they have run, bitsandbytes' 8-bit layers refuse load_state_dict")


def require_movable(modules: Iterable[nn.Module]) -> None:
    if any(map(layer_of, modules)):
        raise NotApplicable("bitsandbytes layers are tied to the device and dtype that they were loaded for")


class _Linear(QuantisedLayer):
    module: Any

    def __init__(self, module: Any) -> None:
        super().__init__(module, ("weight",) if module.bias is None else ("weight", "bias"))

    @abstractmethod
    def weight(self) -> QuantisedTensor: ...

    def read(self, name: str) -> QuantisedTensor:
        if name == "weight":
            return self.weight()
        # The layer's first call casts its bias for good.
        return QuantisedTensor.of_cast(floats(self.module.bias), dtype_name(self.module.bias.dtype))

    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        cast = {name: weight.to(self.module.weight.device, self.dtype) for name, weight in weights.items()}
        return recast(self.module, nn.Linear, cast)


class _FourBit(_Linear):
    def weight(self) -> QuantisedTensor:
        functional = sys.modules["bitsandbytes"].functional
        data, state = self.module.weight.data, copy.copy(self.module.weight.quant_state)
        dtype, doubly = state.dtype, state.nested
        if getattr(state, "packing_format_for_cpu", False):  # its first call on a CPU with AVX-512 repacks it
            doubly, state.original_nested = state.original_nested, False
            data, state = unpacked_4bit(data, state)
            state.absmax = state.absmax.T.reshape(-1)
        elif doubly:
            state.absmax = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        state.absmax, state.nested, state.dtype = state.absmax.float(), False, torch.float32
        values = functional.dequantize_4bit(data, state).reshape(state.shape)
        scale = state.absmax.repeat_interleave(state.blocksize)[: values.numel()].reshape(values.shape)
        levels = state.code.to(values).unique()
        edges = torch.cat([levels[:1], (levels[1:] + levels[:-1]) / 2, levels[-1:]])
        level = torch.bucketize((values / scale).nan_to_num(), edges[1:-1])
        low, high = edges[level] * scale, edges[level + 1] * scale
        doubt = _SCALE_STEP * (state.absmax - state.absmax.mean()).abs().max() if doubly else 0.0
        step, centre = floats((high - low).abs() + doubt), floats((low + high) / 2)
        return QuantisedTensor(floats(values), step, state.quant_type, dtype=dtype_name(dtype), centre=centre)

    def arithmetic(self) -> torch.dtype:
        return max(
            self.module.compute_dtype or torch.float32,
            self.module.weight.quant_state.dtype,
            key=lambda kind: torch.finfo(kind).eps,
        )


class _EightBit(_Linear):
    def weight(self) -> QuantisedTensor:
        weight = self.module.weight
        step = (self.module.state.SCB if weight.SCB is None else weight.SCB).float()[:, None] / 127
        # The library casts weights to float16 before it rounds them.
        return QuantisedTensor(floats(weight.data * step), floats(step), dtype="float16")

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        return to_levels(x, 127, by_row=True)

    def arithmetic(self) -> torch.dtype:
        return torch.float16
