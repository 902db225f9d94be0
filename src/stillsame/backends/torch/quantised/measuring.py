"""Holds each quantised layer, on the input that it really gets, against the same layer in floating point."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.quantised.layer import QuantisedLayer, floats
from stillsame.core.capabilities.quantisation import KernelError, LayerError, RangeUse
from stillsame.core.values import join

# Activations get 7 bits where weights get 8, and a recurrent layer rounds both its input and its state.
_STATE_PER_WEIGHT_ERROR = 2
# A kernel rounds its operands, its sums and its result.
_ROUNDINGS = 2


class Measurements:
    def __init__(self) -> None:
        self.layers: list[LayerError] = []
        self.kernels: list[KernelError] = []
        self.ranges: list[RangeUse] = []
        self._own: dict[tuple[int, str], Any] = {}
        """The methods that were patched already."""

    def watch(self, path: str, layer: QuantisedLayer, source: nn.Module) -> None:
        """Inside `restoring`, which takes the wrappers off again."""
        layer.show_steps(partial(self._step, path))
        if layer.owns_children or not any(layer.module.children()):
            for name in layer.methods:
                real = getattr(layer.module, name)
                self._own[id(layer), name] = vars(layer.module).get(name)
                vars(layer.module)[name] = partial(self._call, path, layer, source, name, real)

    def _step(self, path: str, made: torch.Tensor, exact: torch.Tensor) -> None:
        if made.numel():
            self._in_range(path, made, exact)

    def _in_range(
        self, path: str, made: torch.Tensor, exact: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`exact` clipped to the range of `made`, and also moved as far as rounding does on average."""
        limits, step, zero = torch.iinfo(made.dtype), made.q_scale(), made.q_zero_point()
        low, high = (limits.min - zero) * step, (limits.max - zero) * step
        self.ranges.append(RangeUse.of(path, floats(exact), step, low, high))
        clipped = exact.clamp(low, high)
        return clipped, clipped + step / 12**0.5

    @contextmanager
    def _unwatched(self, layer: QuantisedLayer) -> Iterator[None]:
        attributes = vars(layer.module)
        wrappers = {name: attributes.pop(name) for name in layer.methods}
        attributes.update({name: own for name in wrappers if (own := self._own[id(layer), name])})
        try:
            yield
        finally:
            attributes.update(wrappers)

    def _call(
        self,
        path: str,
        layer: QuantisedLayer,
        source: nn.Module,
        name: str,
        real: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = nested.mapped(_unquantised, (args, kwargs), into_callables=False)
        result = real(*args, **kwargs)
        made = _first_tensor(result)
        if made is None or not made.numel():
            return result

        def call(module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            def own(_: str, leaf: Any) -> Any:
                is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
                return change(leaf.clone()) if is_float else leaf

            own_args, own_kwargs = nested.mapped(own, given, into_callables=False)
            output = _first_tensor(getattr(module, name)(*own_args, **own_kwargs))
            assert output is not None
            return output.float()

        with self._unwatched(layer):
            dequantised = layer.in_float({})
        dtype = next((p.dtype for p in dequantised.parameters()), None)
        seen, wanted = _unquantised("", made).float(), call(source, lambda x: x.to(dtype))
        exact = call(dequantised, lambda x: x.to(dtype))
        simulated = call(dequantised, lambda x: layer.rounded(x.float()).to(dtype))
        if made.is_quantized:
            exact, simulated = self._in_range(path, made, exact)
        due = _relative(simulated, exact)
        if layer.recurrent:
            due += _STATE_PER_WEIGHT_ERROR * _relative(wanted, exact)
        narrow = (layer.arithmetic(), made.dtype if made.is_floating_point() else torch.float32)
        # Long float32 sums, and terms that cancel, lose more than a rounding or two.
        due += max(1e-5, _ROUNDINGS * max(torch.finfo(kind).eps / 2 for kind in narrow))
        self.kernels.append(KernelError(path, _relative(seen, exact), due, made.numel()))
        self.layers.append(
            LayerError(path, _relative(seen, wanted), tuple(join(path, n) for n in layer.names))
        )
        return result


def _unquantised(_: str, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.dequantize() if leaf.is_quantized else leaf.clone()


def _first_tensor(result: Any) -> torch.Tensor | None:
    return next(iter(nested.tensors(result).values()), None)


def _relative(x: torch.Tensor, exact: torch.Tensor) -> float:
    """Over the places where `exact` is finite."""
    counts = exact.isfinite()
    x, exact = x[counts].double(), exact[counts].double()
    return float((x - exact).norm() / exact.norm().clamp(min=1e-30))
