"""The stretch of a model where the two sides part, and what a suspected cause may try there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stillsame.comparison.by_value.graph import Graph
from stillsame.comparison.by_value.pool import Counterpart, ValueIndex, Values
from stillsame.core.run import Operator
from stillsame.core.runner import Edits, Rewrite, Seen
from stillsame.core.state import ModelState

Rename = Callable[[str], str]
"""From a module's path to that of the same layer in another block."""

_WINDOW = 48
_REACH = 200


@dataclass(frozen=True)
class Slip:
    """A guess at what the other side does, as a change to this side that would make them agree."""

    kind: str
    message: str
    """`{ours}` stands for the side that is changed, `{theirs}` for the other."""
    fix: str
    at: int
    """The operator that is changed, or the first of them."""
    edits: Callable[[Rename], Edits]
    where: str | None = None
    """If not that operator's module."""
    evidence: dict[str, Any] = field(default_factory=dict)
    operators: tuple[list[Operator], list[Operator]] | None = None
    """Of a difference with no name: what this side runs there, and what the other does."""
    measured: bool = False
    """It was read off the other side's values, so it cannot be half right."""


@dataclass
class Region:
    graph: Graph
    pool: ValueIndex
    first: int
    """The first operator that works on agreed data and gives something that the other side lacks."""
    lost: list[int]
    other_is_exported: bool
    model_state: Callable[[], ModelState]
    rerun: Callable[[Edits, int], Graph | None]
    """This side with more edits, at least as far as that operator."""
    rejoin: tuple[int, Values] | None = None
    """The first operator where putting in the other side's result mends what follows, with that result."""

    @cached_property
    def window(self) -> list[int]:
        """The lost operators from the first on, as far as the fault can lie."""
        after = [index for index in self.lost if index >= self.first]
        return after[:_WINDOW]

    @property
    def suspects(self) -> list[int]:
        """Those up to the rejoin, then what feeds them from the side, such as masks and position tables."""
        main = [index for index in self.window if self.rejoin is None or index <= self.rejoin[0]]
        main = sorted(self.graph.ancestors(main[-1:]).intersection(main)) if self.rejoin else main
        feeding = self.graph.ancestors(main).intersection(self.lost).difference(main)
        return main + sorted(feeding)[-_WINDOW:]

    def operators(self, *names: str) -> Iterator[tuple[int, Operator]]:
        """The suspects, or those with one of these words in their name."""
        for index in self.suspects:
            operator = self.graph.operators[index]
            if not names or any(name in operator.key.name for name in names):
                yield index, operator

    @cached_property
    def last_agreed(self) -> list[int]:
        """The operators that made the agreed values which the suspects work on."""
        parents = (parent for index in self.suspects for parent in self.graph.operators[index].parents)
        return list(dict.fromkeys(self.graph.producer(p) for p in parents if self.graph.matches(p)))

    @cached_property
    def nearby_there(self) -> range:
        """The other side's operators from the last agreement on."""
        earlier = (self.graph.matches(index) for index in self.graph.ancestors([self.first]))
        start = max((matches[0] for matches in earlier if matches), default=0)
        return range(max(0, start - _WINDOW), min(start + _REACH, len(self.pool.operators)))

    def counterparts(self, index: int) -> list[Counterpart]:
        return self.pool.counterparts(self.graph.values(index), self.nearby_there)

    def is_new_there(self, index: int, values: Values) -> bool:
        """The other side has these values, in place of that operator's, and nothing here matches them."""
        found = self.pool.find(values, self.graph.noise[index])
        return bool(found) and self.graph.matched_there.isdisjoint(found)

    def new_result(self, index: int, result: Callable[[Seen], Values]) -> Callable[[Rename], Edits]:
        return self._rewriting(index, Rewrite(result=result))

    def new_arguments(
        self, index: int, arguments: Callable[[Any], dict[str, Any]]
    ) -> Callable[[Rename], Edits]:
        return self._rewriting(index, Rewrite(arguments=arguments))

    def _rewriting(self, index: int, rewrite: Rewrite) -> Callable[[Rename], Edits]:
        key = self.graph.operators[index].key
        return lambda rename: Edits(rewrites={key._replace(path=rename(key.path)): rewrite})


def same_place(path: str) -> str:
    return path
