"""Files and lines in the user's code."""

from __future__ import annotations

import functools
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch.run.lookups import BAD_INDICES
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.run import Failure, SourceLine
from stillsame.core.state import Definition, Method
from stillsame.errors import one_line, raise_if_out_of_resources
from stillsame.portable import sources
from stillsame.portable.lookups import OutsideTable

_OURS = str(Path(__file__).parents[3])
_TORCH = str(Path(torch.__file__).parent)


@functools.cache
def _is_users(file: str) -> bool:
    return not any(map(Path(file).is_relative_to, (_TORCH, _OURS)))


def definition(function: Any) -> str | None:
    """Where a module's forward, or a function, is written. None for torch's own."""
    if isinstance(function, nn.Module):
        function = getattr(function, "forward", None)
    return sources.definition(function, _is_users)


def running_line(outermost: CodeType) -> SourceLine | None:
    line = sources.running_line(_is_users, outermost)
    return line and SourceLine(*line)


def code_of(modules: dict[str, nn.Module], path: str, method: Method) -> list[Definition]:
    module = modules.get(path)
    function = getattr(module, "forward" if method == "forward" else "__init__", None)
    return [Definition(*found) for found in sources.definitions(function, module, _is_users)]


def call_site(outermost: FrameType) -> str | None:
    """From inside a hook: the line of the user's code that called the module."""
    return sources.call_site(_is_users, outermost)


def failure_of(error: BaseException, modules: dict[str, nn.Module]) -> Failure:
    """For an exception that will be held against the model."""
    raise_if_out_of_resources(error)
    return described(error, modules)


def described(error: BaseException, modules: dict[str, nn.Module]) -> Failure:
    """An exception as plain data: the innermost module that was running, and the user's frames."""
    where = sources.raised_in(error, modules)
    return Failure(
        error=one_line(error),
        where=where,
        layer_type=None if where is None else layer_type(modules[where]),
        evidence=error.evidence if isinstance(error, OutsideTable) else {},
        is_about_indices=BAD_INDICES.search(str(error)) is not None,
        **sources.raised_at(error, _is_users),
    )
