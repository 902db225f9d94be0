"""What the stack says about the compiler."""

from __future__ import annotations

import re
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from stillsame.backends.torch.private.compiler import forgotten_afterwards, never_quietly_eager
from stillsame.backends.torch.private.modes import probing
from stillsame.backends.torch.private.needs import Need, expect
from stillsame.backends.torch.quiet import quiet

_WRAPPER_NAMES = ("compile_wrapper", "_fn")


def is_compiled_call(frame: FrameType) -> bool:
    """The frame is that of the wrapper that `torch.compile` puts round a function."""
    if frame.f_code.co_name not in _WRAPPER_NAMES:
        return False
    context = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizeContext", ())
    return isinstance(frame.f_locals.get("self"), context)


def is_compilers_entry(frame: FrameType) -> bool:
    """Stock layers are compiled through a function of the compiler's own."""
    return frame.f_globals.get("__name__") == "torch._dynamo.external_utils"


def being_compiled() -> tuple[CodeType, list[Any], str | None]:
    """From inside a compiler back end: the code, its arguments, and the guard that failed, if one did."""
    translator: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    failures = torch._dynamo.utils.guard_failures.get(translator.f_code)
    reason = str(failures[-1]).strip().partition("\n")[0].partition("  #")[0] if failures else None
    return translator.f_code, list(translator.f_locals.values()), reason and re.sub(r"^\d+/\d+: ", "", reason)


def _probe_calls() -> None:
    """By reading the code, since every `check` needs this and compiling takes long."""
    calls = (vars(kind).get("__call__") for kind in torch._dynamo.eval_frame.OptimizeContext.__mro__)
    inside = (constant for call in filter(None, calls) for constant in call.__code__.co_consts)
    wrappers = (code for code in inside if isinstance(code, CodeType) and code.co_name in _WRAPPER_NAMES)
    expect(any("self" in code.co_freevars for code in wrappers), "OptimizeContext")


def _probe_compilations() -> None:
    seen = []

    def backend(graph: Any, example: Any) -> Any:
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        seen.append(being_compiled()[0].co_name == "negated" and any(map(is_compiled_call, callers)))
        return graph.forward

    def negated(tensor: torch.Tensor) -> torch.Tensor:
        return -tensor

    with probing() as tensor, forgotten_afterwards(), quiet(), never_quietly_eager():
        torch.compile(negated, backend=backend)(tensor)
    expect(all(seen), "InstructionTranslator")


COMPILED_CALLS = Need("noticing compiled code", _probe_calls)
COMPILATIONS = Need("counting compilations", _probe_compilations)
