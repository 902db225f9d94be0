"""The OpenVINO back end: an .xml file with its .bin, a `Model` or a `CompiledModel`."""

from __future__ import annotations

import sys
import tempfile
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from stillsame.backends.formats import ModelFile
from stillsame.backends.runtimes import in_child, in_this_process, require_extra
from stillsame.backends.runtimes.openvino.engines import CompiledModel, ModelInFile
from stillsame.core.runner import Runner
from stillsame.errors import UsageError


def open_file(path: Path, execution_mode: str | None = None) -> Runner:
    require_extra(path, "openvino", "openvino")
    mode = None if execution_mode is None else execution_mode.upper()
    if mode not in (None, "PERFORMANCE", "ACCURACY"):
        raise UsageError(f"execution_mode is {execution_mode!r}. Give PERFORMANCE or ACCURACY.")
    # A small model's weights can be read from the text of a pointer, without any error.
    if (weights := path.with_suffix(".bin")).is_file() and weights.stat().st_size:
        ModelFile.readable(weights)
    return in_child("OpenVINO", path, partial(ModelInFile, path.absolute(), mode, _threads()))


def of_object(model: Any) -> Runner:
    openvino = sys.modules["openvino"]
    if not isinstance(model, openvino.Model):
        return in_this_process(CompiledModel(model))
    folder = tempfile.TemporaryDirectory(prefix="stillsame-")
    path = Path(folder.name, "model.xml")
    openvino.save_model(model, path, compress_to_fp16=False)
    runner = in_child("OpenVINO", "the OpenVINO model", partial(ModelInFile, path, None, _threads()))
    weakref.finalize(runner.engine, folder.cleanup)  # after a crash the child reads it again
    return runner


def _threads() -> int:
    import torch

    return torch.get_num_threads()
