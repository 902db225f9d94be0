"""Looks into, calls and moves an `nn.Module`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from ...portable.constants import Constants
from ...portable.framework import Held, counted, direction
from ...portable.values import tensors_in
from . import checkpoints, float64
from .tensors import TorchTensors, is_lazy

_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_FLAGS = {
    "matmul precision": "get_float32_matmul_precision",
    "deterministic": "are_deterministic_algorithms_enabled",
    "cpu instructions": "backends.cpu.get_cpu_capability",
    "threads": "get_num_threads",
    "mkldnn": "backends.mkldnn.enabled",
}
_GPU_FLAGS = {
    "gpu": "cuda.get_device_name",
    "cuda": "version.cuda",
    "cudnn": "backends.cudnn.version",
    "cudnn tf32": "backends.cudnn.allow_tf32",
    "cudnn benchmark": "backends.cudnn.benchmark",
}


def _frames_compiled() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


class Torch(TorchTensors):
    folder = os.path.dirname(torch.__file__)
    module_type = nn.Module
    generator_type = torch.Generator

    def environment(self, device: str) -> dict[str, str]:
        flags = {}
        for label, path in {**_FLAGS, **(_GPU_FLAGS if device.startswith("cuda") else {})}.items():
            with suppress(AttributeError, RuntimeError):  # not in this version, or set in another way
                value: Any = attrgetter(path)(torch)
                flags[label] = str(value() if callable(value) else value)
        return flags

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def global_generators(self) -> list[Any]:
        return [torch.default_generator, *getattr(torch.cuda, "default_generators", ())]

    def unwrapped(self, module: Any) -> Any:
        if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            return self.unwrapped(module.module)
        inner = self.children(module)
        return self.unwrapped(inner["_orig_mod"]) if "_orig_mod" in inner else module

    def layer_type(self, module: Any) -> str:
        return (
            str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
        )

    def children(self, module: Any) -> dict[str, Any]:
        return {name: child for name, child in module._modules.items() if child is not None}

    def held(self, module: Any) -> dict[str, Held]:
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        return {
            name: Held(
                None if is_lazy(tensor) else tensor,
                role,
                name not in unsaved,
                role == "parameter" and tensor is not None and tensor.requires_grad,
                is_lazy(tensor),
            )
            for role, tensors in (("parameter", module._parameters), ("buffer", module._buffers))
            for name, tensor in tensors.items()
        }

    def attributes(self, module: Any) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):  # its own are in C++
            return {}
        return {name: value for name, value in vars(module).items() if name not in _INTERNALS}

    def put(self, module: Any, name: str, value: Any) -> None:
        held = self.held(module).get(name)
        if held is not None and held.role == "parameter" and isinstance(value, torch.Tensor):
            value = nn.Parameter(value.detach(), requires_grad=held.trainable)
        setattr(module, name, value)

    def table_rows(self, module: Any) -> int | None:
        return len(module.weight) if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) else None

    def stacked_layers(self, module: Any) -> int | None:
        return module.num_layers if isinstance(module, nn.RNNBase) else None

    def is_training(self, module: Any) -> bool:
        return bool(getattr(module, "training", False))

    def set_mode(self, module: Any, training: bool) -> None:
        module.train(training)

    def forward(self, model: Any) -> Any:
        # A part of a traced model may have none.
        return getattr(self.unwrapped(model), "forward", None) if isinstance(model, nn.Module) else model

    def call(self, model: Any, args: Any, kwargs: Any, *, gradients: bool = False) -> Any:
        asked = any(tensor.requires_grad for tensor in tensors_in(self, (args, kwargs)).values())
        with torch.set_grad_enabled(gradients or asked):
            return model(*args, **kwargs)

    @contextmanager
    def unfused(self, modules: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            attention = getattr(torch.backends, "mha", None)
            if attention is not None:
                stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
                attention.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules and hasattr(getattr(torch, "compiler", None), "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def widened(self, tensors: list[Any], constants: Constants) -> AbstractContextManager[None]:
        return float64.widened(self, tensors, constants)

    def gradients(self, tensors: list[Any], forward: Callable[[], list[Any]]) -> list[Any]:
        outputs = [
            t for t in forward() if t.requires_grad and t.is_floating_point() and t.layout == torch.strided
        ]
        for tensor in tensors:
            tensor.grad = None
        if outputs:
            heads = [self.like(direction(t.shape), t).expand_as(t) for t in outputs]
            torch.autograd.backward(outputs, heads)
        found = [None if tensor.grad is None else self.array(tensor.grad) for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return found

    def move(self, model: Any, device: str) -> None:
        model.to(device)

    def there_and_back(self, model: Any, home: str) -> None:
        if home != "cpu" or torch.cuda.is_available():
            model.to("cuda" if home == "cpu" else "cpu")
        else:  # what a move does: each tensor gets memory of its own
            model._apply(lambda tensor: tensor.clone())
        model.to(home)

    def through_float64(self, model: Any, dtype: str) -> None:
        def held() -> dict[str, Any]:
            return {**dict(model.named_parameters()), **dict(model.named_buffers())}

        own = getattr(torch, dtype)
        before = {name: tensor.dtype for name, tensor in held().items()}
        model.to(torch.float64)
        # Tensors that were kept in another dtype than the rest go back to theirs, unrounded.
        others = {name: t.data.to(before[name]) for name, t in held().items() if before.get(name, own) != own}
        model.to(own)
        for name, tensor in held().items():
            if name in others:
                tensor.data = others[name]

    def is_exported(self, model: Any) -> bool:
        return isinstance(
            model, (torch.jit.ScriptModule, getattr(sys.modules.get("torch.fx"), "GraphModule", ()))
        )

    def has_compiled(self, modules: list[Any]) -> bool:
        return _frames_compiled() > 0

    def compilations(self, call: Callable[[], object], calls: int) -> list[int]:
        sys.modules["torch._dynamo"].reset()
        return counted(call, calls, _frames_compiled)

    def save(self, model: Any, file_format: str, path: str) -> None:
        checkpoints.save(self, model, file_format, path)

    def read(self, model: Any, file_format: str, path: str) -> Any:
        return checkpoints.read(self, model, file_format, path)

    def load(self, model: Any, tensors: dict[str, Any]) -> tuple[list[str], list[str]]:
        keys = model.load_state_dict(tensors, strict=False)
        return ([], []) if keys is None else (list(keys.missing_keys), list(keys.unexpected_keys))

    def reopen(self, model: Any, file_format: str, path: str) -> Any:
        return checkpoints.reopen(model, file_format, path)
