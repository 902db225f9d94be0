"""Inputs and attributes by value: containers, numbers, text and arrays. Both processes use this file."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np

from .framework import Framework
from .values import LeafCopier


class Unsent:
    """Stands for an object that has no meaning outside the process that made it."""

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name


def packed(
    framework: Framework, value: Any, unsent: list[str], copier: LeafCopier | None = None
) -> list[Any]:
    """The names of the types that had to stay behind are added to `unsent`."""
    read = (copier or LeafCopier(framework)).leaf

    def pack(item: Any, parents: tuple[int, ...]) -> list[Any]:
        inner = (*parents, id(item))
        if type(item) in (type(None), bool, int, float, str):
            return ["plain", item]
        if isinstance(item, Mapping) and id(item) not in parents:
            return ["dict", [[pack(k, inner), pack(v, inner)] for k, v in item.items()]]
        if isinstance(item, (list, tuple)) and id(item) not in parents:
            items = [pack(part, inner) for part in item]
            fields = getattr(item, "_fields", None)
            if fields:
                return ["named", items, type(item).__name__, list(fields)]
            return ["list" if isinstance(item, list) else "tuple", items]
        leaf = read(item) if hasattr(type(item), "shape") else None
        if leaf is not None and leaf[0] == "array":
            kind = "scalar" if isinstance(item, np.generic) else "array"
            is_tensor = isinstance(item, framework.tensor_type)
            return ["tensor", leaf[1], leaf[2]] if is_tensor else [kind, leaf[1]]
        unsent.append(item.type_name if isinstance(item, Unsent) else type(item).__name__)
        return ["unsent", unsent[-1]]

    return pack(value, ())


def unpacked(framework: Framework, parcel: list[Any], device: str = "cpu") -> Any:
    made: dict[int, Any] = {}

    def unpack(part: list[Any], device: str) -> Any:
        kind, content, *rest = part
        if kind == "dict":
            return {unpack(key, device): unpack(value, device) for key, value in content}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(unpack(item, device) for item in content)
        if kind == "named":
            own = framework.named_tuple(rest[0])
            if own is not None:  # it knows which of its parts stay on the CPU
                return own(*(unpack(item, "cpu") for item in content)).to(device)
            make: Any = namedtuple
            return make("Named", rest[1], rename=True)(*(unpack(item, device) for item in content))
        if kind == "tensor":
            if id(content) not in made:
                made[id(content)] = framework.tensor(content, rest[0], device)
            return made[id(content)]
        return content[()] if kind == "scalar" else Unsent(content) if kind == "unsent" else content

    return unpack(parcel, device)
