"""Compares models on a device with no float64. A script, since registering a device cannot be undone."""

import copy
import json

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import stillsame

_setup_privateuseone_for_python_backend()
DEVICE = torch.device("privateuseone:0")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        made = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE
        )
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        def unwrapped(value):
            if type(value) in (torch.Tensor, nn.Parameter) and value.ndim:
                raise RuntimeError("Expected all tensors to be on the same device")
            return value.held if isinstance(value, cls) else "cpu" if value == DEVICE else value

        leaves = func is torch.ops.aten.dequantize.self or (kwargs or {}).get("device") == torch.device("cpu")
        args, kwargs = tree_map(unwrapped, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result if leaves else tree_map(lambda v: cls(v) if isinstance(v, torch.Tensor) else v, result)


class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.norm, self.activation = nn.Linear(16, 16), nn.LayerNorm(16), activation
        self.table = torch.randn(16)  # `model.cpu()` would leave it behind

    def forward(self, x):
        return self.activation(self.norm(self.first(x) + self.table))


def on_device(model):
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(OnDevice(parameter.detach())))
    model.table = OnDevice(model.table)
    return model


def outcome(a, b):
    report = stillsame.compare(a, b, x)
    return [report.verdict, [finding.where for finding in report.findings], report.checks[0].reason]


torch.manual_seed(0)
model, x = Net(nn.SiLU()), OnDevice(torch.randn(8, 16))
a, b, c = (on_device(model) for _ in range(3))
b.activation.forward = lambda x: x * x.sigmoid()
c.norm.eps = 1.2e-5
outcomes = {"rewrite": outcome(a, b), "slip": outcome(a, c)}
for side in (a, b):
    side.first.register_forward_hook(lambda _, args, y: y + torch.rand_like(y))
outcomes["random"] = outcome(a, b)
outcomes["stays"] = all(isinstance(tensor, OnDevice) for tensor in (*a.parameters(), a.table))
print(json.dumps(outcomes))
