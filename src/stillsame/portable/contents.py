"""What counts of the objects among a model's inputs and outputs, whose attributes may be private."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .nested import extended, join, object_fields, within


def contents(
    value: Any, leaves: Iterable[tuple[str, Any]], is_array: Callable[[Any], bool]
) -> Iterator[tuple[str, Any]]:
    """The `leaves` of `value`, less each object's private bookkeeping. The keys of a mapping all count.

    An image gives its pixels. An object of which nothing would be left is given whole, to be called opaque.
    """
    found = list(leaves)
    private = [path for path, _ in found if "._" in f".{path}"]
    left_out: set[str] = set()
    whole: dict[str, Any] = {}
    for path, item, names in _objects(value, "", private) if private else ():
        inside = [(inner, leaf) for inner, leaf in found if within(inner, path) and leaf is not None]
        hidden = {
            inner
            for inner, leaf in inside
            if not is_array(leaf) and any(within(inner, name) for name in names)
        }
        if _converts(item) or (hidden and len(hidden) == len(inside)):
            hidden = {inner for inner, _ in inside}
            whole[path] = item
        left_out |= hidden
    for path, leaf in found:
        for holder in [holder for holder in whole if within(path, holder)]:
            yield from _as_whole(holder, whole.pop(holder))
        if path not in left_out:
            yield path, leaf


def _objects(value: Any, path: str, private: list[str]) -> Iterator[tuple[str, Any, list[str]]]:
    """Each object on the way to those leaves, with the paths of its private attributes."""
    private = [inner for inner in private if inner != path and within(inner, path)]
    if not private:
        return
    fields: Mapping[Any, Any]
    if isinstance(value, Mapping):
        fields = value
    elif isinstance(value, (list, tuple, deque)):
        fields = dict(enumerate(value))
    else:
        held = object_fields(value) or {}
        fields = {} if _converts(value) else {name: item for name, item in held.items() if name[:1] != "_"}
        yield path, value, [extended(path, name) for name in held if name not in fields]
    for key, item in fields.items():
        yield from _objects(item, extended(path, key), private)


def _converts(item: Any) -> bool:
    """NumPy can read it, as it can an image or a table."""
    return hasattr(type(item), "__array_interface__") or hasattr(type(item), "__array__")


def _as_whole(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(item, "getpalette") and _converts(item):
        yield join(path, "mode"), item.mode
        yield join(path, "pixels"), np.asarray(item.convert("RGBA") if item.mode in ("P", "PA") else item)
        return
    if hasattr(item, "columns") and _converts(item):
        yield join(path, "columns"), repr(list(item.columns))
    yield path, item
