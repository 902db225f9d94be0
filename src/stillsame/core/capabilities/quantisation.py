"""A model that holds quantised weights or rounds its activations, and the same model without that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.capabilities import Capability
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import unit_roundoff

Floats = NDArray[Any]

_SMALLEST_NORMAL = {"float16": 2.0**-14}


@dataclass(frozen=True, eq=False)
class QuantisedTensor:
    values: Floats
    """Dequantised."""
    step: Floats | float
    """The distance between neighbouring levels. It broadcasts to `values`."""
    scheme: str = "int8"
    nearest: bool = True
    """Each value went to its nearest level. False for a quantiser that searches for its scales."""
    dtype: str = "float32"
    """The narrowest float that the values or scales passed through."""
    centre: Floats | None = None
    """For uneven levels: the middle of the stretch, one step wide, that rounds to each value."""
    bits: int | None = None
    """Of integers whose scale is chosen from the tensor's own range, which puts a bound on the step."""

    @classmethod
    def of_cast(cls, values: Floats, dtype: str) -> QuantisedTensor:
        """For a tensor that a quantiser only stored in a narrower float."""
        step = 2 * unit_roundoff(dtype) * np.maximum(np.abs(values), _SMALLEST_NORMAL.get(dtype, 0.0))
        return cls(values, step, dtype)


@dataclass(frozen=True)
class LayerError:
    """One quantised layer on the input that it really had. Errors are relative distances."""

    where: str
    cost: float
    """From the float layer with the source's weights."""
    tensors: tuple[str, ...] = ()
    """The quantised ones that it read."""


@dataclass(frozen=True)
class KernelError:
    """How far real kernels are from float arithmetic on the same quantised weights."""

    where: str
    found: float
    due: float
    """What rounding the activations as they do accounts for."""
    size: int


@dataclass(frozen=True)
class RangeUse:
    """How the activations fit a range that was fixed by calibration."""

    where: str
    limits: tuple[float, float]
    seen: tuple[float, float]
    clipped: int
    size: int
    error: float
    """Relative, from rounding and clipping together."""

    @classmethod
    def of(
        cls, where: str, values: Floats, step: Floats | float, low: Floats | float, high: Floats | float
    ) -> RangeUse:
        x = np.nan_to_num(values).astype(np.float64)
        with np.errstate(all="ignore"):
            lost = np.linalg.norm(np.clip(np.round(x / step) * step, low, high) - x)
            error = float(lost / np.linalg.norm(x)) if lost else 0.0
        clipped = int(((x < low - step) | (x > high + step)).sum())
        limits, seen = (float(np.min(low)), float(np.max(high))), (float(x.min()), float(x.max()))
        return cls(where, limits, seen, clipped, x.size, error)


@dataclass(frozen=True)
class Unquantised:
    runner: Runner
    """The model in floating point."""
    layers: list[LayerError]
    kernels: list[KernelError]
    ranges: list[RangeUse]


class Quantisers(ABC):
    """A member raises `NotApplicable` or `StepFailed` for a scheme that it does not know."""

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Callable[[], QuantisedTensor]]:
        """By name. Each is dequantised when asked for."""

    @abstractmethod
    def keeps_norm(self, tensor: str, source: str, norm: str) -> bool:
        """A batch norm still follows the layer of `tensor`, as `norm` follows that of its `source`."""

    @abstractmethod
    def taken_out(self, sources: Mapping[str, Floats], inputs: Inputs) -> AbstractContextManager[Unquantised]:
        """With no activation rounded, these tensors put in, and the others dequantised."""


class MayBeQuantised(Capability):
    @abstractmethod
    def quantisers(self) -> Quantisers | None:
        """None if it has none."""


class StoresTensors(Capability):
    """It has no modules to inspect, but holds weights that another file may have been quantised from."""

    @abstractmethod
    def float_tensors(self) -> dict[str, Floats]: ...


def quantisers_of(runner: Runner) -> Quantisers | None:
    return runner.quantisers() if isinstance(runner, MayBeQuantised) else None
