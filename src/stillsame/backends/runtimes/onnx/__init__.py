"""The ONNX back end: files run on ONNX Runtime's CPU provider."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from stillsame.errors import UsageError, one_line

if TYPE_CHECKING:
    from stillsame.backends.runtimes.onnx.runner import OnnxRunner


def open_onnx(path: Path) -> OnnxRunner:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise UsageError(
            f"{path} needs onnx and onnxruntime ({one_line(error, 80)}). "
            "Install stillsame with its onnx extra: pip install '.[onnx]' in a clone."
        ) from None
    from stillsame.backends.runtimes.onnx.runner import OnnxRunner

    return OnnxRunner.of(path)
