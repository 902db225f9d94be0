"""What a back end tells of a model for `summary`: layers, tensors and shapes, as plain data."""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stillsame.core.capabilities import Capability
from stillsame.core.run import Failure, Run
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree, join, within
from stillsame.portable.recorder import WRITTEN

_REAL = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int | None, ...]
    """None for a ragged axis."""
    dtype: str
    elements: int | None
    """None while it is lazy."""
    device: str | None = None
    """None for an array that is not the framework's."""
    identity: Hashable = None
    """Equal for tied tensors."""

    @classmethod
    def of(
        cls, shape: Iterable[int], dtype: str, device: str | None = None, identity: Hashable = None
    ) -> TensorSpec:
        axes = tuple(shape)
        return cls(axes, dtype, math.prod(axes), device, identity)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(1, int(bits[0]) // 8) if bits else 1

    @property
    def bytes(self) -> int:
        return (self.elements or 0) * self.itemsize


@dataclass(frozen=True)
class WeightSpec:
    """A parameter or a buffer."""

    tensor: TensorSpec
    is_parameter: bool
    trainable: bool
    saved: bool


@dataclass(frozen=True)
class LayerSpec:
    type: str
    training: bool
    children: list[str]
    """The paths of the layers that are registered in it."""
    weights: dict[str, WeightSpec]
    loose: dict[str, list[TensorSpec]] = field(default_factory=dict)
    """The tensors and arrays in each plain attribute."""


@dataclass
class ObservedShapes:
    """What one call showed."""

    how: Literal["not-run", "inferred", "real-run"]
    calls: Counter[str] = field(default_factory=Counter)
    outputs: dict[str, list[tuple[str, TensorSpec]]] = field(default_factory=dict)
    """By layer: each distinct result that it gave, with its name."""
    output_bytes: int = 0
    built: dict[str, int] = field(default_factory=dict)
    """The number of elements that each lazy tensor was given."""
    hidden: set[str] = field(default_factory=set)
    """The layers whose calls cannot be seen."""
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)

    def add_outputs(self, path: str, outputs: Mapping[str, TensorSpec], *, innermost: bool) -> None:
        known = self.outputs.setdefault(path, [])
        forms = {(name, tensor.shape, tensor.dtype) for name, tensor in known}
        known += [(name, t) for name, t in outputs.items() if (name, t.shape, t.dtype) not in forms]
        if innermost:
            self.output_bytes += sum(tensor.bytes for tensor in outputs.values())

    @classmethod
    def in_run(cls, run: Run) -> ObservedShapes:
        """The run has recorded its layers."""
        seen = cls("real-run", failure=run.failure)
        for call in run.root.walk():
            seen.calls[call.key.path] += 1
            results = {p: x for p, x in specs_in(call.outputs or {}).items() if not within(p, WRITTEN)}
            seen.add_outputs(call.key.path, results, innermost=not call.children)
        return seen


@dataclass(frozen=True)
class Outline:
    layers: dict[str, LayerSpec]
    """By path. A tied tensor counts for the first that holds it."""
    shapes: ObservedShapes
    inputs: dict[str, TensorSpec] | None
    notes: list[str] = field(default_factory=list)
    order: list[str] | None = None
    """The order in which to list siblings, if not that of `layers`."""
    torch_rules: bool = True
    """A state dict leaves out plain attributes, and tensors that meet must share a dtype and a device."""


class Summarisable(Capability):
    missing = "shows no layers or weights"

    @abstractmethod
    def outline(self, inputs: Inputs | None) -> Outline:
        """Without inputs, the model does not run."""


def parent_of(path: str, paths: Collection[str]) -> str | None:
    cuts = [0, *(match.start() for match in re.finditer(r"[.\[]", path))] if path else []
    return next((path[:cut] for cut in reversed(cuts) if path[:cut] in paths), None)


def specs_in(tree: Tree) -> dict[str, TensorSpec]:
    return {p: TensorSpec.of(x.data.shape, x.dtype) for p, x in tree.items() if isinstance(x, Array)}


def weights_in(layers: Mapping[str, LayerSpec]) -> dict[str, WeightSpec]:
    return {join(path, name): w for path, layer in layers.items() for name, w in layer.weights.items()}


@dataclass(frozen=True)
class WeightPlacement:
    """Tells which inputs do not match some weights. Those may be split over dtypes or devices."""

    dtype: str | None
    """That of most of the weights, as is `device`."""
    device: str | None
    dtypes: frozenset[str]
    devices: frozenset[str | None]

    @classmethod
    def of(cls, weights: Collection[WeightSpec]) -> WeightPlacement:
        # Not buffers, if there are parameters: a float32 table is common in a half-precision model.
        tensors = [w.tensor for w in weights if w.is_parameter] or [w.tensor for w in weights]
        dtypes: Counter[str] = Counter()
        devices: Counter[str | None] = Counter()
        for tensor in tensors:
            size = 1 if tensor.elements is None else tensor.elements
            devices[tensor.device] += size
            if tensor.is_float and tensor.itemsize > 1:
                dtypes[tensor.dtype] += size
        return cls(
            max(dtypes, key=dtypes.__getitem__, default=None),
            max(devices, key=devices.__getitem__, default=None),
            frozenset(_REAL.get(tensor.dtype, tensor.dtype) for tensor in tensors),
            frozenset(devices),
        )

    def other_dtype(self, tensor: TensorSpec) -> bool:
        comparable = self.dtype is not None and tensor.is_float and len(tensor.shape) > 0
        return comparable and tensor.dtype not in self.dtypes

    def other_device(self, tensor: TensorSpec, inputs: Iterable[TensorSpec]) -> bool:
        if not self.devices or tensor.device in self.devices:
            return False
        # Scalars may stay on the CPU, and so may lengths beside inputs that are in the right place.
        like_lengths = len(tensor.shape) == 1 and not tensor.is_float
        beside_others = like_lengths and any(other.device in self.devices for other in inputs)
        return not (tensor.device == "cpu" and (not tensor.shape or beside_others))

    def dtype_for(self, tensor: TensorSpec) -> str:
        return self.dtype if self.dtype and self.other_dtype(tensor) else tensor.dtype
