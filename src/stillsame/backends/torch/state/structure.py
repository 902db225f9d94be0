"""What a model and its optimizer are made of, beyond the values that decide today's outputs."""

from __future__ import annotations

import gc
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private, shards
from stillsame.backends.torch.arrays import Copier, dtype_name
from stillsame.backends.torch.state.attributes import callable_parts, layer_type
from stillsame.core.structure import Hook, LayerFacts, ModelStructure, OptimizerFacts, TensorFacts
from stillsame.core.values import join
from stillsame.errors import UsageError


def take_structure(modules: dict[str, nn.Module], optimizer: Any) -> ModelStructure:
    libraries = {_library_of(type(module)) for module in modules.values()} - {None, "torch"}
    layers, tensors, first_names = {}, {}, dict[int, str]()
    first_holders: dict[object, str] = {}
    for path, module in modules.items():
        parameters, buffers, unsaved = private.registered(module)
        hooks = [_hook(kind, key, function, libraries) for kind, key, function in private.hooks_of(module)]
        lazy = any(nn.parameter.is_lazy(tensor) for tensor in (*parameters.values(), *buffers.values()))
        layers[path] = LayerFacts(layer_type(module), getattr(module, "training", False), hooks, lazy)
        for name, tensor in {**parameters, **buffers}.items():
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                tensor_path = join(path, name)
                first_names.setdefault(id(tensor), tensor_path)
                hooks += [_hook(*found, libraries) for found in private.hooks_of(tensor)]
                tensors[tensor_path] = TensorFacts(
                    module=path,
                    saved=name not in unsaved,
                    dtype=dtype_name(tensor.dtype),
                    device=str(tensor.device),
                    trainable=tensor.requires_grad and name in parameters,
                    tied_to=first_holders.setdefault(_memory(tensor), tensor_path),
                    gradient=_size_of_gradient(tensor),
                    handle=tensor,
                )
    process = {
        "gradient mode": torch.is_grad_enabled(),
        "default dtype": dtype_name(torch.get_default_dtype()),
        "default device": str(torch.get_default_device()),
        "choice of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "float32 matmul precision": _matmul_precision(),
    }
    return ModelStructure(layers, tensors, process, optimizer and _optimizer_facts(optimizer, first_names))


def _memory(tensor: torch.Tensor) -> object:
    """Two parameters on one storage are tied as well as one parameter under two names."""
    plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    address = tensor.data_ptr() if plain and tensor.numel() else 0
    return (tensor.device, address, tensor.numel()) if address else id(tensor)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each back end apart
        return "set by back end"


def _size_of_gradient(tensor: torch.Tensor) -> float:
    grad = shards.local(tensor.grad) if tensor.is_leaf and not tensor.is_meta else None
    return (
        0.0 if grad is None else float(grad.detach().to_dense().abs().nan_to_num().sum(dtype=torch.float32))
    )


def _library_of(thing: Any) -> str | None:
    """The installed package that defines a class or function. None for the user's own code."""
    name = getattr(thing, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    installed = file and any(Path(file).is_relative_to(sysconfig.get_path(k)) for k in ("purelib", "platlib"))
    return name.partition(".")[0] if installed or (file and "site-packages" in Path(file).parts) else None


def _hook(kind: str, key: int, function: Any, libraries: set[str | None]) -> Hook:
    return Hook(kind, key, callable_parts(function)[0], _library_of(function) in libraries)


def _optimizer_facts(optimizer: Any, names: dict[int, str]) -> OptimizerFacts:
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer.")
    settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {number: optimizer.state.get(parameter, {}) for number, parameter in enumerate(held)}
    return OptimizerFacts(
        trains={names[id(parameter)] for parameter in held if id(parameter) in names},
        settings=Copier().tree({"param_groups": settings}),
        state={
            names.get(id(held[n]), f"parameter {n}"): Copier().tree(values) for n, values in state.items()
        },
    )


def held_by_an_optimizer(parameters: list[Any]) -> Iterator[bool]:
    """For each, whether some live optimizer of the process still steps it."""
    optimizers = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.optim.Optimizer)]
    held = {id(p) for o in optimizers for group in getattr(o, "param_groups", ()) for p in group["params"]}
    return (id(parameter) in held for parameter in parameters)
