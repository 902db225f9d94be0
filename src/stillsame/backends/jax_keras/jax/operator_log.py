"""Records each primitive's result, and rewrites primitives where the plan asks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from torch.utils.weak import WeakIdKeyDictionary

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.jax.private import Bind
from stillsame.backends.jax_keras.jax.widening import MOVES, is_float
from stillsame.core.run import INPUT, LARGEST_VALUE, Call, CallKey, Operand, Operator, OperatorKey
from stillsame.core.runner import Inputs, Rewrite, Seen

_COMMUTING = ("add", "mul")


class PrimitiveLog:
    def __init__(
        self, bind: Bind, running: Callable[[], Call], rewrites: Mapping[OperatorKey, Rewrite]
    ) -> None:
        self.operators: list[Operator] = []
        self._bind, self._running, self._rewrites = bind, running, rewrites
        self._places = WeakIdKeyDictionary()
        self._counts: Counter[tuple[CallKey, str]] = Counter()

    def add_inputs(self, inputs: Inputs) -> None:
        arrays = (
            leaf for _, leaf in trees.leaves((inputs.args, inputs.kwargs)) if isinstance(leaf, jax.Array)
        )
        for number, array in enumerate(arrays):
            self._add(Operator(OperatorKey("", INPUT, number), None), array)

    def _place(self, operand: Any) -> int | None:
        place: int | None = self._places.get(operand) if isinstance(operand, jax.Array) else None
        return place

    def __call__(self, primitive: Any, operands: Sequence[Any], parameters: dict[str, Any]) -> Any:
        name, computed = primitive.name, [x for x in operands if self._place(x) is not None]
        if operands and not computed:
            return self._bind(primitive, operands, parameters)
        parents = tuple(self._places[operand] for operand in computed)
        if name == "convert_element_type":
            cast = self._bind(primitive, operands, parameters)
            if cast.dtype == operands[0].dtype:  # a wider run has casts that a native one lacks
                self._places[cast] = parents[0]
                return cast
        call = self._running()
        key, named = self._next_key(call, name), self._named(name, operands)
        rewrite = self._rewrites.get(key, Rewrite())
        if rewrite.arguments:
            new = rewrite.arguments({name: np.asarray(operand) for name, operand in named.items()})
            named = {name: _like(new[name], old) if name in new else old for name, old in named.items()}
        result = self._bind(primitive, list(named.values()), parameters)
        results = list(result) if primitive.multiple_results else [result]
        if rewrite.result and results:
            operand = trees.values_of(computed[0]) if computed else None
            results[0] = _like(
                rewrite.result(Seen(trees.values_of(results[0]).data, operand, call)), results[0]
            )
        arguments = {name: self._described(operand) for name, operand in named.items()}
        is_view = name in MOVES and name != "convert_element_type"
        for number, array in enumerate(results):
            key = self._next_key(call, name) if number else key
            self._add(Operator(key, None, parents, arguments, call.key.occurrence, is_view), array)
        return results if primitive.multiple_results else results[0]

    def _named(self, name: str, operands: Sequence[Any]) -> dict[str, Any]:
        """As torch names them, where the causes look for a constant under `other`."""
        names = ["self", "other", *(f"operand{number}" for number in range(2, len(operands)))]
        if name in _COMMUTING and self._place(operands[0]) is None:
            names.reverse()
        return dict(zip(names, operands, strict=False))

    def _next_key(self, call: Call, name: str) -> OperatorKey:
        self._counts[call.key, name] += 1
        return OperatorKey(call.key.path, name, self._counts[call.key, name] - 1)

    def _add(self, operator: Operator, array: Any) -> None:
        if not isinstance(array, jax.Array):
            return
        if array.size <= LARGEST_VALUE:
            operator.value = trees.values_of(array)
        self._places[array] = len(self.operators)
        self.operators.append(operator)

    def _described(self, operand: Any) -> Any:
        place = self._place(operand)
        if place is None and is_float(operand) and not np.ndim(operand):
            return float(operand)
        return Operand(place, tuple(np.shape(operand)))


def _like(values: Any, array: Any) -> Any:
    return jax.device_put(np.array(values, dtype=array.dtype))
