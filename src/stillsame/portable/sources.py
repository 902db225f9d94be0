"""Files and lines in the user's code. Each framework says which files those are."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

MOST_FRAMES = 4
_DEEPEST_CALL = 2
_LONGEST_STATEMENT = 16


def place(code: CodeType, line: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line}"


def definition(function: Any, is_users: Callable[[str], bool]) -> str | None:
    """Where a function is written. None for a library's own."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (
        place(code, code.co_firstlineno)
        if isinstance(code, CodeType) and is_users(code.co_filename)
        else None
    )


def definitions(function: Any, module: Any, is_users: Callable[[str], bool]) -> list[tuple[str, int, str]]:
    """The file, first line and text of a function, and of the user's functions and methods that it names."""
    found: dict[CodeType, tuple[str, int, str]] = {}
    level = [function]
    for _ in range(1 + _DEEPEST_CALL):
        functions, level = [inspect.unwrap(getattr(one, "__func__", one)) for one in level], []
        for one in functions:
            if (
                isinstance(one, FunctionType)
                and one.__code__ not in found
                and is_users(one.__code__.co_filename)
            ):
                code = one.__code__
                with suppress(OSError):  # typed at a prompt, or made by exec
                    lines, first = inspect.getsourcelines(code)
                    found[code] = os.path.basename(code.co_filename), first, "".join(lines)
                for name in code.co_names:
                    named = one.__globals__.get(name, inspect.getattr_static(type(module), name, None))
                    level += [named] if isinstance(named, (FunctionType, staticmethod, classmethod)) else []
    return list(found.values())


def running_line(is_users: Callable[[str], bool], outermost: CodeType) -> tuple[str, str] | None:
    """The place and text of the user's innermost line, within the call of `outermost`."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not outermost:
        if is_users(frame.f_code.co_filename):
            text = _statement(frame.f_code.co_filename, frame.f_code, frame.f_lineno)
            return (place(frame.f_code, frame.f_lineno), text) if text else None
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def _statement(file: str, code: CodeType, number: int) -> str:
    """As far as its brackets reach. `code` keeps the cache from outliving an edit of the file."""
    linecache.checkcache(file)
    text = ""
    for line in linecache.getlines(file)[number - 1 : number - 1 + _LONGEST_STATEMENT]:
        text += line.partition("  #")[0].strip() + " "
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text.strip().replace("( ", "(").replace(", )", ")").replace(" )", ")")


def running_frames(is_users: Callable[[str], bool], outermost: FrameType | None) -> Iterator[FrameType]:
    """Those of the user's functions that are running, innermost first."""
    frame = sys._getframe().f_back
    while frame is not None and frame is not outermost:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def call_site(is_users: Callable[[str], bool], outermost: FrameType | None = None) -> str | None:
    """From inside a module's call: the line of the user's code that made it."""
    frames = (frame for frame in running_frames(is_users, outermost) if frame.f_code.co_name != "__call__")
    return next((place(frame.f_code, frame.f_lineno) for frame in frames), None)


def raised_at(error: BaseException, is_users: Callable[[str], bool]) -> dict[str, Any]:
    """The `source` and `frames` of a failure."""
    walked = traceback.walk_tb(error.__traceback__)
    frames = [(frame.f_code, line) for frame, line in walked if is_users(frame.f_code.co_filename)]
    return {
        "source": place(*frames[-1]) if frames else None,
        "frames": [f"{code.co_filename}:{line}, in {code.co_name}" for code, line in frames[-MOST_FRAMES:]],
    }


def raised_in(error: BaseException, modules: Mapping[str, Any]) -> str | None:
    """The path of the innermost module that was running."""
    paths, where = {id(module): path for path, module in modules.items()}, None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        where = paths.get(id(frame.f_locals.get("self")), where)
    return where
