"""Operators that choose, such as argmax and comparisons, which one rounding can flip."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stillsame.backends.torch.arrays import is_inexact, view_of
from stillsame.core import spill
from stillsame.core.gap import measure
from stillsame.core.parts import worst_slice
from stillsame.core.run import Choice
from stillsame.core.runner import Plan
from stillsame.core.values import Array

_SELECTIONS = frozenset(
    {"argmax", "argmin", "topk", "sort", "kthvalue", "median", "max", "min", "bucketize", "searchsorted"}
    | {"gt", "ge", "lt", "le", "eq", "ne", "multinomial"}
)
_STEPS = frozenset({"round", "floor", "ceil", "trunc", "sign"})
# Near-ties are rare. Where more flip, the operand must have kept the digits that tell its values apart.
_FEW_FLIPS, _SMALL_SHARE = 2, 0.25

_Arguments = tuple[Any, ...]


class Choices:
    def __init__(self, plan: Plan) -> None:
        self.fingerprints: list[int] = []
        self.kept: list[Choice] = []
        self.margin = 0.0 if plan.pinned else None
        self._keep, self._pinned = plan.keep_choices, plan.pinned

    def run(
        self, name: str, operator: Callable[[_Arguments], Any], args: _Arguments, made: Callable[[Any], None]
    ) -> Any:
        """`made` is told of the operands that are put in, which are no constants of the model."""
        kind = name.rstrip("_")
        floats = [arg for arg in args if isinstance(arg, torch.Tensor) and is_inexact(arg.dtype)]
        if not floats or not (kind in _SELECTIONS or kind in _STEPS):
            return operator(args)
        operands = tuple(map(_copy, floats)) if self._keep or self._pinned else ()
        result = operator(args)
        chosen = _chosen(result, whole=kind in _STEPS or kind != name)
        if not chosen.size:
            return result
        number = len(self.fingerprints)
        self.fingerprints.append(hash(chosen.tobytes()))
        if self._keep:
            self.kept.append(Choice(self.fingerprints[-1], operands))
        pin = self._pinned[number : number + 1]
        if self.margin is None or (pin and pin[0].fingerprint == self.fingerprints[-1]):
            return result
        theirs = pin[0].operands if pin else ()
        if kind == "multinomial" or [x.data.shape for x in operands] != [x.data.shape for x in theirs]:
            self.margin = math.inf  # the runs have gone different ways, or a second draw would differ anyway
            return result
        put_in = {
            id(t): torch.tensor(x.data, dtype=t.dtype, device=t.device)
            for t, x in zip(floats, theirs, strict=True)
        }
        made(list(put_in.values()))
        if kind != name:  # it works in place
            put_in[id(args[0])] = args[0].copy_(put_in[id(args[0])])
        result = operator(tuple(put_in.get(id(arg), arg) for arg in args))
        flips = int((chosen != _chosen(result, whole=kind in _STEPS or kind != name)).sum())
        many = flips > max(_FEW_FLIPS, _SMALL_SHARE * chosen.size)
        self.margin = max(
            self.margin, *(_error(x, y, many=many) for x, y in zip(operands, theirs, strict=True))
        )
        return result


def _copy(tensor: torch.Tensor) -> Array:
    leaf = view_of(tensor)
    return Array(spill.kept(leaf.data), leaf.dtype) if isinstance(leaf, Array) else Array(np.zeros(0), "")


def _chosen(result: Any, *, whole: bool) -> NDArray[np.float64]:
    tensors = result if isinstance(result, tuple) else (result,)
    leaves = (view_of(tensor) for tensor in tensors if whole or not is_inexact(tensor.dtype))
    arrays = [leaf.data.astype(np.float64).ravel() + 0.0 for leaf in leaves if isinstance(leaf, Array)]
    return np.concatenate(arrays) if arrays else np.zeros(0)


def _error(exact: Array, rounded: Array, *, many: bool) -> float:
    gap = measure(exact, rounded)
    error = max(gap.relative, worst_slice(exact, rounded))
    if many and gap and (finite := exact.data[np.abs(exact.data) <= gap.scale]).size > 1:
        spread = float(np.std(finite)) * math.sqrt(finite.size)
        return max(error, gap.distance / spread if spread else math.inf)
    return error
