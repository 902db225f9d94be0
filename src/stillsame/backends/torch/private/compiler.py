"""The wrappers, back ends, caches and stack frames of `torch.compile`, and the loader of `torch.export`."""

from __future__ import annotations

import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any, BinaryIO

import torch

from stillsame.backends.torch.private.modules import COMPILED_CALL, COMPILED_CHILD, COMPILED_FUNCTION
from stillsame.backends.torch.private.needs import Need, expect
from stillsame.backends.torch.private.operators import probing
from stillsame.backends.torch.quiet import quiet
from stillsame.portable.reachable import closure_of

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_MOST_RECOMPILES = 1024

_WRAPPER_NAMES = ("compile_wrapper", "_fn")

_INNER_LOADER = "torch.export.pt2_archive._package"
LOADER_LOGS = ("torch.export", "torch._export.serde.serialize", _INNER_LOADER)
"""The loader of exported programs has no probe: without it, only messages get worse."""


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def without_compilation() -> AbstractContextManager[Any]:
    if compiler_is_loaded():
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return nullcontext()


def compiled_with(function: Any) -> tuple[Callable[..., Any], bool | None] | None:
    """The `backend` and `dynamic` that `torch.compile` was given, if it made this function."""
    if not (inspect.isfunction(function) and hasattr(function, COMPILED_FUNCTION)):
        return None
    context = closure_of(function).get("self")
    backend = getattr(context, "callback", None)
    if not callable(backend):  # `torch.compiler.disable` wraps functions too
        return None
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, COMPILED_FUNCTION, None)):
        backend = inner
    return backend, getattr(context, "_dynamic", None)


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    call: Callable[..., Any] = module._call_impl
    return call


def compiler_backend(name: str | Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    if name == "inductor":
        default: Any = torch._TorchCompileInductorWrapper
        return default(None, None, dynamic)  # type: ignore[no-any-return]
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    return backend


def never_quietly_eager() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(
        cache_size_limit=_MOST_RECOMPILES,
        accumulated_cache_size_limit=_MOST_RECOMPILES,
        suppress_errors=False,
    )
    return patch


def is_compilers_error(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


@contextmanager
def forgotten_afterwards() -> Iterator[None]:
    """Drops what is compiled in here, and what is learned of sizes. `reset()` would drop the user's too."""
    with _cache_variable_kept():
        with quiet():
            from torch._dynamo import convert_frame, eval_frame

        tracker: Any = convert_frame.input_codes
        profile: dict[Any, Any] = torch._dynamo.pgo.get_code_state()
        known, backends, sizes = len(tracker.seen), set(eval_frame.cached_backends), dict(profile)
        profile.clear()
        try:
            yield
        finally:
            for code in filter(None, (reference() for reference in tracker.seen[known:])):
                torch._C._dynamo.eval_frame.reset_code(code)
                tracker.seen_ids.discard(id(code))
            del tracker.seen[known:]
            for key in eval_frame.cached_backends.keys() - backends:
                del eval_frame.cached_backends[key]
            profile.clear()
            profile.update(sizes)


@contextmanager
def _cache_variable_kept() -> Iterator[None]:
    """The compiler sets it as it is imported, or first used."""
    was_set = _CACHE_VARIABLE in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_CACHE_VARIABLE, None)


def _probe_wrappers() -> None:
    def backend(graph: Any, example: Any) -> Any:
        """Never called."""

    with forgotten_afterwards(), quiet():
        code = compile("None", "<probe>", "eval")
        torch._dynamo.convert_frame.input_codes.add(code)  # so that there is something to forget
        module = torch.nn.Identity()
        plain_call(module)
        wrapper: Any = torch.compile(module, backend=backend, dynamic=True)
        if wrapper is module:  # the compiler is turned off
            return
        expect(getattr(wrapper, COMPILED_CHILD) is module, "OptimizedModule")
        module.compile(backend=backend, dynamic=True)
        for function in (wrapper.forward, getattr(module, COMPILED_CALL)):
            found = compiled_with(function)
            expect(found and found[1] is True, "the wrapper of torch.compile")
            expect(found and backend in (found[0], getattr(found[0], "compiler_fn", None)), "its back end")


def _probe_backends() -> None:
    with forgotten_afterwards(), quiet(), never_quietly_eager():
        for name in ("eager", "aot_eager", "inductor"):
            expect(callable(compiler_backend(name, None)), f"the back end {name}")
        expect(not is_compilers_error(RuntimeError()), "TorchDynamoException")


WRAPPERS = Need("compiling or exporting without leaving a mark", _probe_wrappers)
BACKENDS = Need("compiling", _probe_backends)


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


def load_with_inner_loader(file: BinaryIO) -> None:
    """For the error, which the public loader only logs."""
    if load := getattr(sys.modules.get(_INNER_LOADER), "load_pt2", None):
        load(file)


def has_guard_function(module: torch.nn.Module) -> bool:
    return hasattr(module, "_guards_fn")
