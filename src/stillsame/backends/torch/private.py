"""Every use of an API that torch keeps private."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing.process import BaseProcess
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stillsame.backends.torch.shards import local


class OperatorMode(TorchDispatchMode):
    """Sees each operator just before its kernel runs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class WatchingMode(OperatorMode):
    """One that may be on during a native run."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would quietly run eager code under this mode


@contextmanager
def without_modes() -> Iterator[None]:
    """For our own work on tensors in the middle of a watched run."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def without_compilation() -> AbstractContextManager[Any]:
    if compiler_is_loaded() and hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return nullcontext()


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a wrapper that changes how it runs but not what it is."""
    inner = module._modules
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return (
        unwrapped(wrapped) if "_orig_mod" in inner and (wrapped := inner["_orig_mod"]) is not None else module
    )


def is_compiled(module: torch.nn.Module) -> bool:
    return (
        "_orig_mod" in module._modules
        or vars(module).get("_compiled_call_impl") is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def is_view(operator: Any) -> bool:
    return bool(getattr(operator, "is_view", False)) or torch.Tag.inplace_view in tags(operator)


def tags(operator: Any) -> list[torch.Tag]:
    return list(getattr(operator, "tags", ()))


def operator_name(operator: Any) -> str:
    return str(operator.__name__).partition(".")[0]


def written_tensors(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    written: list[Any] = []
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, list | tuple) else [value]
    return [value for value in written if isinstance(value, torch.Tensor)]


def storage_key(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory. None for one with no plain storage."""
    try:
        return int(local(tensor).untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError, ValueError):
        return None


def is_freed(tensor: torch.Tensor) -> bool:
    """Between calls, FSDP keeps its gathered weights as tensors with no memory. Reading one crashes."""
    tensor = local(tensor)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and bool(storage_key(tensor)) and tensor.numel() > 0 and not tensor.untyped_storage().size()


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """TorchScript keeps a module's attributes in C++, out of reach of `vars`."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {
        name: value for name, value in found if not isinstance(value, torch.ScriptModule | torch.ScriptObject)
    }


def set_script_attribute(module: torch.jit.ScriptModule, name: str, value: Any) -> None:
    module._c.setattr(name, value)


def as_parameter_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(type(original), data, original.requires_grad)


MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
FSDP_INTERNALS = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
"""How the names of the attributes that `fully_shard` adds begin."""
CHECKPOINTED = "_checkpoint_wrapped_module"


def registered(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """A module's own parameters and buffers, empty ones too, and the buffers that are not saved."""
    unsaved: set[str] = getattr(module, "_non_persistent_buffers_set", set())
    return dict(module._parameters.items()), dict(module._buffers.items()), unsaved


def submodules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_HOOK_KINDS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
    "_post_accumulate_grad_hooks": "gradient hook",
    "_state_dict_pre_hooks": "state-dict hook",
    "_state_dict_hooks": "state-dict hook",
    "_load_state_dict_pre_hooks": "load hook",
    "_load_state_dict_post_hooks": "load hook",
}


def hooks_of(holder: torch.nn.Module | torch.Tensor) -> Iterator[tuple[str, int, Any]]:
    for name, kind in _HOOK_KINDS.items():
        for key, function in (getattr(holder, name, None) or {}).items():
            yield kind, key, function


def takes_dtype(operator: Any) -> bool:
    """True for a factory of floats. One of integers, such as `randint`, has a default of its own."""
    return any(arg.name == "dtype" and arg.default_value is None for arg in operator._schema.arguments)


def without_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in getattr(getattr(operator, "_schema", None), "arguments", ())]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def generator_key(generator: torch.Generator) -> int:
    """Equal for one generator: the dispatcher wraps it in a new object each time."""
    return int(generator._cdata)  # type: ignore[attr-defined]


class UncompiledMode(OperatorMode):
    """For runs with compilation turned off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # shielding it from the compiler would import the compiler, which takes seconds


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled_call(frame: FrameType) -> bool:
    """The frame is that of the wrapper that `torch.compile` puts round a function."""
    if frame.f_code.co_name not in ("compile_wrapper", "_fn") or not compiler_is_loaded():
        return False
    return isinstance(frame.f_locals.get("self"), torch._dynamo.eval_frame.OptimizeContext)


def is_compilers_entry(frame: FrameType) -> bool:
    """Stock layers are compiled through a function of the compiler's own."""
    return frame.f_globals.get("__name__") == "torch._dynamo.external_utils"


def being_compiled() -> tuple[CodeType, list[Any], str | None]:
    """From inside a compiler back end: the code, its arguments, and the guard that failed, if one did."""
    translator: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    failures = torch._dynamo.utils.guard_failures.get(translator.f_code)
    reason = str(failures[-1]).strip().partition("\n")[0].partition("  #")[0] if failures else None
    return translator.f_code, list(translator.f_locals.values()), reason and re.sub(r"^\d+/\d+: ", "", reason)


def process_target(process: BaseProcess) -> Any:
    return vars(process).get("_target")


def set_process_target(process: BaseProcess, target: Any) -> None:
    vars(process)["_target"] = target
