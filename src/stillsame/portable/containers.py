"""Remembers what a container holds. Each function gives a step that puts that back, if it has changed."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any


def remember_dict(value: dict[Any, Any]) -> Callable[[], bool]:
    keys, items = list(value.keys()), list(value.values())

    def put_back() -> bool:
        if _identical(value.keys(), keys) and _identical(value.values(), items):
            return False
        # The base class does it, since a subclass may refuse `clear` or count in `update`.
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        base.clear(value)
        for key, item in zip(keys, items):
            base.__setitem__(value, key, item)
        return True

    return put_back


def remember_items(value: list[Any] | set[Any] | deque[Any]) -> Callable[[], bool]:
    items = list(value)

    def put_back() -> bool:
        if _identical(value, items):
            return False
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items)
        return True

    return put_back


def remember_array(array: Any) -> Callable[[], bool]:
    kept = array.copy()

    def put_back() -> bool:
        changed: bool = array.tobytes() != kept.tobytes()
        if changed:
            array[...] = kept
        return changed

    return put_back


def _identical(now: Iterable[Any], before: list[Any]) -> bool:
    now = list(now)
    return len(now) == len(before) and all(map(operator.is_, now, before))
