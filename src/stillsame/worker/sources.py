"""Files and lines in the user's code."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

from ..errors import one_line, raise_if_out_of_resources
from ..portable import nested
from ..portable.framework import Framework

_OURS = tuple(os.path.dirname(file) + os.sep for file in (__file__, nested.__file__))
_MOST_FRAMES = 4
_LONGEST = 300
_NATIVE_NOISE = re.compile(
    r"\[\d\d:\d\d:\d\d\] \S+:\d+: |Traceback \(most recent call last\):.*?MXNetError: "
)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(framework: Framework, file: str) -> bool:
    library = bool(framework.folder) and file.startswith(framework.folder + os.sep)
    return not (library or file.startswith((*_OURS, "<frozen")) or nested.is_standard_file(file))


def _place(code: CodeType, line: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line}"


def definition(framework: Framework, model: Any) -> str | None:
    """Where a module's forward, or a function, is written. None for the framework's own."""
    function = framework.forward(model)
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    if isinstance(code, CodeType) and is_users(framework, code.co_filename):
        return _place(code, code.co_firstlineno)
    return None


def call_site(framework: Framework) -> str | None:
    """From inside a module's call: the line of the user's code that made it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(framework, frame.f_code.co_filename) and frame.f_code.co_name != "__call__":
            return _place(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def told(error: BaseException) -> str:
    """Less the C++ stack and the time of day that MXNet adds."""
    text = one_line(error, 10_000).partition(" Stack trace:")[0]
    text = _NATIVE_NOISE.sub("", text)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def failure_of(framework: Framework, error: BaseException, modules: dict[str, Any]) -> dict[str, Any]:
    """An exception as plain data: the innermost module that was running, and the user's frames."""
    raise_if_out_of_resources(error)
    paths = {id(module): path for path, module in modules.items()}
    where, frames = None, []
    for frame, line in traceback.walk_tb(error.__traceback__):
        where = paths.get(id(frame.f_locals.get("self")), where)
        if is_users(framework, frame.f_code.co_filename):
            frames.append((frame.f_code, line))
    return {
        "error": told(error),
        "where": where,
        "layer_type": None if where is None else framework.layer_type(modules[where]),
        "source": _place(*frames[-1]) if frames else None,
        "frames": [f"{code.co_filename}:{line}, in {code.co_name}" for code, line in frames[-_MOST_FRAMES:]],
        "evidence": getattr(error, "stillsame_evidence", {}),
    }


def user_frames(error: BaseException) -> list[str]:
    """Those behind a mistake, as lines to print. Installed packages count only if there is nothing else."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(Framework(), f.filename)]
    own = [frame for frame in frames if not nested.is_installed_file(frame.filename)] or frames
    return [f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}' for f in own[-_MOST_FRAMES:]]
