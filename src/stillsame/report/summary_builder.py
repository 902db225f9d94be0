"""Makes a `Summary` of any back end's outline: it counts, and flags what deserves a look."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from stillsame.core.capabilities.summary import (
    Outline,
    TensorSpec,
    WeightPlacement,
    WeightSpec,
    parent_of,
    weights_in,
)
from stillsame.core.values import join
from stillsame.report.summary import Flag, Layer, Memory, Summary, TensorForm
from stillsame.wording import count, listing

_MOST_NAMES = 3
_IF_REBUILT = "That is harmless only if the model rebuilds the same values; stillsame check tests that."


def build_summary(outline: Outline) -> Summary:
    tree, seen = _LayerTree(outline), outline.shapes
    layers = [tree.layer(path) for path in tree.in_order()]
    sizes = _Sizes.of(tree.weights_within(path for path, parent in tree.parents.items() if parent is None))
    outputs = None if outline.inputs is None else seen.output_bytes
    return Summary(
        parameters=sizes.parameters,
        trainable=sizes.trainable,
        frozen=sizes.parameters - sizes.trainable,
        memory=Memory(sizes.parameter_bytes, sizes.buffer_bytes, outputs),
        shapes=seen.how,
        complete=seen.failure is None,
        inputs=_forms((outline.inputs or {}).items()),
        layers=layers,
        flags=[*_unsaved(outline, tree), *_mismatched(outline)] if outline.torch_rules else [],
        notes=[*seen.notes, *_blind_spots(outline, layers)],
    )


def _forms(tensors: Iterable[tuple[str, TensorSpec]]) -> list[TensorForm]:
    return [TensorForm(name, list(tensor.shape), tensor.dtype) for name, tensor in tensors]


def _blind_spots(outline: Outline, layers: list[Layer]) -> Iterator[str]:
    if lazy := [layer.name or "the model" for layer in layers if layer.lazy]:
        yield (
            f"The lazy parameters of {_names(lazy)} are not counted: "
            "they have no size until inputs reach them."
        )
    yield from outline.notes
    if outline.shapes.built:
        yield "Lazy layers are counted at the sizes that these inputs give them. They are still unbuilt."
    if outline.shapes.hidden:
        yield "TorchScript hides the calls inside it, so the layers there have no output shapes."


@dataclass(frozen=True)
class _Sizes:
    parameters: int
    trainable: int
    parameter_bytes: int
    buffer_bytes: int

    @classmethod
    def of(cls, weights: list[WeightSpec]) -> _Sizes:
        parameters = [weight for weight in weights if weight.is_parameter]
        return cls(
            sum(weight.tensor.elements or 0 for weight in parameters),
            sum(weight.tensor.elements or 0 for weight in parameters if weight.trainable),
            sum(weight.tensor.bytes for weight in parameters),
            sum(weight.tensor.bytes for weight in weights if not weight.is_parameter),
        )


class _LayerTree:
    def __init__(self, outline: Outline) -> None:
        self._outline, layers = outline, outline.layers
        self.parents = {path: parent_of(path, layers) for path in outline.order or layers}
        self.unregistered = {
            path: None
            for path, parent in self.parents.items()
            if parent is not None and path not in layers[parent].children
        }
        """The outermost modules that only a plain list or dict holds."""
        self._weights: dict[str, WeightSpec] = {}
        self._first_paths: dict[str, str] = {}
        """For the path of each weight, the first one that holds the same tensor."""
        firsts: dict[Hashable, str] = {}
        for path, weight in weights_in(layers).items():
            elements = (
                outline.shapes.built.get(path) if weight.tensor.elements is None else weight.tensor.elements
            )
            self._weights[path] = replace(weight, tensor=replace(weight.tensor, elements=elements))
            self._first_paths[path] = firsts.setdefault((weight.is_parameter, weight.tensor.identity), path)

    def in_order(self) -> Iterator[str]:
        children: dict[str | None, list[str]] = {}
        for path, parent in self.parents.items():
            children.setdefault(parent, []).append(path)
        pending = children.get(None, [])[::-1]
        while pending:
            path = pending.pop()
            yield path
            pending += reversed(children.get(path, []))

    def weights_within(self, paths: Iterable[str]) -> list[WeightSpec]:
        """Those of these layers and of all that are registered in them, each once."""
        layers, pending = self._outline.layers, list(paths)
        inside: dict[str, None] = {}
        while pending:
            if (path := pending.pop()) not in inside:
                inside[path] = None
                pending += reversed(layers[path].children)
        firsts = (self._first_paths[join(path, name)] for path in inside for name in layers[path].weights)
        return [self._weights[first] for first in dict.fromkeys(firsts)]

    def layer(self, path: str) -> Layer:
        layer, seen, inside = self._outline.layers[path], self._outline.shapes, self.weights_within([path])
        own = {join(path, name): self._first_paths[join(path, name)] for name in layer.weights}
        sizes, (dtype, device) = _Sizes.of(inside), self._dtype_and_device(inside)
        return Layer(
            name=path,
            parent=self.parents[path],
            type=layer.type,
            registered=path not in self.unregistered,
            mode="train" if layer.training else "eval",
            dtype=dtype,
            device=device,
            parameters=sizes.parameters,
            own_parameters=_Sizes.of([self._weights[p] for p, first in own.items() if first == p]).parameters,
            trainable=sizes.trainable,
            frozen=sizes.parameters - sizes.trainable,
            tied_to=[first for p, first in own.items() if first != p and self._weights[p].is_parameter],
            lazy=any(self._weights[first].tensor.elements is None for first in own.values()),
            bytes=sizes.parameter_bytes + sizes.buffer_bytes,
            calls=None if seen.how == "not-run" or path in seen.hidden else seen.calls[path],
            outputs=_forms(seen.outputs.get(path, [])),
        )

    def _dtype_and_device(self, weights: list[WeightSpec]) -> tuple[str | None, str | None]:
        if not self._outline.torch_rules:  # where a mix does no harm, it is not pointed out
            usual = WeightPlacement.of(weights)
            return usual.dtype, usual.device
        tensors = [w.tensor for w in weights if w.is_parameter] or [w.tensor for w in weights]
        inexact = [tensor for tensor in tensors if tensor.is_float or "complex" in tensor.dtype]
        return _only(t.dtype for t in inexact or tensors), _only(w.tensor.device for w in weights)


def _only(values: Iterable[str | None]) -> str | None:
    distinct = set(values)
    return "mixed" if len(distinct) > 1 else next(iter(distinct), None)


def _loose_tensors(outline: Outline) -> dict[str, list[TensorSpec]]:
    """Those in plain attributes that are no parameter or buffer too."""
    known = {weight.tensor.identity for weight in weights_in(outline.layers).values()}
    return {
        join(path, name): found
        for path, layer in outline.layers.items()
        for name, tensors in layer.loose.items()
        if (found := [tensor for tensor in tensors if tensor.device is None or tensor.identity not in known])
    }


def _unsaved(outline: Outline, tree: _LayerTree) -> Iterator[Flag]:
    buffers = [path for path, weight in weights_in(outline.layers).items() if not weight.saved]
    loose = _loose_tensors(outline)
    if buffers:
        what = count(len(buffers), "non-persistent buffer")
        yield Flag(
            "unsaved-buffer", buffers, f"state_dict leaves out {what}: {_names(buffers)}. {_IF_REBUILT}"
        )
    if loose:
        what = count(len(loose), "plain attribute")
        message = (
            f"state_dict and .to() leave out the tensors in {what}: {_names(list(loose))}. {_IF_REBUILT}"
        )
        yield Flag("unsaved-tensor", list(loose), message)
    if paths := [path for path in tree.unregistered if tree.weights_within([path])]:
        yield Flag(
            "unregistered-module",
            paths,
            f"state_dict, .to() and the totals here leave out {count(len(paths), 'module')} "
            f"in a plain list or dict: {_names(paths)}. Use nn.ModuleList or nn.ModuleDict.",
        )


def _mismatched(outline: Outline) -> Iterator[Flag]:
    weights, inputs = weights_in(outline.layers), outline.inputs or {}
    usual, held = WeightPlacement.of(weights.values()), {path: w.tensor for path, w in weights.items()}
    # Any device takes a scalar from the CPU.
    left = {p: x for p, found in _loose_tensors(outline).items() for x in found if x.device and x.shape}
    devices = {path: f"on {tensor.device}" for path, tensor in {**held, **left}.items()}
    yield from _mixed("mixed-devices", devices, f"on {usual.device}")
    yield from _mixed("mixed-dtypes", {path: t.dtype for path, t in held.items() if t.is_float}, usual.dtype)
    if elsewhere := {path: t for path, t in inputs.items() if usual.other_device(t, inputs.values())}:
        given = listing(dict.fromkeys(str(tensor.device) for tensor in elsewhere.values()))
        yield _input_mismatch("input-device", list(elsewhere), f"on {given}", f"on {usual.device}")
    if usual.dtype and (unlike := {path: t for path, t in inputs.items() if usual.other_dtype(t)}):
        given = listing(dict.fromkeys(tensor.dtype for tensor in unlike.values()))
        yield _input_mismatch("input-dtype", list(unlike), given, usual.dtype)


def _mixed(kind: str, values: dict[str, str], usual: str | None) -> Iterator[Flag]:
    distinct = list(dict.fromkeys(values.values()))
    if len(distinct) < 2:
        return
    usual = usual if usual in distinct else distinct[0]
    groups = {
        other: [p for p, value in values.items() if value == other] for other in distinct if other != usual
    }
    others = "; ".join(f"{_names(paths)} {_is(paths)} {other}" for other, paths in groups.items())
    where = [path for paths in groups.values() for path in paths]
    yield Flag(kind, where, f"Most of the model is {usual}, but {others}.")


def _input_mismatch(kind: str, paths: list[str], given: str, usual: str) -> Flag:
    return Flag(
        kind,
        paths,
        f"The input{'s' if len(paths) > 1 else ''} {_names(paths)} {_is(paths)} {given}, but the weights are "
        f"{usual}. The shapes are those for matching inputs; a real call may raise.",
    )


def _names(paths: list[str]) -> str:
    return listing(paths, limit=_MOST_NAMES)


def _is(paths: list[str]) -> str:
    return "are" if len(paths) > 1 else "is"
