"""Runs LiteRT models: a file in a default interpreter, or the user's own interpreter or compiled model."""

from __future__ import annotations

import math
import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stillsame.backends.runtimes.engine import Engine, Facts
from stillsame.backends.runtimes.graph import Port, Values, main_format
from stillsame.backends.runtimes.litert.tensors import Details, operators, port_of, read, write
from stillsame.core.capabilities import this_python
from stillsame.core.capabilities.settings import Setting
from stillsame.core.run import Operator
from stillsame.errors import UsageError, one_line
from stillsame.wording import listing

_LAYER_TYPE = "LiteRT graph"
_UNSUPPORTED = re.compile(r"unresolved custom op|Didn't find op|Select TensorFlow op|not supported")
_DELEGATE = Setting(
    "LiteRT runs it through the XNNPACK delegate",
    "without the delegate",
    "Make the interpreter with experimental_op_resolver_type=BUILTIN_WITHOUT_DEFAULT_DELEGATES, and report "
    "the difference to LiteRT.",
)


class _Signature:
    """The inputs and outputs of the main graph, under the names that its signature gives them."""

    def __init__(self, interpreter: Any) -> None:
        names: dict[str, str] = {}
        for key in interpreter.get_signature_list():
            runner = interpreter.get_signature_runner(key)
            for part in (runner.get_input_details(), runner.get_output_details()):
                names |= {details["name"]: name for name, details in part.items()}
        self.inputs, self.outputs = (
            _in_order({names.get(details["name"], details["name"]): details for details in part})
            for part in (interpreter.get_input_details(), interpreter.get_output_details())
        )

    def run(self, interpreter: Any, feeds: Values) -> Values:
        for name, details in self.inputs.items():
            if not (port := port_of(name, details)).admits(feeds[name].shape):
                raise ValueError(
                    f"{name} has shape {list(feeds[name].shape)}, but the model takes {port.shape}"
                )
            interpreter.resize_tensor_input(details["index"], feeds[name].shape)
        interpreter.allocate_tensors()
        for name, details in self.inputs.items():
            write(interpreter, details, feeds[name])
        interpreter.invoke()
        return {name: read(interpreter, details) for name, details in self.outputs.items()}


def _in_order(tensors: Values) -> Values:
    """Converters shuffle names such as args_0 and args_1, whose numbers give the order."""
    numbers = {name: re.fullmatch(r"(.*\D)(\d+)", name) for name in tensors}
    keys = {name: (found[1], int(found[2])) for name, found in numbers.items() if found}
    if len(keys) < len(tensors) or len({stem for stem, _ in keys.values()}) > 1:
        return tensors
    return {name: tensors[name] for name in sorted(tensors, key=keys.__getitem__)}


def _facts(interpreter: Any, signature: _Signature, name: str) -> Facts:
    nodes = interpreter._get_ops_details()
    computed = {index for node in nodes for index in node["outputs"]}
    computed.update(details["index"] for details in signature.inputs.values())
    # Kernels keep scratch tensors, which no node reads.
    stored = {index for node in nodes for index in node["inputs"]} - computed
    weights: list[Details] = [t for t in interpreter.get_tensor_details() if t["index"] in stored]
    keys = list(interpreter.get_signature_list())
    return Facts(
        "litert",
        name,
        _LAYER_TYPE,
        [port_of(name, details) for name, details in signature.inputs.items()],
        this_python("ai_edge_litert"),
        main_format((np.dtype(t["dtype"]).name, t["shape"].tolist()) for t in weights),
        notes=[f"Of the signatures {listing(keys)}, only that of the main graph ran."] * (len(keys) > 1),
    )


