"""Reads, copies and restores tensors, with only what torch 1.4 has or can do without."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ...portable.framework import Framework, KeptTensor

_NUMPY_FLOATS = ("float16", "float32", "float64")
# During a float64 run, `.dtype` answers as it would in a native one.
real_dtype: Any = torch.Tensor.dtype.__get__  # type: ignore[attr-defined]


def is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, getattr(torch.nn.parameter, "UninitializedTensorMixin", ()))


def _is_plain(tensor: Any) -> bool:
    if is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return False
    return not getattr(tensor, "is_meta", False) and not getattr(tensor, "is_nested", False)


def _is_inference(tensor: Any) -> bool:
    return not is_lazy(tensor) and hasattr(tensor, "is_inference") and bool(tensor.is_inference())


def _writing(tensor: Any) -> AbstractContextManager[Any]:
    return torch.inference_mode() if _is_inference(tensor) else nullcontext()


def _is_writable(tensor: Any) -> bool:
    """An expanded tensor shows one value in many places."""
    return _is_plain(tensor) and not any(
        step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape)
    )


def _layout(tensor: Any) -> tuple[Any, ...]:
    if not _is_plain(tensor):
        return (tensor.dtype,)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _same_values(a: Any, b: Any) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.is_floating_point() and a.element_size() < 4:  # old versions cannot compare these on a CPU
        a, b = a.float(), b.float()
    return bool(torch.equal(a, b) or ((a == b) | ((a != a) & (b != b))).all())


class _KeptTorchTensor(KeptTensor):
    def __init__(self, tensor: Any, earlier: _KeptTorchTensor | None) -> None:
        self._tensor, self._kind, self._data = tensor, type(tensor), tensor.data
        self._needs_grad, self._grad = tensor.requires_grad, tensor.grad if tensor.is_leaf else None
        self._layout = _layout(self._data)
        self.values: Any = earlier and earlier.values
        if is_lazy(tensor) or not _is_writable(self._data):
            self.values = None
        elif self.values is None or not _same_values(self._data, self.values):
            self.values = self._data.clone()

    def restore(self) -> bool:
        tensor = self._tensor
        changed = type(tensor) is not self._kind or _layout(tensor.data) != self._layout
        if changed:
            tensor.data, tensor.__class__ = self._data, self._kind
        if tensor.is_leaf and tensor.requires_grad != self._needs_grad:
            tensor.requires_grad = self._needs_grad
        if tensor.is_leaf and tensor.grad is not self._grad:
            tensor.grad = self._grad
        if self.values is None or _same_values(self._data, self.values):
            return changed
        with _writing(self._data):
            self._data.copy_(self.values)
        return True


class TorchTensors(Framework):
    name, title = "torch", "torch"
    tensor_type = torch.Tensor

    def array(self, tensor: Any) -> Any:
        try:
            tensor = tensor.detach()
            if getattr(tensor, "is_nested", False):
                tensor = tensor.to_padded_tensor(0.0)
            elif tensor.is_quantized:
                tensor = tensor.dequantize()
            elif tensor.layout != torch.strided:
                tensor = tensor.to_dense()
            if tensor.is_floating_point() and self.dtype(tensor) not in _NUMPY_FLOATS:
                tensor = tensor.float()
            # Of a copy, because `.numpy()` marks a storage as never to be resized.
            return tensor.to("cpu", copy=True).numpy()
        except (RuntimeError, TypeError, ValueError):
            return None

    def dtype(self, tensor: Any) -> str:
        return str(real_dtype(tensor)).rpartition(".")[2]

    def device(self, tensor: Any) -> str:
        return str(tensor.device)

    def tensor(self, data: Any, dtype: str, device: str) -> Any:
        return torch.from_numpy(np.require(data, requirements=["C", "W"])).to(device, getattr(torch, dtype))

    def like(self, data: Any, tensor: Any) -> Any:
        new = super().like(np.array(data), tensor)
        # The layout is kept, or a later `.view` would fail.
        fits = _is_plain(tensor) and new.shape == tensor.shape
        return torch.empty_like(tensor.detach()).copy_(new) if fits else new

    def copy(self, tensor: Any, dtype: str | None = None, device: str | None = None) -> Any:
        own = tensor.detach().clone().to(device or tensor.device, getattr(torch, dtype or self.dtype(tensor)))
        if type(own) is torch.Tensor and not isinstance(tensor, torch.nn.Parameter):
            own.__class__ = type(tensor)  # before 1.7, operators drop a subclass
            vars(own).update(vars(tensor))
        return own.requires_grad_(tensor.requires_grad)

    def memory(self, tensor: Any) -> int:
        plain = _is_plain(tensor) and tensor.numel()
        return hash((tensor.data_ptr(), tensor.numel())) if plain else id(tensor)

    def is_inference(self, tensor: Any) -> bool:
        return _is_inference(tensor)

    def keep(self, tensor: Any, earlier: Any) -> KeptTensor:
        return _KeptTorchTensor(tensor, earlier)

    def overwrite(self, tensor: Any, data: Any, *, visibly: bool = False) -> None:
        if _is_writable(tensor):
            with torch.no_grad(), _writing(tensor):
                (tensor if visibly else tensor.data).copy_(self.tensor(data, self.dtype(tensor), "cpu"))

    def named_tuple(self, name: str) -> Any:
        return torch.nn.utils.rnn.PackedSequence if name == "PackedSequence" else None
