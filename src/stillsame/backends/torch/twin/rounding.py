"""Rounds the weights, operands and results of a float32 run as a narrower side would."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.float64.tensors import each, inexact_tensors
from stillsame.backends.torch.twin.formats import stored
from stillsame.core.capabilities.emulation import Rounding
from stillsame.core.precision import Format, Grid
from stillsame.core.values import NARROW_DTYPES

Role = Literal["weight", "buffer", "input", "activation"]
"""What has none is a table: it comes of whole numbers and buffers, and real code makes it in float32."""

# By operator: where its two factors are.
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "convolution": (0, 1)}
_LOOKUPS = frozenset({"embedding", "index", "index_select", "gather"})
# Norms keep their statistics in float32, even where they are spelled out.
_STATISTICS = frozenset({"mean", "var", "add", "add_", "rsqrt", "rsqrt_"})


class RoundingMode(private.UncompiledMode):
    def __init__(
        self, rounding: Rounding, modules: Iterable[nn.Module], inputs: Iterable[torch.Tensor]
    ) -> None:
        super().__init__()
        self._rounding = rounding
        self._all_constants = rounding.weights in NARROW_DTYPES
        self._roles: dict[int | None, Role | None] = {}
        self._tables: set[torch.Size] = set()
        self._heads: set[int | None] = set()
        for module in modules:
            if isinstance(module, nn.Embedding):
                self._tables.add(module.weight.shape)
            elif isinstance(module, nn.Linear) and module.weight.shape in self._tables:
                self._heads.add(private.storage_key(module.weight))
            self._mark(module.buffers(recurse=False), "buffer")
            self._mark(module.parameters(recurse=False), "weight")
        self._mark((x for x in inputs if x.is_floating_point() and not torch.equal(x, x.round())), "input")

    def _mark(self, tensors: Iterable[torch.Tensor], role: Role | None) -> None:
        self._roles.update((private.storage_key(tensor), role) for tensor in tensors)

    def _role(self, tensor: torch.Tensor) -> Role | None:
        return self._roles.get(private.storage_key(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_functions():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = private.operator_name(func)
        if private.is_view(func) or name == "_unsafe_view":
            return func(*args, **kwargs)
        roles = {self._role(tensor) for tensor in inexact_tensors((args, kwargs))}
        uses_weight = "weight" in roles and (name in _LOOKUPS or name in _PRODUCTS)
        active = uses_weight or not roles.isdisjoint(("input", "activation"))
        if name in _LOOKUPS:
            result = func(*args, **kwargs)
            if self._role(args[0]) == "weight" and _can_round(result):
                result = self._looked_up(result, args[0])
        else:
            kept = private.written_tensors(func, args, kwargs)
            operands = self._factors(name, args) if active and name in _PRODUCTS else args
            if self._all_constants and (active or self._rounding.tables):
                operands = each(lambda value: self._constant(value, kept, active=active), operands)
            result = func(*operands, **kwargs)
        made = inexact_tensors(result)
        self._mark(made, "activation" if active else "weight" if "weight" in roles else None)
        if active and made and (dtype := self._rounding.results) and _is_stored(func, first := made[0]):
            first.copy_(self._result(first, dtype, may_be_exact=name not in _PRODUCTS))
        return result

    def _result(self, values: torch.Tensor, dtype: str, *, may_be_exact: bool) -> torch.Tensor:
        shifted = stored(values, dtype, _shift(self._rounding.trial, dtype))
        if not (may_be_exact and self._rounding.trial and dtype in NARROW_DTYPES):
            return shifted
        # A saturated tanh or softmax is 1 in any type. On a shifted grid all of them would be off by
        # the same amount, and that bias, which no side has, can be larger than all the real noise.
        real = values.to(getattr(torch, dtype)).float()
        return torch.where((real == values).logical_or_(real.abs() == 1), real, shifted)

    def _weight(self, values: torch.Tensor, source: torch.Tensor | None = None) -> torch.Tensor:
        held = self._rounding.weights
        if (
            isinstance(held, Grid)
            and private.storage_key(values if source is None else source) in self._heads
        ):
            held = held.head or held
        return values if held is None else stored(values, held, _shift(self._rounding.weights_trial, held))

    def _looked_up(self, rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """Of the quantisers, only llama.cpp's takes embedding tables as a rule."""
        held = self._rounding.weights
        in_blocks = isinstance(held, Grid) and isinstance(held.block, int)
        return self._weight(rows, table) if self._all_constants or in_blocks else rows

    def _constant(self, value: Any, kept: list[torch.Tensor], *, active: bool) -> Any:
        if not _can_round(value) or any(value is tensor for tensor in kept):
            return value
        role = self._role(value)
        if role == "activation" or not (active or role == "buffer"):
            return value
        rounded = self._weight(value)
        if self._rounding.weights_trial and (role != "weight" or value.ndim < 2):
            return torch.where(value == value.round(), value, rounded)  # as masks are in any dtype
        return rounded

    def _factors(self, name: str, args: Any) -> list[Any]:
        changed, held = list(args), self._rounding.operands
        places = _PRODUCTS[name]
        has_weight = any(self._role(args[place]) == "weight" for place in places)
        for place in places:
            factor = args[place]
            if not _can_round(factor):
                continue
            # The axes that are summed over go last.
            flipped = name != "convolution" and place == places[1]
            rows = factor.flatten(1) if name == "convolution" else factor.mT if flipped else factor
            if self._role(factor) == "weight":
                new = rows if self._all_constants else self._weight(rows)
            elif held is not None and (has_weight or not isinstance(held, Grid)):
                new = stored(rows, held, _shift(self._rounding.trial, held))
            else:
                continue
            if new is not rows:
                changed[place] = new.mT if flipped else new.reshape(factor.shape)
        return changed


def _can_round(value: Any) -> bool:
    if type(value) not in (torch.Tensor, nn.Parameter) or value.is_nested or value.is_meta:
        return False
    return bool(value.dtype == torch.float32 and value.layout == torch.strided and value.numel())


def _is_stored(func: Any, result: torch.Tensor) -> bool:
    # Only torch's own spelling of fused attention scales queries and keys with this operator.
    if func is torch.ops.aten.mul.Scalar or not _can_round(result):
        return False
    return not (private.operator_name(func) in _STATISTICS and result.ndim > 1 and result.shape[-1] == 1)


def _shift(trial: int, held: Format) -> float:
    """Enough for other errors, yet so little that a large channel keeps the size of its step."""
    step = 0.041 if isinstance(held, Grid) else 0.019
    return 1 + step * ((trial + 1) // 2) * (1 if trial % 2 else -1)