class ModelInFile(Engine):
    def __init__(self, source: Path | bytes) -> None:
        self._source = source
        label = source if isinstance(source, Path) else "the LiteRT model"
        try:
            self._signature = _Signature(interpreter := self._interpreter())
            interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            if _UNSUPPORTED.search(str(error)):
                raise UsageError(
                    f"LiteRT does not support {label} ({one_line(error)}). Upgrade ai-edge-litert; if the "
                    "model has custom operators, register them yourself and pass the Interpreter."
                ) from None
            raise UsageError(
                f"{label} is damaged, perhaps cut short ({one_line(error)}). Convert or copy it again."
            ) from None

    def _interpreter(self, *, plain: bool = False, traced: bool = False) -> Any:
        """Each run gets a new one, since a model may keep state that no call resets."""
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        return Interpreter(
            **{"model_path" if isinstance(self._source, Path) else "model_content": self._source},
            experimental_op_resolver_type=(
                OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if plain else OpResolverType.AUTO
            ),
            experimental_preserve_all_tensors=traced,
        )

    def facts(self) -> Facts:
        facts = _facts(self._interpreter(plain=True), self._signature, "a LiteRT model")
        return replace(facts, operators=True, setting=_DELEGATE)

    def run(self, feeds: Values) -> Values:
        return self._signature.run(self._interpreter(), feeds)

    def run_plain(self, feeds: Values) -> Values:
        return self._signature.run(self._interpreter(plain=True), feeds)

    def trace(self, feeds: Values, plain: bool) -> tuple[Values, list[Operator]]:
        interpreter = self._interpreter(plain=True, traced=True)  # a delegate shows nothing inside it
        outputs = self._signature.run(interpreter, feeds)
        return outputs, operators(interpreter, list(self._signature.inputs.values()))


class LiveInterpreter(Engine):
    def __init__(self, interpreter: Any) -> None:
        self._interpreter, self._signature = interpreter, _Signature(interpreter)

    def facts(self) -> Facts:
        return _facts(self._interpreter, self._signature, "a LiteRT interpreter")

    def run(self, feeds: Values) -> Values:
        """Its inputs and outputs get back the shapes and values that the user left in them."""
        interpreter, held = self._interpreter, {}
        inputs = interpreter.get_input_details()
        with suppress(ValueError):  # it has not allocated them yet
            for details in (*interpreter.get_output_details(), *inputs):
                held[details["index"]] = interpreter.get_tensor(details["index"])
        try:
            return self._signature.run(interpreter, feeds)
        finally:
            for details in inputs:
                interpreter.resize_tensor_input(details["index"], details["shape"])
            interpreter.allocate_tensors()
            for index, values in held.items():
                with suppress(ValueError):  # an output whose size is known only after a run
                    interpreter.set_tensor(index, values)


class LiveCompiledModel(Engine):
    """It runs at the sizes that it has, since resizing it would change the user's object."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._key = compiled.get_signature_by_index(0)["key"]
        self._names = compiled.get_signature_list()[self._key]
        inputs = compiled.get_input_tensor_details(self._key)
        self._ports = [
            Port(name, np.dtype(details["dtype"]), list(details["shape"]))
            for name, details in _in_order({name: inputs[name] for name in self._names["inputs"]}).items()
        ]

    def facts(self) -> Facts:
        environment = this_python("ai_edge_litert")
        return Facts("litert", "a compiled LiteRT model", _LAYER_TYPE, self._ports, environment)

    def run(self, feeds: Values) -> Values:
        compiled, key = self._compiled, self._key
        for port in self._ports:  # a buffer takes any bytes
            if not port.admits((given := feeds[port.name]).shape) or given.dtype != port.dtype:
                raise ValueError(
                    f"{port.name} is {given.dtype}{list(given.shape)}, not {port.dtype}{port.shape}"
                )
        with ExitStack() as stack:
            inputs = {name: compiled.create_input_buffer_by_name(key, name) for name in feeds}
            outputs = {
                name: compiled.create_output_buffer_by_name(key, name) for name in self._names["outputs"]
            }
            for buffer in (*inputs.values(), *outputs.values()):
                stack.callback(buffer.destroy)
            for name, buffer in inputs.items():
                buffer.write(feeds[name])
            compiled.run_by_name(key, inputs, outputs)
            return _in_order({name: _contents(buffer) for name, buffer in outputs.items()})


def _contents(buffer: Any) -> Any:
    details = buffer.get_tensor_details()
    return buffer.read(math.prod(details["shape"]), details["dtype"]).reshape(details["shape"])
