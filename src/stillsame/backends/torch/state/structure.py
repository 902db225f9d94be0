"""What a model and its optimizer are made of, beyond the values that decide today's outputs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import shards
from stillsame.backends.torch.arrays import Copier, dtype_name
from stillsame.backends.torch.state.reachable import TORCH
from stillsame.core.structure import Hook, LayerFacts, ModelStructure, OptimizerFacts, TensorFacts
from stillsame.errors import UsageError
from stillsame.portable.attributes import structure_of
from stillsame.portable.reachable import held_in


def take_structure(modules: dict[str, nn.Module], optimizer: Any) -> ModelStructure:
    found, held = structure_of(TORCH, modules, _memory), held_in(TORCH, modules)
    layers = {
        path: LayerFacts(**{**facts, "hooks": [Hook(*hook) for hook in facts["hooks"]]})
        for path, facts in found["layers"].items()
    }
    tensors = {
        path: TensorFacts(**facts, gradient=_size_of_gradient(held[path].tensor), handle=held[path].tensor)
        for path, facts in found["tensors"].items()
    }
    first_names = {id(facts.handle): path for path, facts in reversed(tensors.items())}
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
