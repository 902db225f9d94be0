"""What a model holds: its parameters, buffers and settings, and what training adds to them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stillsame.core.values import Tree, join

Role = Literal["parameter", "buffer", "tensor", "setting", "mode", "generator", "hook", "method"]


@dataclass(frozen=True, eq=False)
class Attribute:
    """One attribute of a module. A list or dict is one attribute, with a leaf for each thing in it."""

    module: str
    name: str
    role: Role
    saved: bool
    """It is in the state dict."""
    read: Callable[[str | None], Tree]
    """The value, with its floats first rounded to the given dtype, if any."""
    handle: object
    """What the back end needs to put this value into another model."""
    identity: int | None = None
    """Equal for attributes that hold the same memory."""
    inference: bool = False
    """It holds a tensor made in inference mode, which autograd refuses."""
    mirrors_saved: bool = False
    """It is not saved, but only refers to tensors that are."""

    @property
    def path(self) -> str:
        return join(self.module, self.name)

    @property
    def holds_tensors(self) -> bool:
        return self.role in ("parameter", "buffer", "tensor")


class Definition(NamedTuple):
    """The source of one function."""

    file: str
    first_line: int
    text: str


Method = Literal["forward", "constructor"]


def _no_code(path: str, method: Method) -> list[Definition]:
    return []


@dataclass(frozen=True)
class ModelState:
    attributes: dict[str, Attribute]
    layer_types: dict[str, str]
    """By module path."""
    code: Callable[[str, Method], list[Definition]] = _no_code
    """A method of a module, and the functions that it calls. Empty for the framework's own."""


@dataclass(frozen=True)
class AttributePair:
    """One attribute in two models. It may be absent from one."""

    a: Attribute | None
    b: Attribute | None

    @property
    def attribute(self) -> Attribute:
        either = self.a or self.b
        assert either is not None
        return either


def in_training(modes: dict[str, bool]) -> bool:
    """A model's `eval()` never reaches a module in a plain list or dict, so that one's mode says nothing."""
    return any(mode for path, mode in modes.items() if "[" not in path or "" not in modes)


Sort = Literal[
    "weights", "optimizer", "scheduler", "scaler", "generator", "data", "stateful", "tensors", "value"
]


@dataclass(frozen=True, eq=False)
class Part:
    sort: Sort
    read: Callable[[], Tree]
    """A copy of its values as they are now."""
    take_from: Callable[[Any], object]
    """Make it like the `handle` of the same part of another run."""
    handle: Any

    @property
    def is_result(self) -> bool:
        """A user would keep it, so it must come out the same even if no loss shows it yet."""
        return self.sort not in ("generator", "data", "value")
