"""One batch in each of two traces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from stillsame.core.values import unit_roundoff
from stillsame.traces.model import Batch, StoredAttribute, Trace, Value


@dataclass(frozen=True)
class Recorded:
    name: str
    trace: Trace
    batch: Batch

    @cached_property
    def dtype(self) -> str:
        """That of its weights, or for a function that of its results."""
        made = (value.dtype for value in self._outputs if value.inexact)
        return self.trace.dtype or next(made, "float32")

    @property
    def unit(self) -> float:
        """One rounding, in the narrowest dtype that its values pass through."""
        return max(map(unit_roundoff, (self.dtype, *self.batch.narrow_casts)))

    @property
    def has_float64(self) -> bool:
        return self.batch.no_float64 is None and all(value.readings[0].float64 for value in self._outputs)

    @property
    def _outputs(self) -> Iterator[Value]:
        return (leaf for leaf in self.batch.outputs.values() if isinstance(leaf, Value))

    @cached_property
    def held_by(self) -> dict[str, dict[str, StoredAttribute]]:
        """By called module: its attributes and those of the modules in it that are only read, not called."""
        called = {layer.key.path for layer in self.batch.layers}
        held: dict[str, dict[str, StoredAttribute]] = defaultdict(dict)
        for attribute in self.trace.attributes:
            owner = attribute.module
            while owner and owner not in called:
                owner = owner.rpartition(".")[0]
            held[owner][attribute.path.removeprefix(owner).lstrip(".")] = attribute
        return held


@dataclass(frozen=True)
class Pair:
    a: Recorded
    b: Recorded
    rearranged: bool
    """They were given the same inputs in different layouts."""

    @property
    def sides(self) -> tuple[Recorded, Recorded]:
        return self.a, self.b

    @property
    def other_framework(self) -> bool:
        return self.a.trace.environment.get("framework") != self.b.trace.environment.get("framework")

    @property
    def ported(self) -> bool:
        return self.rearranged or self.other_framework
