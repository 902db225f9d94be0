"""Looks into, calls, moves and saves an `nn.Module`."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from ...errors import NotApplicable, refusal_skips
from ...portable.constants import WideConstants
from ...portable.framework import Framework, RegisteredTensor, counted, direction
from ...portable.pretrained import is_pretrained_model
from ...portable.values import tensors_in
from .. import pretrained
from . import float64, steps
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

    def held(self, module: Any) -> dict[str, RegisteredTensor]:
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        return {
            name: RegisteredTensor(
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

    def watching_operators(
        self, note: Callable[[str, dict[str, Any], bool], None]
    ) -> AbstractContextManager[Any]:
        return steps.watching(note)

    def widened(self, tensors: list[Any], constants: WideConstants) -> AbstractContextManager[None]:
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
        _save(self, model, file_format, path)

    def read(self, model: Any, file_format: str, path: str) -> Any:
        return _read(self, model, file_format, path)

    def load(self, model: Any, tensors: dict[str, Any]) -> tuple[list[str], list[str]]:
        keys = model.load_state_dict(tensors, strict=False)
        return ([], []) if keys is None else (list(keys.missing_keys), list(keys.unexpected_keys))

    def reopen(self, model: Any, file_format: str, path: str) -> Any:
        return _reopen(model, file_format, path)


def _save(framework: Framework, model: Any, file_format: str, path: str) -> None:
    if file_format == "torch":
        torch.save(model.state_dict(), path)
    elif file_format == "pickle":
        with refusal_skips("pickle"):
            torch.save(model, path)
    elif file_format == "safetensors":
        library = _library("safetensors.torch")
        with refusal_skips("safetensors"):
            library.save_model(model, path)  # unlike save_file, it takes tied weights
    elif file_format == "hdf5":
        with _library("h5py").File(path, "w") as file, refusal_skips("HDF5"):
            for number, (key, tensor) in enumerate(model.state_dict().items()):
                # By number, since a slash in a key would open a group.
                data = file.create_dataset(str(number), data=framework.array(tensor))
                data.attrs.update(key=key, dtype=framework.dtype(tensor))
    elif file_format == "pretrained" and is_pretrained_model(model):
        os.mkdir(path)  # early versions do not make it
        with refusal_skips("save_pretrained"):
            model.save_pretrained(path)
    else:
        raise NotApplicable(
            f"it is not a {'transformers' if file_format == 'pretrained' else file_format} model"
        )


def _read(framework: Framework, model: Any, file_format: str, path: str) -> Any:
    if file_format == "hdf5":
        with _library("h5py").File(path, "r") as file:
            return {d.attrs["key"]: framework.tensor(d[...], d.attrs["dtype"], "cpu") for d in file.values()}
    if file_format != "safetensors":
        return _unpickled(path)
    # Tied weights are saved once, and loading one of them fills the others.
    saved, own = _library("safetensors.torch").load_file(path), model.state_dict()
    tensors = {key: value for key, value in own.items() if isinstance(value, torch.Tensor)}
    filled = {framework.memory(tensors[key]): value for key, value in saved.items() if key in tensors}
    return {
        **{k: filled[framework.memory(t)] for k, t in tensors.items() if framework.memory(t) in filled},
        **saved,
    }


def _reopen(model: Any, file_format: str, path: str) -> Any:
    return pretrained.reopened(model, path) if file_format == "pretrained" else _unpickled(path)


def _unpickled(path: str) -> Any:
    # The file is the one just written, so unpickling it runs nothing that the model did not bring.
    has_switch = "weights_only" in inspect.signature(torch.load).parameters
    return torch.load(path, weights_only=False) if has_switch else torch.load(path)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise NotApplicable(f"{name.partition('.')[0]} is not installed in that environment") from None
