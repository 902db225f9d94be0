"""The other side adds a bias with another factor, as a merge that forgets to scale it does, or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Rename, Slip
from stillsame.comparison.by_value.twins import common_parent
from stillsame.comparison.clues.constants import behind_offsets, tensors_in
from stillsame.comparison.clues.relate import relation_between
from stillsame.comparison.clues.scales import line_in_words
from stillsame.core.run import Operand, Operator
from stillsame.core.runner import Edits, Seen
from stillsame.core.values import Array

_FIX = (
    "Give the bias one factor on both sides. In a merge or a conversion, scale it as the weights are scaled."
)
_PASSING_ON = ("add", "add_", "_to_copy")


def slips(region: Region) -> Iterator[Slip]:
    if region.rejoin is None:
        return
    end, theirs = region.rejoin
    ours = region.graph.values(end)
    relation = relation_between(ours, theirs, region.pool.padding.keep(Array(ours, "")))
    if relation is None or relation.offsets is None:
        return
    stretch = {index: operator for index, operator in region.operators() if index <= end}
    tensors = tensors_in(region.model_state(), {operator.key.path for operator in stretch.values()})
    for path, more in behind_offsets(relation, tensors):
        module = region.model_state().attributes[path].module
        where = common_parent([module, region.graph.operators[end].key.path])
        name = path.removeprefix(f"{where}.")
        factor = _own_factor(stretch, end, module, tensors[path].size) if path.endswith("bias") else None
        kind, fix, evidence = "bias-factor", _FIX, {}
        if factor is None:
            message = f"the result in {{theirs}} is that of {{ours}} plus {line_in_words(more, 0, name)}"
        elif np.isclose(factor, -more):
            kind, message = "lost-bias", f"{{ours}} adds {name}, and {{theirs}} does not"
            fix = "Add the bias in {theirs}: look for bias=False, or for a key that was left out."
        else:
            message = f"{{ours}} multiplies {name} by {factor:.6g}, and {{theirs}} by {factor + more:.6g}"
            evidence = {"ours": factor, "theirs": factor + more}
        edits = partial(_adding, region, end, path, more, relation.facts["axes"][0])
        yield Slip(kind, message, fix, end, edits, where, evidence)


def _adding(region: Region, end: int, path: str, times: float, axis: int, rename: Rename) -> Edits:
    """Each block has a bias of its own."""
    held = region.model_state().attributes.get(rename(path))
    bias = held and held.read(None).get("")

    def result(seen: Seen) -> Values:
        if not isinstance(bias, Array) or seen.value.shape[axis : axis + 1] != (bias.data.size,):
            return seen.value
        along = bias.data.astype(np.float64).reshape(-1, *[1] * (seen.value.ndim - axis - 1))
        return np.asarray(seen.value + times * along, dtype=seen.value.dtype)

    return region.new_result(end, result)(rename)


def _own_factor(stretch: dict[int, Operator], end: int, module: str, size: int) -> float | None:
    """With which the bias reaches the end, if only sums and constant factors lie on the way."""
    adders = [
        index
        for index, operator in stretch.items()
        if operator.key.path == module and Operand(None, (size,)) in operator.arguments.values()
    ]
    if len(adders) != 1:
        return None
    factors = {adders[0]: 1.0}
    for index, operator in sorted(stretch.items()):
        if not (given := [factors[parent] for parent in operator.parents if parent in factors]):
            continue
        other, name = operator.arguments.get("other"), operator.key.name
        if name in ("mul", "mul_") and isinstance(other, int | float):
            factors[index] = given[0] * other
        elif operator.view or (name in _PASSING_ON and operator.arguments.get("alpha", 1) == 1):
            factors[index] = sum(given)
        else:
            return None
    return factors.get(end)
