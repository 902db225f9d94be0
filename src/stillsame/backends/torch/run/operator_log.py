"""Records each operator's result, and rewrites operators where the plan asks."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import view_of
from stillsame.backends.torch.run import sources
from stillsame.core import spill
from stillsame.core.run import INPUT, LARGEST_VALUE, Call, CallKey, Operand, Operator, OperatorKey
from stillsame.core.runner import Rewrite, Seen
from stillsame.core.values import Array

# Not views to torch, but they too leave the values as they are.
_COPIES = ("_unsafe_view", "clone")


def _behind_scores(arguments: dict[str, Any]) -> tuple[int, ...]:
    """A fused attention also gives its scores' log-sum-exp. That this agrees says nothing of the values."""
    operands = (x for name, x in arguments.items() if isinstance(x, Operand) and name != "value")
    return tuple(x.place for x in operands if x.place is not None)


class OperatorLog(private.OperatorMode):
    def __init__(self, running: Callable[[], Call], rewrites: Mapping[OperatorKey, Rewrite]) -> None:
        super().__init__()
        self._outermost = sys._getframe(1).f_code  # of the run: what calls that is not the model's code
        self.operators: list[Operator] = []
        self._running, self._rewrites = running, rewrites
        self._places = WeakIdKeyDictionary()
        self._counts: Counter[tuple[CallKey, str]] = Counter()

    def add_inputs(self, inputs: object) -> None:
        with private.without_modes():
            for number, tensor in enumerate(nested.tensors(inputs).values()):
                self._add(Operator(OperatorKey("", INPUT, number), None), tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_functions():
            return self._run(func, private.named_arguments(func, args, kwargs or {}), args, kwargs or {})

    def _run(self, func: Any, named: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        operands = list(_tensors([*args, *kwargs.values()]))
        parents = tuple(self._places[tensor] for tensor in operands if tensor in self._places)
        if operands and not parents:
            return func(*args, **kwargs)
        call, name = self._running(), private.operator_name(func)
        key = self._next_key(call, name)
        rewrite = self._rewrites.get(key, Rewrite())
        if rewrite.arguments:
            named = {**named, **self._converted(rewrite.arguments(_Values(named)), named, operands)}
            values = list(named.values())
            args, kwargs = values[: len(args)], dict(list(named.items())[len(args) :])
        operand = _copy(operands[0]) if rewrite.result and operands else None
        result = func(*args, **kwargs)
        if rewrite.result:
            result = _with_first(result, lambda value: rewrite.result(Seen(value, operand, call)), operands)  # type: ignore[misc]
        arguments = {name: self._described(value) for name, value in named.items()}
        values = [result] if isinstance(result, bool) else list(_tensors([result]))
        line = sources.running_line(self._outermost)
        for number, value in enumerate(values):
            key = self._next_key(call, name) if number else key
            view = private.is_view(func) or name in _COPIES
            used = _behind_scores(arguments) if number and "attention" in name else None
            self._add(Operator(key, None, used or parents, arguments, call.key.occurrence, view, line), value)
        for written in private.written_tensors(func, args, kwargs):
            if (base := private.base_of(written)) is not None:  # a write into a slice changes the whole
                earlier = (self._places[base],) if base in self._places else ()
                self._add(
                    Operator(self._next_key(call, name), None, parents + earlier, {}, call.key.occurrence),
                    base,
                )
        return result

    def _next_key(self, call: Call, name: str) -> OperatorKey:
        self._counts[call.key, name] += 1
        return OperatorKey(call.key.path, name, self._counts[call.key, name] - 1)

    def _add(self, operator: Operator, value: torch.Tensor | bool) -> None:
        if isinstance(value, bool) or value.numel() <= LARGEST_VALUE:
            operator.value = _copy(value)
        if not isinstance(value, bool):
            self._places[value] = len(self.operators)
        self.operators.append(operator)

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Operand(self._places.get(value), () if value.is_nested else tuple(value.shape))
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        return value if isinstance(value, int | float | str) else None

    def _converted(
        self, new: dict[str, Any], old: dict[str, Any], operands: list[torch.Tensor]
    ) -> dict[str, Any]:
        def like(name: str) -> torch.Tensor:
            return old[name] if isinstance(old.get(name), torch.Tensor) else operands[0]

        return {name: _tensor(v, like(name)) if isinstance(v, np.ndarray) else v for name, v in new.items()}


class _Values(Mapping[str, Any]):
    """An operator's arguments, with tensors copied to NumPy only if they are read."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named

    def __getitem__(self, name: str) -> Any:
        value = self._named[name]
        return copy.data if isinstance(value, torch.Tensor) and (copy := _copy(value)) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _copy(value: torch.Tensor | bool) -> Array | None:
    with private.without_modes():
        leaf = view_of(value)
    return Array(spill.kept(leaf.data), leaf.dtype) if isinstance(leaf, Array) else None


def _tensor(values: np.ndarray[Any, Any], like: torch.Tensor) -> torch.Tensor:
    with private.without_modes():
        return torch.tensor(np.ascontiguousarray(values), dtype=like.dtype, device=like.device).reshape(
            values.shape
        )


def _with_first(result: Any, change: Callable[[Any], Any], operands: list[torch.Tensor]) -> Any:
    """An operator's result, with its first value changed."""
    if isinstance(result, tuple | list):
        return type(result)([_with_first(result[0], change, operands), *result[1:]])
    old = _copy(result)
    if old is None:
        return result
    new = np.asarray(change(old.data))
    if isinstance(result, bool):
        return bool(new)
    in_place = any(result is operand for operand in operands)
    tensor = _tensor(new, result)
    with private.without_modes():  # the layout is kept, or a later view would fail
        return (result if in_place else torch.empty_like(result)).copy_(tensor)
