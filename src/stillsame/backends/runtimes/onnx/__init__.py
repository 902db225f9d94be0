"""The ONNX back end: files run on ONNX Runtime, by default on its CPU provider."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from stillsame.backends.runtimes import in_this_process, require_extra
from stillsame.backends.runtimes.onnx.live import LiveSession
from stillsame.core.runner import Runner
from stillsame.errors import users_mistake

NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


def open_file(path: Path, provider: str | None = None) -> Runner:
    require_extra(path, "onnx", "onnx", "onnxruntime")
    _import_without_telemetry()
    from stillsame.backends.runtimes.onnx.runner import OnnxRunner

    return OnnxRunner.of(path, provider)


def of_object(session: Any) -> Runner:
    return in_this_process(LiveSession(session))


def _import_without_telemetry() -> None:
    """ONNX Runtime reads the variable once, as it is imported."""
    was_set = NO_TELEMETRY in os.environ
    os.environ.setdefault(NO_TELEMETRY, "1")
    try:
        with users_mistake("Importing onnxruntime", "Install it again."):
            import_module("onnxruntime")
    finally:
        if not was_set:
            del os.environ[NO_TELEMETRY]
