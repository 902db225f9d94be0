"""Finds the weight that each quantised tensor was made from. Exporters rename, transpose, split and fold."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stillsame.comparison.quantisation.tensors import fit
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.capabilities.quantisation import Floats, QuantisedTensor, Quantisers, StoresTensors
from stillsame.core.runner import NATIVE
from stillsame.core.values import Array, join, same_leaf

_SAMPLES = 512
# Unrelated weights hardly correlate. One that was scaled, shifted or partly changed still does.
_RELATED = 0.9
_FEWEST_TO_CORRELATE = 16
# Gated layers hold two projections in one weight, and attention three.
_PARTS = (2, 3)


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    values: Floats
    folded: str | None = None
    """The batch norm that is folded into it."""


@dataclass(frozen=True)
class Match:
    source: Source
    """In the layout of the quantised tensor."""
    fits: bool


class Sources:
    def __init__(self, side: Side, quantisers: Quantisers) -> None:
        """`quantisers` are those of the other side."""
        self._side, self._quantisers = side, quantisers
        self._held: dict[str, Floats] = {}
        if isinstance(side.runner, StoresTensors):
            self._held = side.runner.float_tensors()
        self._attributes = state_of(side.runner).attributes
        for path, attribute in self._attributes.items():
            for inner, leaf in attribute.read(None).items() if attribute.holds_tensors else ():
                if isinstance(leaf, Array) and leaf.data.dtype.kind == "f" and leaf.data.size:
                    self._held[join(path, inner)] = leaf.data

    def match(self, name: str, tensor: QuantisedTensor) -> Match | None:
        """The weight that it is a rounding of, or else the one that it most resembles."""
        found = self._nearest(name, tensor)
        return found and self._folded_or_not(name, tensor, found)

    def _folded_or_not(self, name: str, tensor: QuantisedTensor, found: Match) -> Match:
        """A batch norm may scale by less than one step. Then only its absence shows that it was folded."""
        own = found.source
        others = [
            source
            for source in self._by_size.get(tensor.values.size, ())
            if source.name == own.name and bool(source.folded) != bool(own.folded)
        ]
        if not others:
            return found
        if self._quantisers.keeps_norm(name, own.name, own.folded or others[0].folded or "") != bool(
            own.folded
        ):
            return found
        laid_out = (replace(s, values=x) for s in others for x in _layouts(s.values, tensor.values.shape))
        other = min(laid_out, key=lambda source: float(np.linalg.norm(source.values - tensor.values)))
        fits = fit(other.values, tensor).fits
        return Match(other, fits) if fits or not found.fits else found

    def _nearest(self, name: str, tensor: QuantisedTensor) -> Match | None:
        shape = tensor.values.shape
        if name in self._held and self._held[name].shape == shape and fit(self._held[name], tensor).fits:
            return Match(Source(name, self._held[name]), fits=True)
        size = tensor.values.size
        places = (
            np.arange(size) if size <= _SAMPLES else np.random.default_rng(0).integers(size, size=_SAMPLES)
        )
        sample = tensor.values.flat[places].astype(np.float64)
        candidates = [
            (replace(source, values=values), values.flat[places].astype(np.float64))
            for source in self._by_size.get(size, ())
            for values in _layouts(source.values, shape)
        ]
        with np.errstate(all="ignore"):
            candidates.sort(
                key=lambda c: (np.nan_to_num(np.linalg.norm(c[1] - sample), nan=np.inf), c[0].name != name)
            )
            if candidates and fit(candidates[0][0].values, tensor).fits:
                return Match(candidates[0][0], fits=True)
            related = (
                source
                for source, own in candidates
                if (source.name == name and len(shape) <= 1)
                or (size >= _FEWEST_TO_CORRELATE and np.corrcoef(own, sample)[0, 1] > _RELATED)
            )
            source = min(related, key=lambda source: source.name != name, default=None)
        return Match(source, fit(source.values, tensor).fits) if source else self._computed(tensor)

    def _computed(self, tensor: QuantisedTensor) -> Match | None:
        """An exporter stores the result of a layer that no input reaches, such as a position embedding."""
        for call in self._side.baseline(NATIVE, layers=True).root.walk():
            made = (call.outputs or {}).get("") if call.key.path else None
            if isinstance(made, Array) and made.inexact and made.data.size == tensor.values.size:
                for values in _layouts(made.data, tensor.values.shape):
                    if fit(values, tensor).fits:
                        return Match(Source(call.key.path, values), fits=True)
        return None

    @cached_property
    def _by_size(self) -> dict[int, list[Source]]:
        whole = [*(Source(name, values) for name, values in self._held.items()), *self._folded()]
        parts = [
            replace(source, values=part)
            for source in whole
            for number in _PARTS
            if source.values.ndim and len(source.values) % number == 0
            for part in np.split(source.values, number)
        ]
        by_size = defaultdict(list)
        for source in (*whole, *parts):
            by_size[source.values.size].append(source)
        return by_size

    def _folded(self) -> Iterator[Source]:
        """Each layer's weight and bias, with the batch norm that takes its result folded in."""
        if not any(name.endswith("running_var") for name in self._held):
            return
        leaves = [call for call in self._side.baseline(NATIVE, layers=True).root.walk() if not call.children]
        for layer, norm in itertools.pairwise(leaves):
            path, own = norm.key.path, layer.key.path
            weight, variance = self._held.get(join(own, "weight")), self._held.get(join(path, "running_var"))
            made, setting = (layer.outputs or {}).get(""), self._attributes.get(join(path, "eps"))
            if weight is None or variance is None or made is None or setting is None:
                continue
            epsilon = setting.read(None).get("")
            if not isinstance(epsilon, Array) or not any(same_leaf(made, x) for x in norm.inputs.values()):
                continue
            factor = self._held.get(join(path, "weight"), 1.0) / np.sqrt(variance + epsilon.data)
            bias = self._held.get(join(own, "bias"), 0.0) - self._held.get(join(path, "running_mean"), 0.0)
            yield Source(join(own, "bias"), bias * factor + self._held.get(join(path, "bias"), 0.0), path)
            for axis in self._output_axes(own):
                if weight.shape[axis : axis + 1] == factor.shape:
                    scaled = weight * factor.reshape(-1, *[1] * (weight.ndim - axis - 1))
                    yield Source(join(own, "weight"), scaled.astype(weight.dtype), path)

    def _output_axes(self, layer: str) -> tuple[int, ...]:
        """A transposed convolution has its output channels second."""
        setting = self._attributes.get(join(layer, "transposed"))
        transposed = setting.read(None).get("") if setting else None
        return (int(transposed.data),) if isinstance(transposed, Array) else (0, 1)


def _layouts(values: Floats, shape: tuple[int, ...]) -> Iterator[Floats]:
    """Every transposition that has this shape, axes of length one apart."""
    values, wanted = values.squeeze(), tuple(length for length in shape if length != 1)
    orders = itertools.permutations(range(values.ndim))
    turned = [view for order in orders if (view := values.transpose(order)).shape == wanted]
    yield from (view.reshape(shape) for view in turned or [values])
