"""Puts the two values of a differing attribute into words."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.clues.relate import relation_between
from stillsame.comparison.clues.words import Clues
from stillsame.comparison.fault import Fault
from stillsame.core.gap import measure, worst_element
from stillsame.core.state import Attribute, AttributePair
from stillsame.core.values import NARROW_DTYPES, Array, Leaf, Tree, same_leaf
from stillsame.wording import count, scientific

_MOST_SHOWN = 6
_LONGEST = 80


def both_values(pair: AttributePair, labels: SideLabels) -> tuple[str, dict[str, Any]]:
    """A phrase such as 'is 1e-05 in a and 1e-06 in b', and the same as evidence."""
    trees = [attribute.read(None) if attribute else {} for attribute in (pair.a, pair.b)]
    for path, x in trees[0].items():
        y = trees[1].get(path)
        alike = isinstance(x, Array) and isinstance(y, Array) and x.data.shape == y.data.shape
        if alike and x.data.size > 1 and not same_leaf(x, y):  # type: ignore[union-attr, arg-type]
            return _two_tensors(x, y, labels)  # type: ignore[arg-type]
    if len(trees[0]) > 1 and trees[0].keys() == trees[1].keys() and pair.attribute.role == "setting":
        changed = [path for path, leaf in trees[0].items() if not same_leaf(leaf, trees[1][path])]
        if len(changed) == 1 and not changed[0].startswith("["):  # one entry of a dict
            a, b = (_leaf_text(tree[changed[0]]) for tree in trees)
            return f"has {changed[0]} = {a} in {labels.a} and {b} in {labels.b}", {"a": a, "b": b}
    a, b = _shown(pair.a, trees[0]), _shown(pair.b, trees[1])
    return f"is {a} in {labels.a} and {b} in {labels.b}", {"a": _plain(trees[0], a), "b": _plain(trees[1], b)}


def attributes_behind(fault: Fault, kind_of: Callable[[AttributePair], str] | None = None) -> dict[str, Any]:
    """Evidence that `accept` must cover too, since a finding's places name one attribute a layer.

    `kind_of` gives the kind that each would have alone, where they need not all have one.
    """
    if len(fault.attributes) < 2:
        return {}
    evidence: dict[str, Any] = {"attributes": [pair.attribute.path for pair in fault.attributes]}
    kinds = {pair.attribute.path: kind_of(pair) for pair in fault.attributes} if kind_of else {}
    first = next(iter(kinds.values()), None)
    if others := {path: kind for path, kind in kinds.items() if kind != first}:
        evidence["other_kinds"] = others
    return evidence


def _two_tensors(x: Array, y: Array, labels: SideLabels) -> tuple[str, dict[str, Any]]:
    index, a, b, differing = worst_element(x, y)
    gap = measure(x, y).relative
    size = f" (relative gap {scientific(gap)})" if math.isfinite(gap) else ""
    dtypes = f"; it is {x.dtype} against {y.dtype}" if x.dtype != y.dtype else ""
    for name, rounded in NARROW_DTYPES.items() if x.data.dtype == y.data.dtype == np.float32 else ():
        for exact, other, side in ((x, y, labels.b), (y, x, labels.a)):
            if not dtypes and np.array_equal(rounded(exact.data), other.data):
                dtypes = f"; {side} holds the same values rounded to {name}"
    phrase = (
        f"differs in {differing:,} of {count(x.data.size, 'value')}{size}, "
        f"most at {index}: {a!s} in {labels.a} and {b!s} in {labels.b}{dtypes}"
    )
    evidence = {"index": index, "a": _number(a), "b": _number(b)}
    if not dtypes and x.inexact and (relation := relation_between(x.data, y.data, of_weights=True)):
        words, _, facts = Clues("the one", relation).told((labels.a, labels.b))
        return f"{phrase}; {words}", evidence | facts
    return phrase, evidence


def _shown(attribute: Attribute | None, tree: Tree) -> str:
    if attribute is None or not tree:
        return "absent" if attribute is None else "empty"
    text = ", ".join(map(_leaf_text, list(tree.values())[:_MOST_SHOWN])) + ", ..." * (len(tree) > _MOST_SHOWN)
    text = text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
    return text if list(tree) == [""] or attribute.role == "method" else f"[{text}]"


def _leaf_text(leaf: Leaf) -> str:
    return str(leaf.data.flat[0]) if isinstance(leaf, Array) and leaf.data.size == 1 else str(leaf)


def _plain(tree: Tree, shown: str) -> Any:
    leaf = tree.get("")
    return _number(leaf.data.flat[0]) if isinstance(leaf, Array) and leaf.data.size == 1 else shown


def _number(value: Any) -> Any:
    plain = value.item()
    return str(plain) if isinstance(plain, complex) else plain
