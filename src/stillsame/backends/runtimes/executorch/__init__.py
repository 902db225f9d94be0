"""The ExecuTorch back end: a .pte file, or a loaded program or method. It shows only outputs."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from stillsame.backends.runtimes import in_child, in_this_process, require_extra
from stillsame.backends.runtimes.executorch.engines import FORWARD, LoadedMethod, ProgramInFile
from stillsame.core.runner import Runner
from stillsame.errors import UsageError


def open_file(path: Path, method: str = FORWARD) -> Runner:
    require_extra(path, "executorch", "executorch")
    return in_child("ExecuTorch", path, partial(ProgramInFile, path.absolute(), method))


def of_object(model: Any) -> Runner:
    if hasattr(model, "buffer"):  # what to_executorch() returns
        label = "the ExecuTorch program"
        return in_child("ExecuTorch", label, partial(ProgramInFile, bytes(model.buffer), FORWARD))
    if hasattr(model, "load_method"):
        if FORWARD not in model.method_names:
            raise UsageError("The ExecuTorch program has no method forward. Pass program.load_method(NAME).")
        model = model.load_method(FORWARD)
    return in_this_process(LoadedMethod(model))
