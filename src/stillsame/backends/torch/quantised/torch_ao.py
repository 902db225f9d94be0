"""The layers of torch.ao.quantization, dynamic and static."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn
from torch.ao.nn import intrinsic, quantized

from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.quantised.layer import QuantisedLayer, floats, recast, to_levels
from stillsame.core.capabilities.quantisation import QuantisedTensor
from stillsame.errors import NotApplicable

_PACKAGES = (
    "torch.ao.nn.quantized.modules",
    "torch.ao.nn.quantized.dynamic",
    "torch.ao.nn.intrinsic.quantized",
)
# Dynamic kernels spread 7 bits over the input's range.
_DYNAMIC_LEVELS = 63


def layer_of(module: nn.Module) -> QuantisedLayer | None:
    if isinstance(module, torch.ao.quantization.FakeQuantizeBase) and module.fake_quant_enabled.any():
        return _Simulated(module, ())
    if isinstance(module, torch.jit.ScriptModule):
        return _Scripted(module, ()) if "quantized::" in str(getattr(module, "inlined_graph", "")) else None
    stock = next((kind for kind in type(module).__mro__ if kind.__module__.startswith(_PACKAGES)), None)
    if stock is None:
        return None
    if isinstance(module, quantized.QFunctional):
        return _Functional(module, ())
    if isinstance(module, quantized.Quantize | quantized.DeQuantize):
        return _Layer(module, nn.Identity, None, dynamic=False)
    name, fused = stock.__name__, None
    if "intrinsic" in stock.__module__:
        fused = getattr(intrinsic, name, None)
        name = name.replace("ReLU", "").replace("BN", "BatchNorm")
    kind = getattr(nn, name, None)
    return kind and _Layer(module, kind, fused, dynamic="dynamic" in stock.__module__)


class _Layer(QuantisedLayer):
    def __init__(self, module: Any, kind: type[nn.Module], fused: Any, *, dynamic: bool) -> None:
        self._kind, self._fused, self._dynamic = kind, fused, dynamic
        self.recurrent = hasattr(module, "get_weight")
        self._packed = self.recurrent or inspect.ismethod(getattr(module, "weight", None))
        super().__init__(module, ())
        self.names = tuple(self._weights())

    def _weights(self) -> dict[str, torch.Tensor]:
        module: Any = self.module
        if not self._packed:
            return {}
        return dict(module.get_weight()) if self.recurrent else {"weight": module.weight()}

    def read(self, name: str) -> QuantisedTensor:
        weight = self._weights()[name]
        if not weight.is_quantized:  # it is stored in float16
            return QuantisedTensor.of_cast(floats(weight), "float16")
        if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            step: Any = weight.q_scale()
        else:
            step = floats(weight.q_per_channel_scales())
            step = step.reshape(-1, *[1] * (weight.ndim - weight.q_per_channel_axis() - 1))
        scheme, bits = dtype_name(weight.dtype).removeprefix("q"), 4 if weight.dtype == torch.quint4x2 else 8
        return QuantisedTensor(floats(weight.dequantize()), step, scheme, bits=bits)

    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        layer = self._with_weights(weights) if self._packed else recast(self.module, self._kind, {})
        return self._fused(layer, nn.ReLU()) if self._fused else layer

    def _with_weights(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        module: Any = self.module
        if self.recurrent:
            biases = module.get_bias()
        else:
            biases = {"bias": module.bias()} if hasattr(module, "bias") else {}
        biases = {name: bias.detach().clone() for name, bias in biases.items() if bias is not None}
        takes = inspect.signature(nn.RNNBase if issubclass(self._kind, nn.RNNBase) else self._kind).parameters
        settings = {
            name: vars(module)[name] for name in takes.keys() & vars(module).keys() - {"mode", "dtype"}
        }
        layer = self._kind(**settings | ({"bias": bool(biases)} if "bias" in takes else {}), device="meta")
        layer.load_state_dict({**weights, **biases}, assign=True)
        return layer

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        rounds = self._dynamic and all(weight.is_quantized for weight in self._weights().values())
        return to_levels(x, _DYNAMIC_LEVELS, by_row=False) if rounds else x


class _Functional(QuantisedLayer):
    methods = ("add", "add_relu", "add_scalar", "cat", "matmul", "mul", "mul_scalar")

    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        return quantized.FloatFunctional()


class _Simulated(QuantisedLayer):
    """The rounding of quantisation-aware training. It has no kernel to judge."""

    methods = ()

    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        return nn.Identity()


class _Scripted(QuantisedLayer):
    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        raise NotApplicable("its layers are compiled to TorchScript")
