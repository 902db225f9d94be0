"""What comes before numbers: the structure and the dtypes of two models' outputs."""

from __future__ import annotations

import numpy as np

from stillsame.comparison.fault import Fault
from stillsame.comparison.side import Side
from stillsame.core.alignment import CallPair, align_by_name
from stillsame.core.runner import Plan
from stillsame.core.values import Array, Label, Opaque, Tree, output_name, paired_paths
from stillsame.wording import listing


def structure_fault(a: Tree, b: Tree) -> Fault | None:
    if a.keys() == b.keys():
        return None
    only_a, only_b = ([output_name(path) for path in x if path not in y] for x, y in ((a, b), (b, a)))
    return Fault("structure", "", evidence={"only_in_a": only_a, "only_in_b": only_b})


def after_export(a: Tree, b: Tree) -> tuple[Fault | None, list[str]]:
    """Exporters rename and drop outputs, so spare ones are listed. Spare ones on both sides are a fault."""
    pairs = dict(paired_paths(a, b))
    unpaired = [
        {path: leaf for path, leaf in tree.items() if path not in paired and isinstance(leaf, Array)}
        for tree, paired in ((a, pairs.keys()), (b, pairs.values()))
    ]
    if all(unpaired):
        names = [[f"{output_name(path)} ({leaf})" for path, leaf in tree.items()] for tree in unpaired]
        return Fault("structure", "", evidence={"only_in_a": names[0], "only_in_b": names[1]}), []
    rest = listing(map(output_name, [*unpaired[0], *unpaired[1]]), limit=3)
    return None, [f"Only one side returns {rest}, which went uncompared."] if rest else []


def dtype_fault(a: Side, b: Side, *, cast: bool) -> Fault | None:
    """`cast`: the models' own dtypes differ, so their floats are expected to."""
    mismatch = _dtype_mismatch(a.native.outputs, b.native.outputs, cast)
    if mismatch is None:
        return None
    path, dtype_a, dtype_b = mismatch

    def shows_it(x: Tree | None, y: Tree | None) -> bool:
        found = _dtype_mismatch(x or {}, y or {}, cast)
        return found is not None and found[1:] == (dtype_a, dtype_b)

    def maker(pair: CallPair) -> CallPair:
        makers = (c for c in pair.children if shows_it(c.a.outputs, c.b.outputs))
        child = next((c for c in makers if not shows_it(c.a.inputs, c.b.inputs)), None)
        return pair if child is None else maker(child)

    call = maker(align_by_name(a.baseline(Plan(), layers=True), b.baseline(Plan(), layers=True)))
    return Fault(
        "dtype", call.a.key.path, call, evidence={"output": output_name(path), "a": dtype_a, "b": dtype_b}
    )


def _dtype_mismatch(a: Tree, b: Tree, cast: bool) -> tuple[str, str, str] | None:
    for path_a, path_b in paired_paths(a, b):
        x, y = a[path_a], b[path_b]
        if not (isinstance(x, Array) and isinstance(y, Array)) or (cast and x.inexact and y.inexact):
            continue
        if x.dtype != y.dtype:
            return path_a, x.dtype, y.dtype
    return None


def left_unjudged(a: Tree, b: Tree) -> str | None:
    """Why equal outputs would not show that the models are the same."""
    opaque = {path: leaf for tree in (a, b) for path, leaf in tree.items() if isinstance(leaf, Opaque)}
    if opaque:
        things = listing(f"{output_name(path)} is {leaf}" for path, leaf in opaque.items())
        return f"{things}, which cannot be compared; return tensors instead"
    leaves = [a[path] for path, _ in paired_paths(a, b)]
    if any(
        isinstance(leaf, Label) or (isinstance(leaf, Array) and np.isfinite(leaf.data).any())
        for leaf in leaves
    ):
        return None
    if any(isinstance(leaf, Array) and leaf.data.size for leaf in leaves):
        return "every output value is NaN or infinite, which would hide any difference"
    return "the models return no values that could be compared"
