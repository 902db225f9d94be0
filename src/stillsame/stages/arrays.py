"""Answers that hold arrays, each as a few sums with the rounding that was measured on it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from stillsame.stages.source import Answer
from stillsame.wording import scientific

# Two ways to write one formula lie a few roundings apart. One step of an 8-bit pixel is 65,000 of them.
_ROUNDINGS = 16


def _distance(a: dict[str, Any], b: dict[str, Any]) -> float:
    return math.dist(a["sketch"], b["sketch"]) if a["shape"] == b["shape"] else math.inf


def _changed(a: Answer, b: Answer) -> Iterator[str]:
    for name in {**a, **b}:
        x, y = a.get(name), b.get(name)
        if not (isinstance(x, dict) and isinstance(y, dict) and "sketch" in x and "sketch" in y):
            yield from [name] * (x != y)
        elif _distance(x, y) > _ROUNDINGS * max(x["rounding"], y["rounding"]):
            yield name


def within_rounding(a: Answer, b: Answer) -> bool:
    return not any(_changed(a, b))


def shown(a: Answer, b: Answer, names: tuple[str, str]) -> tuple[list[list[str]], dict[str, Any]]:
    """The first array that differs, as lines of an example, and its gap as evidence."""
    name = next(_changed(a, b))
    lines = [[side, _described(answer, name)] for side, answer in zip(names, (a, b), strict=True)]
    if "error" in a or "error" in b or name not in a or name not in b or a[name]["shape"] != b[name]["shape"]:
        return lines, {}
    scale = max(a[name]["norm"], b[name]["norm"])
    return lines, {"gap": _distance(a[name], b[name]) / scale, "output": name}


def _described(answer: Answer, name: str) -> str:
    if "error" in answer:
        return f"raises {answer['error']}"
    if name not in answer:
        return f"gives no {name}" if name != "error" else "takes it"
    low, mean, high = (f"{x:.3g}" if abs(x) < 1e4 else scientific(x) for x in answer[name]["range"])
    return f"{name} {answer[name]['shape']}" + (
        f", from {low} to {high} with mean {mean}" if low != high else ""
    )
