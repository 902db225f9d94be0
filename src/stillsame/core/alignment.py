"""Which call in one run answers to which in another."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from stillsame.core.run import Call, Run


@dataclass(frozen=True, eq=False)
class CallPair:
    a: Call
    b: Call
    children: list[CallPair]

    def walk(self) -> Iterator[CallPair]:
        yield self
        for child in self.children:
            yield from child.walk()


def align_by_name(a: Run, b: Run) -> CallPair:
    """Pair calls of one path, in order, within parents that are themselves paired."""
    shared = {call.key.path for call in a.root.walk()} & {call.key.path for call in b.root.walk()}

    def nearest(call: Call) -> Iterator[Call]:
        for child in call.children:
            yield from [child] if child.key.path in shared else nearest(child)

    def pair(call_a: Call, call_b: Call) -> CallPair:
        waiting: dict[str, deque[Call]] = defaultdict(deque)
        for child in nearest(call_b):
            waiting[child.key.path].append(child)
        children = [
            pair(child, waiting[child.key.path].popleft())
            for child in nearest(call_a)
            if waiting[child.key.path]
        ]
        return CallPair(call_a, call_b, children)

    return pair(a.root, b.root)
