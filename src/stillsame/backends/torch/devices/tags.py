"""Which device each tensor is supposed to be on, and the module, attribute and line that it comes from."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.private import SIMULATION, memory_of
from stillsame.backends.torch.run import sources
from stillsame.backends.torch.state.attributes import layer_type, take_model_state
from stillsame.core.structure import Nature, Origin
from stillsame.core.values import join


@dataclass(frozen=True)
class Tag:
    on_device: bool = False
    origins: tuple[Origin, ...] = ()
    """For a CPU tensor, what it was computed from."""


ON_DEVICE = Tag(on_device=True)
# For a tensor that the model cannot be blamed for: it fits with either device.
ANYWHERE = Tag()


def key_of(tensor: torch.Tensor) -> int:
    return _identity(tensor)[0]


def _identity(tensor: torch.Tensor) -> tuple[int, object]:
    return memory_of(tensor) or (id(tensor), tensor)


class Tags:
    """Tags go with memory, so that views, `.data` and `nn.Parameter(...)` need no rule of their own."""

    def __init__(self, start: Tags | None = None) -> None:
        SIMULATION.require()
        self._tags: dict[int, tuple[Tag, object]] = dict(start._tags) if start else {}

    def get(self, tensor: torch.Tensor) -> Tag | None:
        found = self._tags.get(key_of(tensor))
        return found[0] if found else None

    def set(self, tensor: torch.Tensor, tag: Tag) -> None:
        key, handle = _identity(tensor)
        self._tags[key] = (tag, handle)


def tensors_in(value: object) -> list[torch.Tensor]:
    """Operands are flat but for lists; this runs for every function, so it is kept small."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


class OriginFinder:
    """Reads the stack, since hooks would miss a module whose `forward` is called directly."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._running = {id(module): (path, layer_type(module)) for path, module in modules.items()}

    def origin(self, nature: Nature) -> Origin | None:
        """None if none of the model's code is running."""
        frames = _frames_in(self._running)
        if not frames:
            return None
        where, kind = self._running[id(frames[0].f_locals["self"])]
        source = sources.call_site(frames[-1].f_back or frames[-1])
        # One line may both make a tensor and send another to the CPU; one edit mends both.
        side = "on the CPU" if nature in ("made", "sent") else nature
        return Origin(nature, where, kind, source, f"{side} {source or where}")


def _frames_in(modules: dict[int, tuple[str, str]]) -> list[FrameType]:
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1] and id(frame.f_locals.get("self")) in modules:
            found.append(frame)
            if frame.f_back is not None and frame.f_back.f_globals.get("__package__") == sources.__package__:
                break  # further out is the caller of the check, which may be a method of the model
        frame = frame.f_back
    return found


def held_tensors(modules: dict[str, nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, attribute in take_model_state(modules).attributes.items():
        for tensor in nested.tensors(attribute.handle).values():
            yield path, tensor


def left_behind(path: str, modules: dict[str, nn.Module]) -> Origin:
    """A module in a plain list is left behind because of the list, so its holder is the one at fault."""
    head = path.partition("[")[0]
    holder = max((name for name in modules if not name or head.startswith(f"{name}.")), key=len)
    attribute = head.removeprefix(holder).lstrip(".").partition(".")[0]
    kind = layer_type(modules[holder])
    return Origin("left", path, kind, None, join(kind, attribute))


def assignment(origin: Origin, modules: dict[str, nn.Module]) -> str | None:
    """The line that gave a left-behind attribute its value, where the class shows one."""
    kind, _, attribute = origin.group.partition(".")
    holder = next(module for module in modules.values() if layer_type(module) == kind)
    pattern = re.compile(rf"\bself\.{re.escape(attribute)}\b[^=(]*=(?!=|\s*None\b)")
    for base in type(holder).__mro__:
        if base.__module__.partition(".")[0] == "torch":
            continue
        for method in filter(inspect.isfunction, vars(base).values()):
            method = inspect.unwrap(method)
            try:
                lines, first = inspect.getsourcelines(method)
            except OSError:  # typed at a prompt
                continue
            for number, line in enumerate(lines, first):
                if pattern.search(line):
                    return f"{Path(method.__code__.co_filename).name}:{number}"
    return None
