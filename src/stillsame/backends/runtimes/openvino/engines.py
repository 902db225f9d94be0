"""Runs OpenVINO models: a file on the CPU, or a model that the user compiled for any device."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from stillsame.backends.runtimes.engine import Engine, Facts
from stillsame.backends.runtimes.graph import Port, Values, main_format
from stillsame.backends.runtimes.openvino.operators import Instrument, array_of, dtype_name
from stillsame.core.capabilities import this_python
from stillsame.core.capabilities.settings import Setting
from stillsame.core.run import Operator
from stillsame.errors import UsageError
from stillsame.portable.constants import rounded

_SOURCE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+: ")
_CONSTANT = re.compile(rb'offset="(\d{1,20})"\s+size="(\d{1,20})"')
_UNSUPPORTED = re.compile(
    r"unsupported opset|doesn't contain the operation|Unsupported operation|not supported"
)


def _reason(error: Exception) -> str:
    """The runtime's message, less its own source lines."""
    text = _SOURCE.sub("", " ".join(str(error).split()))
    return text if len(text) <= 300 else text[:297] + "..."


class ModelInFile(Engine):
    """Made only in a child process."""

    def __init__(self, path: Path, mode: str | None, threads: int) -> None:
        # Importing openvino sends an event, unless this package seems not to be installed.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        self._core, self._mode, self._threads = openvino.Core(), mode, threads
        try:
            self._model = self._core.read_model(path)
            self._untouched = {False: self._compiled(self._model, plain=False)}
        except RuntimeError as error:
            raise _refusal(path, error, openvino.__version__) from None
        self._instruments: dict[bool, tuple[Instrument, Any]] = {}
        self._fitting: set[object] = set()

    def _compiled(self, model: Any, *, plain: bool) -> Any:
        mode = "ACCURACY" if plain else self._mode
        config = {"INFERENCE_NUM_THREADS": self._threads, **({"EXECUTION_MODE_HINT": mode} if mode else {})}
        return self._core.compile_model(model, "CPU", config)

    def facts(self) -> Facts:
        constants = (node for node in self._model.get_ops() if node.get_type_name() == "Constant")
        weights = main_format((dtype_name(node.get_element_type()), node.shape) for node in constants)
        arithmetic = _arithmetic(self._untouched[False])
        setting = Setting(
            f"OpenVINO computes in {arithmetic} by default on this CPU",
            "in float32",
            'For float32, compile the model with {"EXECUTION_MODE_HINT": "ACCURACY"}, which is the '
            "argument execution_mode=ACCURACY here.",
            narrows=True,
        )
        return Facts(
            "openvino",
            "an OpenVINO model",
            "OpenVINO graph",
            _ports(self._model),
            _environment(self._untouched[False]),
            weights,
            arithmetic,
            operators=True,
            setting=setting if arithmetic != "float32" else None,
        )

    def run(self, feeds: Values) -> Values:
        self._require_fitting_shapes(feeds)
        return _outputs(self._model, _inferred(self._untouched[False], feeds))

    def _require_fitting_shapes(self, feeds: Values) -> None:
        """The converter leaves every size open, and kernels then read past an input that is too narrow."""
        shapes = tuple(array.shape for array in feeds.values())
        if shapes in self._fitting:
            return
        if not any(node.get_type_name() in ("If", "Loop") for node in self._model.get_ops()):
            try:
                self._model.clone().reshape({place: list(shape) for place, shape in enumerate(shapes)})
            except RuntimeError as error:
                raise RuntimeError(_reason(error)) from None
        self._fitting.add(shapes)

    def run_plain(self, feeds: Values) -> Values:
        self._require_fitting_shapes(feeds)
        if True not in self._untouched:
            self._untouched[True] = self._compiled(self._model, plain=True)
        return _outputs(self._model, _inferred(self._untouched[True], feeds))

    def trace(self, feeds: Values, plain: bool) -> tuple[Values, list[Operator]]:
        if plain not in self._instruments:
            instrument = Instrument(self._model.clone())
            self._instruments[plain] = instrument, self._compiled(instrument.model, plain=plain)
        instrument, compiled = self._instruments[plain]
        results = _inferred(compiled, feeds)
        return _outputs(self._model, results), instrument.operators(list(feeds.values()), results)


