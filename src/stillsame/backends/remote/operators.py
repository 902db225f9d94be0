"""Layers as operators, for the search by values. The worker sees module calls and nothing finer.

Each layer's result is one operator, and so is whatever a module's own code hands to its next layer.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stillsame.core.run import INPUT, ROOT, Call, CallKey, Operator, OperatorKey, Run
from stillsame.core.runner import Edits, Plan, Seen
from stillsame.core.state import Attribute, AttributePair, ModelState
from stillsame.core.values import Array, Tree

_OWN_CODE = "inline code"
_FUSED_PARTS = (2, 3)
_EPSILON = re.compile(r"_?(\w+_)?eps(ilon)?")


@dataclass(frozen=True)
class _Place:
    """Where an operator's value can be replaced."""

    call: Call
    """The one that the operator belongs to."""
    fed: CallKey | None
    """The layer that is given the value; None if `call` returns it."""
    path: str


def epsilons_in(model_state: ModelState) -> dict[str, Attribute]:
    """By module: the one setting that the search can fit."""
    attributes = (
        attribute for attribute in model_state.attributes.values() if isinstance(attribute.handle, float)
    )
    return {attribute.module: attribute for attribute in attributes if _EPSILON.fullmatch(attribute.name)}


def run_with_operators(run: Callable[[Plan], Run], plan: Plan, epsilons: Mapping[str, Attribute]) -> Run:
    """A rewritten result depends on those before it, so each one costs a run."""
    rewrites, edits, arguments = plan.edits.rewrites, plan.edits, {}
    for key, rewrite in rewrites.items():
        if rewrite.arguments and (attribute := epsilons.get(key.path)):
            arguments[key.path] = float(
                rewrite.arguments({"eps": attribute.handle}).get("eps", attribute.handle)
            )
            edits |= Edits(
                (
                    AttributePair(
                        Attribute(
                            attribute.module,
                            attribute.name,
                            "setting",
                            False,
                            attribute.read,
                            arguments[key.path],
                        ),
                        attribute,
                    ),
                )
            )
    settings = {**{path: attribute.handle for path, attribute in epsilons.items()}, **arguments}
    done: set[tuple[OperatorKey, int]] = set()
    while True:
        result = run(replace(plan, layers=True, edits=edits))
        if result.root.outputs is not None:
            result.root.outputs.update(edits.swap.get(ROOT, {}))
        log = _Log(result.root, edits, settings)
        due = (
            (operator, place, change)
            for operator, place in log.places.items()
            if operator.key in rewrites and (operator.key, operator.occurrence) not in done
            if (change := rewrites[operator.key].result)
        )
        if result.failure or (first := next(due, None)) is None:
            # Against a side that shows no layers, the other's first layer would always take the blame.
            return replace(result, operators=log.operators if result.root.children else [])
        operator, place, change = first
        assert operator.value is not None
        operand = log.operators[operator.parents[0]].value if operator.parents else None
        new = Array(np.asarray(change(Seen(operator.value.data, operand, place.call))), operator.value.dtype)
        done.add((operator.key, operator.occurrence))
        if place.fed is None:
            edits |= Edits(swap={place.call.key: {**edits.swap.get(place.call.key, {}), place.path: new}})
        else:
            edits |= Edits(feed={place.fed: {**edits.feed.get(place.fed, {}), place.path: new}})


class _Log:
    def __init__(self, root: Call, edits: Edits, epsilons: Mapping[str, object]) -> None:
        self.operators: list[Operator] = []
        self.places: dict[Operator, _Place] = {}
        self._edits, self._epsilons = edits, epsilons
        self._makers: dict[tuple[object, ...], int] = {}
        self._counts: Counter[tuple[CallKey, str]] = Counter()
        self._follow(root, [self._add(root, INPUT, array, []) for array in _arrays(root.inputs).values()])

    def _follow(self, call: Call, at_hand: list[int]) -> list[int]:
        """`at_hand`: what its code could be working on. Which of it does, no layer shows."""
        for child in call.children:
            given = self._found(call, _OWN_CODE, child.inputs, child.key, at_hand)
            at_hand = list(dict.fromkeys([*self._follow(child, list(given)), *given, *at_hand]))
        outputs = {**(call.outputs or {}), **self._edits.swap.get(call.key, {})} if call.outputs else {}
        return self._found(call, _OWN_CODE if call.children else call.layer_type, outputs, None, at_hand)

    def _found(self, call: Call, name: str, tree: Tree, fed: CallKey | None, at_hand: list[int]) -> list[int]:
        found = []
        for path, array in _arrays(tree).items():
            index = self._makers.get(_content(array))
            if index is None:
                index = self._add(call, name, array, at_hand)
                self.places[self.operators[index]] = _Place(call, fed, path)
                if fed is None and not call.children:
                    self._add_parts(call, index, array)
            found.append(index)
        return found

    def _add_parts(self, call: Call, index: int, array: Array) -> None:
        """A fused layer's result is split out of sight, and the other side may have a layer for each part."""
        width = array.data.shape[-1]
        for parts in (n for n in _FUSED_PARTS if array.inexact and width > n and width % n == 0):
            for number, part in enumerate(np.split(array.data, parts, axis=-1)):
                key = OperatorKey(call.key.path, f"part of {parts}", number)
                self.operators.append(
                    Operator(key, Array(part, array.dtype), (index,), {}, call.key.occurrence, True)
                )

    def _add(self, call: Call, name: str, array: Array, at_hand: list[int]) -> int:
        key = OperatorKey(call.key.path, name, self._counts[call.key, name])
        self._counts[call.key, name] += 1
        shown = next((i for i in at_hand if _rearranged(self.operators[i].value, array)), None)
        epsilon = None if call.children else self._epsilons.get(call.key.path)
        parents, arguments = (
            tuple(at_hand) if shown is None else (shown,),
            {"eps": epsilon} if epsilon else {},
        )
        self.operators.append(
            Operator(key, array, parents, arguments, call.key.occurrence, shown is not None)
        )
        self._makers[_content(array)] = len(self.operators) - 1
        return len(self.operators) - 1


def _arrays(tree: Tree) -> dict[str, Array]:
    return {path: leaf for path, leaf in tree.items() if isinstance(leaf, Array) and leaf.data.ndim}


def _content(array: Array) -> tuple[object, ...]:
    data = np.ascontiguousarray(array.data)
    return data.shape, data.dtype, zlib.crc32(data.data), zlib.adler32(data.data)


def _rearranged(source: Array | None, array: Array) -> bool:
    if source is None or source.data.size != array.data.size or not array.data.size:
        return False
    x, y = source.data, array.data
    return bool(x.max() == y.max() and np.array_equal(np.sort(x, axis=None), np.sort(y, axis=None)))
