"""Modes that see each operator, ways out of all modes, and what an operator's schema and tags say."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from stillsame.backends.torch.private.needs import Need, expect

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # subclasses can still be defined, and the probe keeps them from being used
    TorchDispatchMode = object  # type: ignore[assignment,misc]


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


MODES_KEEP_COMPILED_CODE = torch.__version__ >= "2.9"
"""Before that, `ignore_compile_internals` does not keep a mode from turning compiled code eager."""


class UncompiledMode(OperatorMode):
    """For runs with compilation turned off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # shielding it from the compiler would import the compiler, which takes seconds


def without_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def without_modes() -> Iterator[None]:
    """For our own work on tensors in the middle of a watched run."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


@contextmanager
def probing() -> Iterator[torch.Tensor]:
    """Gives a plain tensor to try things on, out of reach of whatever modes the caller has on."""
    with without_modes(), torch.inference_mode(False):
        yield torch.zeros(2, dtype=torch.float32, device="cpu")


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


def takes_dtype(operator: Any) -> bool:
    """True for a factory of floats. One of integers, such as `randint`, has a default of its own."""
    return any(arg.name == "dtype" and arg.default_value is None for arg in operator._schema.arguments)


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of an operator with no schema, such as `cond`, go by their positions."""
    schema = getattr(operator, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else map(str, range(len(args)))
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _probe() -> None:
    seen = []

    class Noting(UncompiledMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    expect(hasattr(Noting, "__enter__"), "TorchDispatchMode")
    with probing() as tensor, Noting():
        tensor.add_(tensor).view(-1)
        torch.rand(0, generator=torch.Generator(), device="cpu")
        with without_modes():
            tensor.neg()
    expect([operator_name(call[0]) for call in seen] == ["add_", "view", "rand"], "TorchDispatchMode")
    add, view, rand = seen
    expect(len(written_tensors(*add)) == 1 and "other" in named_arguments(*add), "OpOverload._schema")
    expect(takes_dtype(rand[0]), "OpOverload._schema")
    expect(is_view(view[0]) and not is_view(add[0]), "OpOverload.is_view")
    expect(torch.Tag.nondeterministic_seeded in tags(rand[0]), "OpOverload.tags")


OPERATORS = Need("watching operators", _probe)
