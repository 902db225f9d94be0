"""The tables in which a module keeps its tensors, children and hooks."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch.private.needs import Need, expect, expect_names, needed_for, unsupported
from stillsame.backends.torch.private.operators import probing

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `Module.compile` sets."""
COMPILED_CHILD = "_orig_mod"
"""The one child of the wrapper that `torch.compile` puts round a module."""
COMPILED_FUNCTION = "_torchdynamo_orig_callable"
"""The attribute under which its wrapper round a function keeps that function."""
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {COMPILED_CALL}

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


def registered(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """A module's own parameters and buffers, empty ones too, and the buffers that are not saved."""
    unsaved: set[str] = getattr(module, "_non_persistent_buffers_set", set())
    return dict(module._parameters.items()), dict(module._buffers.items()), unsaved


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


def table_of_children(module: nn.Module) -> dict[str, Any]:
    """The module's own, so that what is put there passes no hook and no check."""
    return module._modules


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a wrapper that changes how it runs but not what it is."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if COMPILED_CHILD in module._modules and (wrapped := module._modules[COMPILED_CHILD]) is not None:
        return unwrapped(wrapped)
    if type(module).__module__ == "torch._dynamo.eval_frame":
        raise unsupported("looking into a compiled module", f"its wrapper has no {COMPILED_CHILD}")
    return module


def is_compiled(module: nn.Module) -> bool:
    return (
        COMPILED_CHILD in module._modules
        or vars(module).get(COMPILED_CALL) is not None
        or hasattr(vars(module).get("forward"), COMPILED_FUNCTION)
    )


def hooks_of(holder: nn.Module | torch.Tensor) -> Iterator[tuple[str, int, Any]]:
    for name, kind in _HOOK_KINDS.items():
        for key, function in (getattr(holder, name, None) or {}).items():
            yield kind, key, function


def _probe() -> None:
    def hook(*_: object) -> None:
        """Never called."""

    module = nn.Module()
    expect_names(module, "_apply")
    with probing() as tensor:
        weight = nn.Parameter(tensor)
        weight.register_hook(hook)
        weight.register_post_accumulate_grad_hook(hook)
        expect(len(list(hooks_of(weight))) == 2, "a tensor's tables of hooks")
    module.register_parameter("weight", weight)
    module.register_buffer("cache", tensor, persistent=False)
    module.add_module("child", nn.Module())
    tables = [list(table) for table in (*registered(module), submodules(module))]
    expect(tables == [["weight"], ["cache"], ["cache"], ["child"]], "a module's tables of tensors")
    kinds = ["forward_pre", "forward", "full_backward_pre", "full_backward"]
    kinds += ["state_dict_pre", "load_state_dict_post"]
    for kind in kinds:
        getattr(module, f"register_{kind}_hook")(hook)
    expect(len(list(hooks_of(module))) == len(kinds), "a module's tables of hooks")


MODULES = Need("looking into modules", _probe)


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """TorchScript keeps them in C++, out of reach of `vars`.

    This is its own probe: every step reads them before it runs or changes anything.
    """
    with needed_for("looking into TorchScript"):
        expect_names(module._c, "setattr")
        found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        inner = torch.ScriptModule | torch.ScriptObject
        return {name: value for name, value in found if not isinstance(value, inner)}


def set_script_attribute(module: torch.jit.ScriptModule, name: str, value: Any) -> None:
    module._c.setattr(name, value)


def script_object_state(value: Any) -> Any:
    """What an object of a C++ class would be pickled as. None if it cannot be."""
    return value.__getstate__() if value._has_method("__getstate__") else None


def copy_of_script_object(value: Any) -> Any:
    """With tensors of its own, which `deepcopy` does not give it. One that cannot be pickled stays itself."""

    def own(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return type(part)(map(own, part))
        if isinstance(part, torch.Tensor):
            return part.detach().clone().requires_grad_(part.requires_grad)
        return copy_of_script_object(part) if isinstance(part, torch.ScriptObject) else part

    if (state := script_object_state(value)) is None:
        return value
    made: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    made.__setstate__(own(state))
    return made


def has_own_state_dict(module: nn.Module) -> bool:
    """Its state dict may hold more than its parameters and buffers."""
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    overrides = (getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
    return any(overrides) or bool(getattr(module, "_state_dict_hooks", None))


def built_from_config(model: Any, dtype: torch.dtype | None) -> torch.nn.Module | None:
    """By a constructor that transformers keeps private."""
    try:
        built: torch.nn.Module = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    except (AttributeError, TypeError, ValueError):  # as a rule, a subclass with a constructor of its own
        return None
    return built
