"""Layers whose weights are torchao's tensor subclasses, with one integer or 8-bit float for each value."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.quantised.layer import QuantisedLayer, floats, recast, to_levels
from stillsame.core.capabilities.quantisation import QuantisedTensor
from stillsame.errors import NotApplicable


def layer_of(module: nn.Module) -> QuantisedLayer | None:
    names = tuple(name for name, weight in module.named_parameters(recurse=False) if _is_torchaos(weight))
    return _Layer(module, names) if names else None


def _is_torchaos(weight: torch.Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.")


def _is_readable(weight: Any) -> bool:
    parts = all(hasattr(weight, name) for name in ("qdata", "scale", "block_size"))
    return parts and weight.qdata.shape == weight.shape


class _Layer(QuantisedLayer):
    owns_children = False

    def read(self, name: str) -> QuantisedTensor:
        weight = getattr(self.module, name)
        if not _is_readable(weight):
            raise NotApplicable(f"the steps of a {type(weight).__name__} cannot be read")
        step = weight.scale.float().reshape(
            [-(-n // block) for n, block in zip(weight.shape, weight.block_size, strict=True)]
        )
        for axis, block in enumerate(weight.block_size):
            step = step.repeat_interleave(block, axis) if step.shape[axis] > 1 else step
        if weight.qdata.is_floating_point():
            kind = torch.finfo(weight.qdata.dtype)
            step = step * kind.eps * weight.qdata.float().abs().clamp(min=kind.tiny).log2().floor().exp2()
        scheme = dtype_name(getattr(weight, "target_dtype", weight.qdata.dtype))
        bits = int(scheme.removeprefix("int")) if scheme.startswith("int") else None
        return QuantisedTensor(
            floats(weight.dequantize()), floats(step), scheme, dtype=dtype_name(weight.dtype), bits=bits
        )

    def built(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        held = {name: getattr(self.module, name) for name in weights}
        cast = {name: weights[name].to(own.device, own.dtype) for name, own in held.items()}
        return recast(self.module, type(self.module), cast)

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        weight = getattr(self.module, self.names[0])
        how = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
        if how is None:
            return x
        if weight.qdata.is_floating_point():
            return x * (1 + torch.finfo(weight.qdata.dtype).eps / 4 * torch.randn_like(x))
        if (step := getattr(weight, "act_quant_scale", None)) is not None:
            zero = 0 if weight.act_quant_zero_point is None else weight.act_quant_zero_point.float().mean()
            step = step.max()
            return (x / step).round().clamp(-128 - zero, 127 - zero) * step  # type: ignore[no-any-return]
        by_row = type(getattr(how, "granularity", None)).__name__ != "PerTensor"
        return to_levels(x, 63 if getattr(how, "reduce_range", False) else 127, by_row=by_row)
