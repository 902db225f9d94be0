"""`compile`, `export`, `torchscript` and `onnx`: the converted model gives what the original gives."""

from __future__ import annotations

from stillsame.checks.exports.compiled import run as compile_
from stillsame.checks.exports.files import export, onnx, torchscript
from stillsame.checks.exports.narrowing import narrow_compiled

__all__ = ["compile_", "export", "narrow_compiled", "onnx", "torchscript"]
