"""The LiteRT back end: a .tflite file, what litert_torch.convert returns, or a live interpreter."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from stillsame.backends.runtimes import in_child, in_this_process, require_extra
from stillsame.backends.runtimes.litert.engines import LiveCompiledModel, LiveInterpreter, ModelInFile
from stillsame.core.runner import Runner


def open_file(path: Path) -> Runner:
    require_extra(path, "litert", "ai_edge_litert")
    return in_child("LiteRT", path, partial(ModelInFile, path.absolute()))


def of_object(model: Any) -> Runner:
    if hasattr(model, "model_content"):
        return in_child("LiteRT", "the LiteRT model", partial(ModelInFile, model.model_content()))
    return in_this_process(LiveInterpreter(model) if hasattr(model, "invoke") else LiveCompiledModel(model))
