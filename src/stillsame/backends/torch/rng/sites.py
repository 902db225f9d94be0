"""Reads the user's function, line and module off the stack, and that module's dropout rate."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torch import nn

from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.capabilities.rng import RngSite
from stillsame.portable.rates import rate_as_dropout, rates_in

_FRAMEWORKS = frozenset({"torch", "numpy", "optree", "stillsame", *sys.stdlib_module_names})
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# How Python, NumPy and torch name draws that give an order, a choice or a mask.
PICKS = frozenset({
    "shuffle", "permutation", "permuted", "randperm", "choice", "choices", "sample",
    "multinomial", "bernoulli", "binomial",
})  # fmt: skip

_RATE = re.compile(r"(\w+_)?(dropout|p_?drop|drop_(p|prob|rate|path))(_(p|prob|rate))?")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_extension(function: Any) -> bool:
    """A function in C that belongs to neither Python nor a framework."""
    package = (function.__module__ or "builtins").partition(".")[0]
    return package not in _FRAMEWORKS


def is_users(frame: FrameType) -> bool:
    package = package_of(frame)
    return package not in _FRAMEWORKS and not package.startswith("namedtuple_")  # its generated `__new__`


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def function_name(frame: FrameType) -> str:
    while frame.f_code.co_name in _INLINE and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    if name := getattr(code, "co_qualname", None):  # from Python 3.11
        return str(name)
    is_method = code.co_argcount and code.co_varnames[0] == "self"
    return f"{type(first_argument(frame)).__qualname__}.{code.co_name}" if is_method else code.co_name


@functools.lru_cache(maxsize=256)
def names_on(code: CodeType, line: int) -> frozenset[str]:
    """No hook shows which of its methods NumPy ran, but the line does. Assigned attributes end in `=`."""
    starts, names = dict(dis.findlinestarts(code)), set()
    current = None
    for instruction in dis.get_instructions(code):
        current = starts.get(instruction.offset, current)
        if current == line and instruction.opcode in dis.hasname:
            names.add(instruction.argval + ("=" if instruction.opname == "STORE_ATTR" else ""))
    return frozenset(names)


class Sites:
    """For one run, or one worker of it. Frames outside `outermost` are not part of the run."""

    def __init__(self, outermost: FrameType, paths: Mapping[int, str]) -> None:
        self._outermost, self._paths = outermost, paths

    def users_frame(self, frame: FrameType | None) -> FrameType | None:
        """None in the framework's own affairs, such as the choice of a temporary name."""
        while frame is not None and frame is not self._outermost and package_of(frame) != "tempfile":
            if is_users(frame):
                return frame
            frame = frame.f_back
        return None

    def of(self, innermost: FrameType, line: int | None = None) -> RngSite | None:
        """In a model that is made of stock layers alone, the innermost of them counts as the user's."""
        users = self.users_frame(innermost)
        iterator, layer = None, None
        frame: FrameType | None = innermost
        while frame is not None and frame is not self._outermost and layer is None:
            if package_of(frame) == "tempfile":
                return None
            if frame.f_code.co_name == "__iter__":
                iterator = iterator or function_name(frame)
            if frame.f_code.co_name == "forward" and isinstance(first_argument(frame), nn.Module):
                layer = frame
            frame = frame.f_back
        if (place := users or layer) is None:
            return None
        module = first_argument(layer) if layer else None
        return RngSite(
            function_name(place),
            Path(place.f_code.co_filename).name,
            line or place.f_lineno,
            None if module is None else layer_type(module),
            self._path_around(layer),
            module is not None and _own_rate(module) is not None,
            iterator,
            self._caller(place),
        )

    def _caller(self, frame: FrameType) -> str | None:
        if (caller := self.users_frame(frame.f_back)) is None:
            return None
        return f"{function_name(caller)} ({Path(caller.f_code.co_filename).name}:{caller.f_lineno})"

    def _path_around(self, frame: FrameType | None) -> str | None:
        """A layer that a forward pass makes for itself has no path, so it goes by its maker's."""
        while frame is not None and frame is not self._outermost:
            if frame.f_code.co_name == "forward" and id(module := first_argument(frame)) in self._paths:
                return self._paths[id(module)]
            frame = frame.f_back
        return None


def _own_rate(module: nn.Module) -> tuple[str, float] | None:
    """For a layer that is a dropout and nothing else."""
    return rate_as_dropout(module, vars(module), _RATE)


def rate_of(module: nn.Module) -> tuple[str, float] | None:
    """Also for a layer whose forward reads a rate. Many keep one only to hand it to their parts."""
    if own := _own_rate(module):
        return own
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return next((rate for rate in rates_in(vars(module), _RATE) if code and rate[0] in code.co_names), None)
