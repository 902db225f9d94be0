"""One batch in each of two traces, which must have been made from the same inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from stillsame.core.values import Array, Leaf, unit_roundoff
from stillsame.errors import UsageError
from stillsame.traces.model import Batch, StoredAttribute, Trace, Value
from stillsame.wording import listing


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


class OtherInputs(UsageError):
    """The traces were made from different inputs."""


def require_same_inputs(a: Recorded, b: Recorded) -> tuple[bool, list[str]]:
    """Returns whether their layouts differ, and notes. Ports rename arguments, so those go by value."""

    def refuse(why: str) -> NoReturn:
        raise OtherInputs(
            f"The traces are not comparable, as they were made from different inputs: {why}. {_remedy(a, b)}"
        )

    ours, theirs = a.batch.inputs, b.batch.inputs
    spare = {path: leaf for path, leaf in theirs.items() if path not in ours}
    rearranged, lone = False, []
    for path, leaf in ours.items():
        candidates = {path: theirs[path]} if path in theirs else spare
        fits = ((other, moved) for moved in (False, True) for other in candidates)
        found = next((fit for fit in fits if _same(leaf, theirs[fit[0]], moved=fit[1])), None)
        if found is not None:
            spare.pop(found[0], None)
            rearranged |= found[1]
        elif path in theirs:
            other = theirs[path]
            both = f"is {leaf} in {a.name} and {other} in {b.name}"
            refuse(f"{path} {'holds different values' if _look_alike(leaf, other) else both}")
        else:
            lone.append((a.name, path, leaf))
    lone += [(b.name, path, leaf) for path, leaf in spare.items()]
    for name, path, leaf in lone:
        if (isinstance(leaf, Array) and leaf.data.ndim) or len({side for side, _, _ in lone}) > 1:
            refuse(f"only {name} was given the values of {path} ({leaf})")
    options = listing(f"{path}={leaf}" for _, path, leaf in lone)
    notes = [f"Only {lone[0][0]} was given {options}."] if lone else []
    return rearranged, notes + ["The inputs are equal but for the order of their axes."] * rearranged


def _remedy(a: Recorded, b: Recorded) -> str:
    if not any("input_ids" in side.batch.inputs for side in (a, b)):
        return f"Record the second on the inputs of the first, with --inputs {a.name}."
    if all(side.trace.stages and side.trace.stages.describe("tokenizer") for side in (a, b)):
        return "Record both on the same texts."
    # To replay the ids of the first would hide a tokenizer that has changed.
    return (
        "If the text was the same, the tokenizers differ. Record both from that text, as in "
        "stillsame record hf:NAME --inputs prompts.txt, and diff will show how."
    )


def channel_orders(axes: int) -> list[tuple[int, ...]]:
    """Channels moved from first to last, and from last to first."""
    return [(0, *range(2, axes), 1), (0, axes - 1, *range(1, axes - 1))] if axes > 2 else []


def _look_alike(a: Leaf, b: Leaf) -> bool:
    return isinstance(a, Array) and isinstance(b, Array) and a.data.ndim > 0 and a.data.shape == b.data.shape


def _same(a: Leaf, b: Leaf, *, moved: bool) -> bool:
    if not (isinstance(a, Array) and isinstance(b, Array)):
        return a == b
    cast = a.inexact and b.inexact and a.dtype != b.dtype
    unit = max(unit_roundoff(a.dtype), unit_roundoff(b.dtype)) if cast else 0.0
    smallest = (
        float(np.finfo(np.float16).smallest_subnormal) if cast and "float16" in (a.dtype, b.dtype) else 0
    )
    for x in _rearranged(a.data, b.data.shape) if moved else [a.data]:
        if x.shape == b.data.shape and (
            np.allclose(_widened(x), _widened(b.data), rtol=2 * unit, atol=smallest, equal_nan=True)
            if cast
            else np.array_equal(x, b.data, equal_nan=True)
        ):
            return True
    return False


def _widened(data: NDArray[Any]) -> NDArray[Any]:
    return data.astype(np.result_type(data, np.float64))


def _rearranged(data: NDArray[Any], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    yield from map(data.transpose, channel_orders(data.ndim))
    if data.ndim > 1 and data.shape != shape:  # time before batch
        yield data.swapaxes(0, 1)
