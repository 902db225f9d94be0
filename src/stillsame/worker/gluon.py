"""MXNet Gluon, 1.6 to 1.9: its arrays, its global generator, float64, and its blocks."""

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
from mxnet.ndarray import register

from ..errors import NotApplicable, NothingToCheck, refusal_skips
from ..portable.constants import WideConstants
from ..portable.framework import Framework, KeptTensor, RegisteredTensor, counted, direction, is_float
from ..portable.values import same_bits, tensors_in
from .snapshot import patched

_SEED = mx.random.seed


class GlobalGenerator:
    """MXNet's own cannot be read, so the state is the last seed and the number of known draws since."""

    def __init__(self) -> None:
        self._seed, self.draws = 0, 0

    def seed(self, seed_state: int, ctx: object = "all") -> None:
        _SEED(seed_state, ctx)
        self._seed, self.draws = seed_state, 0

    def get_state(self) -> tuple[int, int]:
        return self._seed, self.draws


def context(device: str) -> Any:
    """Devices go by torch's names everywhere else."""
    kind, _, number = device.partition(":")
    return mx.Context("gpu" if kind == "cuda" else kind, int(number or 0))


def _write(array: Any, data: Any) -> None:
    with mx.autograd.pause():
        mx.nd.array(np.reshape(data, array.shape), dtype=array.dtype).copyto(array.as_nd_ndarray())


class _KeptArray(KeptTensor):
    def __init__(self, array: Any, earlier: _KeptArray | None) -> None:
        self._array = array
        self.values: Any = array.asnumpy()
        if earlier is not None and same_bits(self.values, earlier.values):
            self.values = earlier.values

    def restore(self) -> bool:
        with suppress(mx.MXNetError):  # the engine raises here what an earlier operator on it raised
            if same_bits(self._array.asnumpy(), self.values):
                return False
        _write(self._array, self.values)
        return True


class GluonArrays(Framework):
    name, title = "mxnet", "MXNet"
    index_dtype = "int32"
    tensor_type = mx.nd.NDArray

    def array(self, tensor: Any) -> Any:
        return tensor.asnumpy()

    def device(self, tensor: Any) -> str:
        place = tensor.as_nd_ndarray().context
        return f"cuda:{place.device_id}" if place.device_type == "gpu" else "cpu"

    def tensor(self, data: Any, dtype: str, device: str) -> Any:
        make = mx.np.array if mx.npx.is_np_array() else mx.nd.array
        values = np.asarray(data) if mx.npx.is_np_shape() else np.atleast_1d(data)
        return make(values, ctx=context(device), dtype="float32" if dtype == "bfloat16" else dtype)

    def keep(self, tensor: Any, earlier: Any) -> KeptTensor:
        return _KeptArray(tensor, earlier)

    def overwrite(self, tensor: Any, data: Any, *, visibly: bool = False) -> None:
        _write(tensor, data)


_NARROW = ("float16", "float32")


# The first argument of each random operator, which has no name here.
_DISTRIBUTIONS = frozenset({"loc", "low", "lam", "mu", "k"})


@contextmanager
def _widened(framework: Framework, tensors: list[Any], constants: WideConstants) -> Iterator[None]:
    constants.partly_native = True  # several of MXNet's float64 kernels work in float32 inside
    invoke = register._imperative_invoke
    held = {id(tensor) for tensor in tensors}
    ready: dict[int, Any] = {}

    def lifted(array: Any) -> Any:
        if id(array) in ready:
            return ready[id(array)]
        if id(array) not in held and framework.dtype(array) not in _NARROW:
            return array
        values = framework.array(array)
        wide = framework.tensor(constants.wide(values), "float64", framework.device(array))
        if id(array) in held:
            ready[id(array)] = wide
        return wide

    def wide_invoke(handle: Any, operands: Any, keys: Any, given: Any, out: Any, *rest: Any) -> Any:
        with patched(register, "_imperative_invoke", invoke):  # for our own operators
            if not operands and not _DISTRIBUTIONS.isdisjoint(keys):  # one seed draws other values in float64
                narrow = [
                    "float32" if (k, str(v)) == ("dtype", "float64") else v for k, v in zip(keys, given)
                ]
                if not isinstance(out, framework.tensor_type):
                    return invoke(handle, operands, keys, narrow, out, *rest)
                drawn = out.astype("float32" if framework.dtype(out) == "float64" else out.dtype)
                framework.overwrite(
                    out, framework.array(invoke(handle, operands, keys, narrow, drawn, *rest))
                )
                return out
            values = [_wide_dtype(key, value, constants) for key, value in zip(keys, given)]
            wide_out = lifted(out) if isinstance(out, framework.tensor_type) else out
            operands = [wide_out if operand is out else lifted(operand) for operand in operands]
            try:
                result = _waited_for(invoke(handle, operands, keys, values, wide_out, *rest))
            except mx.MXNetError:
                if out is not None:
                    raise
                # No float64 kernel: float32 must do. The next operator lifts its result.
                operands = [x.astype("float32") if framework.dtype(x) == "float64" else x for x in operands]
                return invoke(handle, operands, keys, given, None, *rest)
            if wide_out is out:
                return result
            framework.overwrite(out, framework.array(wide_out))
            return out

    with patched(register, "_imperative_invoke", wide_invoke):
        yield


def _waited_for(result: Any) -> Any:
    for array in result if isinstance(result, (list, tuple)) else [result]:
        array.wait_to_read()
    return result


def _wide_dtype(key: str, value: Any, constants: WideConstants) -> Any:
    if key != "dtype" or str(value) not in _NARROW:
        return value
    constants.note_cast(str(value))
    return "float64"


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

    def held(self, module: Any) -> dict[str, RegisteredTensor]:
        # One that was never made an attribute is left out by save_parameters.
        registered = list(module._reg_params.values())
        loose = {p.name[len(module.prefix) :]: p for p in module.params.values() if p not in registered}
        return {
            name: RegisteredTensor(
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

    def widened(self, tensors: list[Any], constants: WideConstants) -> AbstractContextManager[None]:
        return _widened(self, tensors, constants)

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
            raise NothingToCheck(f"Gluon has no {_FORMATS.get(file_format, file_format)} format")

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
