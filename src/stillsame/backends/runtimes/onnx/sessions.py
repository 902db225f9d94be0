"""ONNX Runtime sessions, with arrays in and out."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, TensorProto

from stillsame.backends.runtimes.onnx.providers import CPU, RECORD_ASSIGNMENT, fallback_note
from stillsame.errors import UsageError

_FATAL_ONLY = 4
_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE = re.compile(r"\S+\.(?:cc|h|cpp):\d+ (?:[\w:<>*& ]*?[\w>]\(.*?\)(?: const)?(?: \[with .*?\])? )?")
_UNSUPPORTED = re.compile(
    r"not a registered function/op|Could not find an implementation|No Op registered|Unsupported model IR"
    r"|under development|official support|only \*guarantees\*"
)


class Session:
    def __init__(
        self, model: Path | ModelProto, folder: Path, *, optimised: bool, provider: str = CPU
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY  # errors are raised too
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = False
        if not isinstance(model, Path):
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(folder)
            )
        source = str(model) if isinstance(model, Path) else model.SerializeToString()
        if provider != CPU:
            options.add_session_config_entry(RECORD_ASSIGNMENT, "1")
        providers = list(dict.fromkeys([provider, CPU]))
        self._session = onnxruntime.InferenceSession(source, options, providers=providers)
        self._session.disable_fallback()

    def fallback_note(self, provider: str, path: Path) -> str | None:
        return fallback_note(self._session, provider, path)

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        outputs = self._session.get_outputs()
        names = [output.name for output in outputs]
        if any("bfloat16" in value.type for value in (*self._session.get_inputs(), *outputs)):
            given = {name: _to_runtime(array) for name, array in feeds.items()}
            results = [_from_runtime(value) for value in self._session.run_with_ort_values(names, given)]
        else:
            results = self._session.run(names, feeds)
        return dict(zip(names, results, strict=True))


def _to_runtime(array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        bits = array.view(np.uint16)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _from_runtime(value: Any) -> Any:
    if not value.is_tensor():
        return None
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    bits = bytearray(ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape()))))
    return torch.from_numpy(np.frombuffer(bits, np.int16)).view(torch.bfloat16).reshape(value.shape())


def refusal(path: Path, error: Exception) -> UsageError:
    reason = error_text(error)
    if _UNSUPPORTED.search(str(error)):
        return UsageError(
            f"ONNX Runtime {onnxruntime.__version__} does not support {path} on a CPU ({reason}). "
            "Export with standard operators, another opset or float32, or upgrade onnxruntime."
        )
    return UsageError(f"{path} is not a valid ONNX model ({reason}). Export it again.")


def error_text(error: Exception, limit: int = 300) -> str:
    """The runtime's message, less its status code and its own source lines."""
    text = _SOURCE.sub("", _PREFIX.sub("", " ".join(str(error).split())))
    text = re.sub(r"^Load model from .*? failed:\s*", "", text)
    return f"{type(error).__name__}: {text if len(text) <= limit else text[: limit - 3] + '...'}"
