"""Files and lines in the user's code."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch.run.lookups import BAD_INDICES, OutsideTable
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.run import Failure
from stillsame.errors import one_line, raise_if_out_of_resources

_OURS = str(Path(__file__).parents[3])
_TORCH = str(Path(torch.__file__).parent)
_MOST_FRAMES = 4


@functools.cache
def _belongs_to(filename: str, package: str) -> bool:
    return Path(filename).is_relative_to(package)


def _is_users(code: CodeType) -> bool:
    return not (_belongs_to(code.co_filename, _TORCH) or _belongs_to(code.co_filename, _OURS))


def _place(code: CodeType, line: int) -> str:
    return f"{Path(code.co_filename).name}:{line}"


def definition(function: Any) -> str | None:
    """Where a module's forward, or a function, is written. None for torch's own."""
    if isinstance(function, nn.Module):
        function = getattr(function, "forward", None)
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _place(code, code.co_firstlineno) if isinstance(code, CodeType) and _is_users(code) else None


def call_site(outermost: FrameType) -> str | None:
    """From inside a hook: the line of the user's code that called the module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        if _is_users(frame.f_code) and frame.f_code.co_name != "__call__":
            return _place(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def failure_of(error: BaseException, modules: dict[str, nn.Module]) -> Failure:
    """For an exception that will be held against the model."""
    raise_if_out_of_resources(error)
    return described(error, modules)


def described(error: BaseException, modules: dict[str, nn.Module]) -> Failure:
    """An exception as plain data: the innermost module that was running, and the user's frames."""
    paths = {id(module): path for path, module in modules.items()}
    where, frames = None, []
    for frame, line in traceback.walk_tb(error.__traceback__):
        where = paths.get(id(frame.f_locals.get("self")), where)
        if _is_users(frame.f_code):
            frames.append((frame.f_code, line))
    return Failure(
        error=one_line(error),
        where=where,
        layer_type=None if where is None else layer_type(modules[where]),
        source=_place(*frames[-1]) if frames else None,
        evidence=error.evidence if isinstance(error, OutsideTable) else {},
        is_about_indices=BAD_INDICES.search(str(error)) is not None,
        frames=[f"{code.co_filename}:{line}, in {code.co_name}" for code, line in frames[-_MOST_FRAMES:]],
    )
