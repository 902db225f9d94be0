"""Narrows a search by value to a few candidates, as a mixture of experts has tens of thousands of tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from stillsame.core.tensors import LazyTensor, Values
from stillsame.weights.casts import rounded_alike


class Lookup:
    """The keys of some tensors by a mark, which is a few of each one's values."""

    def __init__(self, tensors: Mapping[str, LazyTensor], mark: Callable[[LazyTensor], Values]) -> None:
        self._tensors, self._mark = dict(tensors), mark
        self._of_each_dtype = {tensor.dtype: tensor for tensor in tensors.values()}
        self._tables: dict[str, dict[Hashable, list[str]]] = {}

    def like(self, tensor: LazyTensor, mark: Values | None = None) -> dict[str, LazyTensor]:
        """Those whose mark equals that of `tensor`, or the given values from it, up to a cast."""
        if tensor.dtype not in self._tables:
            table = self._tables[tensor.dtype] = {}
            for key, own in self._tensors.items():
                table.setdefault(_entry(self._mark(own), own, tensor), []).append(key)
        return {
            key: self._tensors[key]
            for own in self._of_each_dtype.values()
            for key in self._tables[tensor.dtype].get(
                _entry(self._mark(tensor) if mark is None else mark, own, tensor), ()
            )
        }


def _entry(mark: Values, own: LazyTensor, other: LazyTensor) -> Hashable:
    values = rounded_alike(mark, own, other).tolist()
    return own.dtype, *(value if value == value else None for value in values)  # NaN equals no key
