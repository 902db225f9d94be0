"""Looks into, calls, moves and saves a Gluon `Block`."""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import mxnet as mx
import mxnet.runtime
import numpy as np
from mxnet import gluon

from ...errors import NotApplicable, refusal_skips
from ...portable.constants import Constants
from ...portable.framework import Held, counted, direction, is_float
from ...portable.values import tensors_in
from ..patching import patched
from . import float64
from .arrays import GluonArrays, context
from .generator import GlobalGenerator

# An empty prefix, since any other would take a number from the names of the user's blocks.
_INTERNALS = frozenset(vars(gluon.HybridBlock(prefix=""))) | {"_cached_op_args"}
_FEATURES = ("MKLDNN", "CUDA", "CUDNN", "BLAS_MKL", "BLAS_OPEN")
_FORMATS = {"safetensors": "safetensors", "hdf5": "HDF5", "pretrained": "save_pretrained"}


def _data(parameter: Any) -> Any:
    return None if parameter._data is None else parameter._data[0]


class Gluon(GluonArrays):
    folder = os.path.dirname(mx.__file__)
    module_type = gluon.Block

    def __init__(self) -> None:
        super().__init__()
        self.switches["training"] = False  # in Gluon the caller sets it, for the whole model
        self._generator = GlobalGenerator()

    def environment(self, device: str) -> dict[str, str]:
        features = mxnet.runtime.Features()
        flags = {name: value for name, value in os.environ.items() if name.startswith("MXNET_")}
        built_with = [name for name in _FEATURES if name in features and features.is_enabled(name)]
        return {"mxnet features": " ".join(built_with) or "none", **flags}

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def global_generators(self) -> list[Any]:
        return [self._generator]

    def seeders(self) -> list[tuple[Any, str, Any]]:
        return [(mx.random, "seed", self._generator)]

    def count_draw(self) -> None:
        self._generator.draws += 1

    def children(self, module: Any) -> dict[str, Any]:
        return dict(module._children)

    def held(self, module: Any) -> dict[str, Held]:
        # One that was never made an attribute is left out by save_parameters.
        registered = list(module._reg_params.values())
        loose = {p.name[len(module.prefix) :]: p for p in module.params.values() if p not in registered}
        return {
            name: Held(
                _data(parameter),
                "parameter" if parameter._differentiable else "buffer",
                name in module._reg_params,
                parameter.grad_req != "null",
                parameter._data is None,
            )
            for name, parameter in {**loose, **module._reg_params}.items()
        }

    def attributes(self, module: Any) -> dict[str, Any]:
        found = {n: v for n, v in vars(module).items() if n not in _INTERNALS and n not in module._reg_params}
        if self.stacked_layers(module):  # the checks know the batch axis by torch's name for it
            found["batch_first"] = module._layout.startswith("N")
        return found

    def put(self, module: Any, name: str, value: Any) -> None:
        held = self.held(module).get(name)
        if name == "training":
            self.set_mode(module, value)
        elif held is None:
            vars(module)[name] = value  # Gluon's own setattr refuses another type
        else:
            self.overwrite(held.tensor, self.array(value) if isinstance(value, self.tensor_type) else value)
        if isinstance(module, gluon.HybridBlock):
            module._clear_cached_op()

    def table_rows(self, module: Any) -> int | None:
        return int(module._kwargs["input_dim"]) if isinstance(module, gluon.nn.Embedding) else None

    def stacked_layers(self, module: Any) -> int | None:
        return module._num_layers if isinstance(module, gluon.rnn.rnn_layer._RNNLayer) else None

    def is_training(self, module: Any) -> bool:
        return bool(self.switches["training"])

    def set_mode(self, module: Any, training: bool) -> None:
        self.switches["training"] = training

    def forward(self, model: Any) -> Any:
        if not isinstance(model, gluon.Block):
            return model
        return model.hybrid_forward if type(model).forward is gluon.HybridBlock.forward else model.forward

    def parameters(self, model: Any) -> list[inspect.Parameter] | None:
        if not isinstance(model, gluon.Block):
            return super().parameters(model)
        if next(kind for kind in type(model).__mro__ if "__call__" in vars(kind)) is not gluon.Block:
            return super().parameters(model.__call__)
        found = super().parameters(model)
        if found is None or self.forward(model) == model.forward:
            return found
        # Gluon itself passes F, and the block's parameters by name.
        return [p for p in found[1:] if p.name not in model._reg_params and p.kind is not p.VAR_KEYWORD]

    def call(self, model: Any, args: Any, kwargs: Any, *, gradients: bool = False) -> Any:
        parameters = self.parameters(model) if kwargs and isinstance(model, gluon.Block) else None
        if parameters is not None:  # blocks take positions alone
            bound = inspect.Signature(parameters).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        training = self.is_training(model)
        with mx.autograd.record(training) if gradients or training else mx.autograd.pause():
            output = model(*args, **kwargs)
        for tensor in tensors_in(self, output).values():
            tensor.wait_to_read()  # the engine runs behind Python, and raises only when waited for
        return output

    @contextmanager
    def unfused(self, modules: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in filter(self.is_compiled, modules):
                stack.enter_context(patched(module, "_active", False))
            yield

    def widened(self, tensors: list[Any], constants: Constants) -> AbstractContextManager[None]:
        return float64.widened(self, tensors, constants)

    def gradients(self, tensors: list[Any], forward: Callable[[], list[Any]]) -> list[Any]:
        found: list[Any] = [None] * len(tensors)
        outputs = [tensor for tensor in forward() if is_float(self.dtype(tensor))]
        while outputs:
            heads = [self.like(np.broadcast_to(direction(t.shape), t.shape), t) for t in outputs]
            with suppress(mx.MXNetError):  # it refuses an output that is in no graph
                mx.autograd.backward(outputs, heads, train_mode=self.is_training(None))
                return [None if tensor.grad is None else tensor.grad.asnumpy() for tensor in tensors]
            outputs.pop()
        return found

    def move(self, model: Any, device: str) -> None:
        model.collect_params().reset_ctx(context(device))

    def there_and_back(self, model: Any, home: str) -> None:
        # To MXNet each numbered CPU is a device of its own, with memory of its own.
        self.move(model, "cpu" if home != "cpu" else "cuda" if mx.context.num_gpus() else "cpu:1")
        self.move(model, home)

    def through_float64(self, model: Any, dtype: str) -> None:
        before = [(parameter, parameter.dtype) for parameter in model.collect_params().values()]
        if len({np.dtype(own).name for _, own in before}) > 1:
            raise NotApplicable("Gluon's cast would give the model's several dtypes all the same one")
        model.cast("float64")
        model.cast(dtype)

    def save(self, model: Any, file_format: str, path: str) -> None:
        if file_format == "torch":
            model.save_parameters(path)
        elif file_format == "pickle":
            with open(path, "wb") as file, refusal_skips("pickle"):
                pickle.dump(model, file)
        else:
            raise NotApplicable(f"Gluon has no {_FORMATS.get(file_format, file_format)} format")

    def read(self, model: Any, file_format: str, path: str) -> dict[str, Any]:
        return dict((mx.npx.load if mx.npx.is_np_array() else mx.nd.load)(path) or {})

    def load(self, model: Any, tensors: dict[str, Any]) -> tuple[list[str], list[str]]:
        parameters = model._collect_params_with_prefix()
        for name in parameters.keys() & tensors.keys():
            parameters[name]._load_init(tensors[name], None)  # as load_parameters does, less its refusals
        return [n for n in parameters if n not in tensors], [n for n in tensors if n not in parameters]

    def reopen(self, model: Any, file_format: str, path: str) -> Any:
        with open(path, "rb") as file:  # the one just written
            return pickle.load(file)

    def is_exported(self, model: Any) -> bool:
        return isinstance(model, gluon.SymbolBlock)

    def is_compiled(self, module: Any) -> bool:
        return isinstance(module, gluon.HybridBlock) and bool(module._active)

    def compilations(self, call: Callable[[], object], calls: int) -> list[int]:
        built, build = [], gluon.HybridBlock._build_cache

        def counting(block: Any, *args: Any, **kwargs: Any) -> Any:
            built.append(block)
            return build(block, *args, **kwargs)

        with patched(gluon.HybridBlock, "_build_cache", counting):
            return counted(call, calls, built.__len__)

    def compile(self, modules: list[Any], active: bool) -> int:
        hybrid = [module for module in modules if isinstance(module, gluon.HybridBlock)]
        for module in hybrid:
            module.hybridize(active, **dict(module._flags))
        return len(hybrid)
