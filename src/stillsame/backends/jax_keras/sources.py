"""Files and lines in the user's code."""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
import traceback
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from stillsame.core.run import Call, Failure
from stillsame.errors import one_line, raise_if_out_of_resources

_LIBRARIES = frozenset({"stillsame", "jax", "jaxlib", "flax", "keras", "torch", "numpy", "optree"})
_MOST_FRAMES = 4


@functools.cache
def _is_users(filename: str) -> bool:
    path = Path(filename)
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    if any(path.is_relative_to(Path(file).parent) for file in files if file):
        return False
    return path.parent != Path(sysconfig.get_path("stdlib"))


def _place(code: CodeType, line: int) -> str:
    return f"{Path(code.co_filename).name}:{line}"


def definition(layer: Any) -> str | None:
    """Where a layer's code, or a function, is written. None for a library's own."""
    methods = (getattr(type(layer), name, None) for name in ("call", "__call__"))
    for function in filter(None, (layer, *methods)):
        code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isroutine(function) else None
        if isinstance(code, CodeType) and _is_users(code.co_filename):
            return _place(code, code.co_firstlineno)
    return None


def users_frame(outermost: FrameType) -> FrameType | None:
    """The innermost of the user's functions that are running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        if _is_users(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None


def call_site(outermost: FrameType) -> str | None:
    frame = users_frame(outermost)
    return frame and _place(frame.f_code, frame.f_lineno)


def told(frame: FrameType) -> tuple[str, str, int]:
    """Its function, file and line."""
    code = frame.f_code
    return getattr(code, "co_qualname", code.co_name), Path(code.co_filename).name, frame.f_lineno


def failure_of(error: BaseException, call: Call) -> Failure:
    raise_if_out_of_resources(error)
    walked = traceback.walk_tb(error.__traceback__)
    frames = [(frame.f_code, line) for frame, line in walked if _is_users(frame.f_code.co_filename)]
    return Failure(
        error=_error_text(error),
        where=call.key.path,
        layer_type=call.layer_type,
        source=_place(*frames[-1]) if frames else None,
        frames=[f"{code.co_filename}:{line}, in {code.co_name}" for code, line in frames[-_MOST_FRAMES:]],
    )


def _error_text(error: BaseException) -> str:
    """Keras puts terminal escapes for bold type into its messages."""
    return one_line(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
