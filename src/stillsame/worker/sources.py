"""Files and lines in the user's code."""

from __future__ import annotations

import functools
import os
import re
import traceback
from types import CodeType
from typing import Any

from ..errors import one_line, raise_if_out_of_resources
from ..portable import nested, sources
from ..portable.framework import Framework
from ..portable.lookups import OutsideTable

_OURS = tuple(os.path.dirname(file) + os.sep for file in (__file__, nested.__file__))
_LONGEST = 300
_NATIVE_NOISE = re.compile(
    r"\[\d\d:\d\d:\d\d\] \S+:\d+: |Traceback \(most recent call last\):.*?MXNetError: "
)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(framework: Framework, file: str) -> bool:
    library = bool(framework.folder) and file.startswith(framework.folder + os.sep)
    return not (library or file.startswith((*_OURS, "<frozen")) or nested.is_standard_file(file))


def definition(framework: Framework, model: Any) -> str | None:
    """Where a module's forward, or a function, is written. None for the framework's own."""
    return sources.definition(framework.forward(model), functools.partial(is_users, framework))


def code_of(framework: Framework, module: Any, method: str) -> list[tuple[str, int, str]]:
    function = framework.forward(module) if method == "forward" else type(module).__init__
    return sources.definitions(function, module, functools.partial(is_users, framework))


def running_line(framework: Framework, outermost: CodeType) -> tuple[str, str] | None:
    return sources.running_line(functools.partial(is_users, framework), outermost)


def call_site(framework: Framework) -> str | None:
    """From inside a module's call: the line of the user's code that made it."""
    return sources.call_site(functools.partial(is_users, framework))


def told(error: BaseException) -> str:
    """Less the C++ stack and the time of day that MXNet adds."""
    text = one_line(error, 10_000).partition(" Stack trace:")[0]
    text = _NATIVE_NOISE.sub("", text)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def failure_of(framework: Framework, error: BaseException, modules: dict[str, Any]) -> dict[str, Any]:
    """An exception as plain data: the innermost module that was running, and the user's frames."""
    raise_if_out_of_resources(error)
    where = sources.raised_in(error, modules)
    return {
        "error": told(error),
        "where": where,
        "layer_type": None if where is None else framework.layer_type(modules[where]),
        **sources.raised_at(error, functools.partial(is_users, framework)),
        "evidence": error.evidence if isinstance(error, OutsideTable) else {},
    }


def user_frames(error: BaseException) -> list[str]:
    """Those behind a mistake, as lines to print. Installed packages count only if there is nothing else."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(Framework(), f.filename)]
    own = [frame for frame in frames if not nested.is_installed_file(frame.filename)] or frames
    return [
        f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}'
        for f in own[-sources.MOST_FRAMES :]
    ]
