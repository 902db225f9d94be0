"""A side whose recorded values are cut down to the part that another side also computes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from stillsame.comparison.side import Side
from stillsame.core.capabilities import with_seed
from stillsame.core.run import Call, CallKey, Run
from stillsame.core.runner import NATIVE, Plan
from stillsame.core.values import Array, Tree

Cut = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any] | None]
"""From a whole array and the smaller side's: the matching part of the whole, if one can be told."""


def cut_sides(whole: Side, part: Side, cut: Cut, outputs: Collection[str]) -> tuple[Side, Side]:
    """Both sides with only the named outputs, and the larger with each array cut to the smaller's."""
    return _CutSide(whole, outputs, cut, part), _CutSide(part, outputs)


class _CutSide(Side):
    def __init__(
        self, side: Side, outputs: Collection[str], cut: Cut | None = None, like: Side | None = None
    ) -> None:
        super().__init__(with_seed(side.runner, 0), side.inputs)
        self._side, self._outputs, self._cut, self._like = side, outputs, cut, like

    def run(self, plan: Plan) -> Run:
        run = self._side.native if plan == NATIVE else super().run(plan)
        root = run.root
        if self._like is not None:
            like = self._like.baseline(NATIVE, layers=True) if plan.layers else self._like.native
            root = self._cut_call(root, like.calls())
        if root.outputs is not None:
            root = replace(root, outputs={p: leaf for p, leaf in root.outputs.items() if p in self._outputs})
        return replace(run, root=root)

    def _cut_call(self, call: Call, likes: dict[CallKey, Call]) -> Call:
        like = likes.get(call.key, call)
        return replace(
            call,
            inputs=self._cut_tree(call.inputs, like.inputs),
            outputs=call.outputs and self._cut_tree(call.outputs, like.outputs or {}),
            children=[self._cut_call(child, likes) for child in call.children],
        )

    def _cut_tree(self, tree: Tree, like: Tree) -> Tree:
        assert self._cut is not None
        kept: Tree = {}
        for path, leaf in tree.items():
            other = like.get(path)
            if not (isinstance(leaf, Array) and isinstance(other, Array)):
                continue
            if leaf.data.shape == other.data.shape:
                kept[path] = leaf
            elif (data := self._cut(leaf.data, other.data)) is not None:
                kept[path] = Array(data, leaf.dtype)
        return kept
