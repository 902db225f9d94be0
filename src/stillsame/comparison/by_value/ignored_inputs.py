"""An export that computes as if one of its inputs of flags, such as a mask, were constant."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from stillsame.comparison.fault import Fault
from stillsame.comparison.side import Side
from stillsame.core.capabilities import BindsInputs
from stillsame.core.run import INPUT, Run
from stillsame.core.values import Array


def as_ignored_input(
    found: list[Fault], side: Side, export: Run, agrees: Callable[[Side], bool]
) -> list[Fault]:
    """One fault for the input, if that explains all of `found`. `agrees`: it gives the export's outputs."""
    kinds = [fault.explanation[0] for fault in found if fault.explanation]
    if not isinstance(side.runner, BindsInputs) or {"computation", "baked-branch"}.isdisjoint(kinds):
        return found
    for name, flags, value in _constant_inputs(side):
        if agrees(side.given({name: Array(np.full_like(flags.data, value), flags.dtype)})):
            # Tracing drops an input with the branch that uses it.
            baked = kinds[0] == "baked-branch" and not _reads(export, flags)
            explanation = (
                "baked-branch" if baked else "ignored-input",
                f"{{theirs}} ignores the input {name}, and computes as if it were all {value}",
                f"Pass {name} on to the model in the code that exports it. If the model skips it when it is "
                f"all {value}, export with an example in which it is not.",
            )
            where, call, named = found[0].where, found[0].call, found[0].side
            return [Fault("port", where, call, side=named, explanation=explanation, confirmed=True)]
    return found


def _constant_inputs(side: Side) -> Iterator[tuple[str, Array, int]]:
    for name, leaf in side.native.root.inputs.items():
        if isinstance(leaf, Array) and not leaf.inexact and np.array_equal(np.unique(leaf.data), [0, 1]):
            yield from ((name, leaf, value) for value in (1, 0))


def _reads(run: Run, flags: Array) -> bool:
    operands = (run.operators[parent] for operator in run.operators for parent in operator.parents)
    return any(x.key.name == INPUT and x.value and np.array_equal(x.value.data, flags.data) for x in operands)