class CompiledModel(Engine):
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def facts(self) -> Facts:
        # It does not list its weights, but the graph that it runs has them as nodes.
        nodes = self._compiled.get_runtime_model().get_ops()
        constants = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "Const"]
        formats = ((dtype_name(node.get_element_type()), node.shape) for node in constants)
        return Facts(
            "openvino",
            "a compiled OpenVINO model",
            "OpenVINO graph",
            _ports(self._compiled),
            _environment(self._compiled),
            main_format(formats),
            _arithmetic(self._compiled),
        )

    def run(self, feeds: Values) -> Values:
        return _outputs(self._compiled, _inferred(self._compiled, feeds))


def _inferred(compiled: Any, feeds: Values) -> list[Any]:
    """A request of its own starts from the initial state, and leaves the user's requests alone."""
    request = compiled.create_infer_request()
    try:
        given = zip(feeds.values(), compiled.inputs, strict=True)
        request.infer([_as_stored(array, port) for array, port in given], share_outputs=True)
    except RuntimeError as error:
        raise RuntimeError(_reason(error)) from None
    return [array_of(tensor) for tensor in request.output_tensors]


def _as_stored(array: Any, port: Any) -> Any:
    """OpenVINO takes the bits of a bfloat16 in a float16 array, and casts other inputs without a word."""
    dtype = dtype_name(port.get_element_type())
    if dtype == "bfloat16":
        return (rounded(array, dtype).view(np.uint32) >> 16).astype(np.uint16).view(np.float16)
    if dtype in np.sctypeDict and array.dtype != dtype:
        raise RuntimeError(f"the values of an input do not fit {dtype}, which the model takes")
    return array


def _names(ports: list[Any], stem: str) -> list[str]:
    """A tensor has several names, of which the converter's own are numbers or hold a dot."""
    names: list[str] = []
    for place, port in enumerate(ports):
        own = sorted(port.get_names() - set(names), key=lambda name: (not name.isidentifier(), name))
        names.append(next((name for name in own if not name.isdecimal()), f"{stem}_{place}"))
    return names


def _ports(model: Any) -> list[Port]:
    ports = []
    for name, port in zip(_names(model.inputs, "input"), model.inputs, strict=True):
        dtype, shape = dtype_name(port.get_element_type()).replace("bfloat16", "float32"), port.partial_shape
        sizes = [a.get_length() if a.is_static else None for a in shape] if shape.rank.is_static else None
        ports.append(Port(name, np.dtype(dtype) if dtype in np.sctypeDict else None, sizes))
    return ports


def _outputs(model: Any, results: list[Any]) -> Values:
    return dict(zip(_names(model.outputs, "output"), results, strict=False))


def _arithmetic(compiled: Any) -> str:
    """In ACCURACY mode the hint is "dynamic": nothing is narrowed."""
    if "INFERENCE_PRECISION_HINT" not in compiled.get_property("SUPPORTED_PROPERTIES"):
        return "float32"  # AUTO and HETERO do not say
    hint = dtype_name(compiled.get_property("INFERENCE_PRECISION_HINT"))
    return hint if hint in ("float16", "bfloat16") else "float32"


def _environment(compiled: Any) -> dict[str, str]:
    devices = compiled.get_property("EXECUTION_DEVICES")
    return {**this_python("openvino"), "device": devices if isinstance(devices, str) else ", ".join(devices)}


def _refusal(path: Path, error: Exception, version: str) -> UsageError:
    weights, reason = path.with_suffix(".bin"), _reason(error)
    if _UNSUPPORTED.search(str(error)):
        return UsageError(
            f"OpenVINO {version} does not support {path} ({reason}). Upgrade openvino; if the model needs "
            "an extension, load it yourself and pass the CompiledModel."
        )
    if "bin file" in reason and not weights.is_file():
        return UsageError(
            f"{path} keeps its weights in {weights}, which is missing. Copy that file beside it."
        )
    graph = path.read_bytes()
    needed = max((int(start) + int(size) for start, size in _CONSTANT.findall(graph)), default=0)
    is_whole = graph.rstrip().endswith(b"</net>") and weights.is_file()
    if "bin file" in reason or (is_whole and needed and weights.stat().st_size != needed):
        return UsageError(
            f"{weights} is cut short or belongs to a different model: it has {weights.stat().st_size:,} "
            f"bytes, and {path} describes {needed:,}. Copy the .bin file that was saved with it."
        )
    if is_whole:
        return UsageError(
            f"{path} is damaged, or {weights} belongs to a different model ({reason}). "
            "Convert or copy both files again."
        )
    return UsageError(f"{path} is damaged, perhaps cut short ({reason}). Convert or copy it again.")
