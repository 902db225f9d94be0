"""Lists what is in a Flax or Keras model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from stillsame.backends.jax_keras.attributes import layer_type, main_dtype, size_of
from stillsame.backends.jax_keras.model import Weight
from stillsame.backends.jax_keras.runner import LayeredRunner
from stillsame.core.run import Call
from stillsame.core.runner import Inputs, Plan
from stillsame.core.values import Array, Tree, within
from stillsame.errors import UsageError
from stillsame.report.summary import Layer, Memory, Summary, TensorForm


def summarise(runner: LayeredRunner, inputs: Inputs | None) -> Summary:
    run = None if inputs is None else runner.run(inputs, Plan(layers=True))
    notes = []
    if inputs is not None and run is not None and run.failure:
        if mistake := runner.call_mistake(inputs, run.failure.error, rank=True):
            raise UsageError(f"the model cannot be called: {mistake}")
        notes.append(f"The model stopped at {run.failure.where or 'the top level'}: {run.failure.error}")
    calls = None if run is None else list(run.root.walk())
    with runner.activated() as model:
        weights = [weight for weight in model.weights() if weight.role != "generator"]
        types = {path: layer_type(layer) for path, layer in model.met_layers().items()} or {"": "function"}
        if calls is None and any(layer is None for layer in model.met_layers().values()):
            notes.append(
                "A linen module makes its layers as it runs. Give inputs to see all, with their types."
            )
    if not model.is_module and not weights:
        notes.append("The weights that a plain function holds are not counted. Pass the model itself.")
    layers = [_layer(path, types, weights, runner.modes, calls) for path in _in_tree_order(types, calls)]
    ends = (call.outputs or {} for call in calls or () if not call.children)
    return Summary(
        parameters=layers[0].parameters,
        trainable=layers[0].trainable,
        frozen=layers[0].frozen,
        memory=Memory(
            _bytes(w for w in weights if w.role == "parameter"),
            _bytes(w for w in weights if w.role == "buffer"),
            None if calls is None else sum(_output_bytes(tree) for tree in ends),
        ),
        shapes="not-run" if run is None else "real-run",
        complete=run is None or run.failure is None,
        inputs=[] if run is None else _forms(run.root.inputs),
        layers=layers,
        notes=notes,
    )


def _parent(path: str, paths: Iterable[str]) -> str | None:
    return max((other for other in paths if other != path and within(path, other)), key=len, default=None)


def _in_tree_order(types: dict[str, str], calls: list[Call] | None) -> list[str]:
    """Siblings go in the order that they ran in, where that is known."""
    ranks = {
        path: rank for rank, path in enumerate(dict.fromkeys([*(c.key.path for c in calls or ()), *types]))
    }
    first = {path: min(rank for inner, rank in ranks.items() if within(inner, path)) for path in types}
    return sorted(types, key=lambda path: [(first[p], p) for p in sorted(types, key=len) if within(path, p)])


def _layer(
    path: str, types: dict[str, str], weights: list[Weight], modes: dict[str, bool], calls: list[Call] | None
) -> Layer:
    inside = _once(weight for weight in weights if within(weight.module, path))
    parameters = [weight for weight in inside if weight.role == "parameter"]
    total = sum(size_of(weight.value) for weight in parameters)
    trainable = sum(size_of(weight.value) for weight in parameters if weight.trainable)
    firsts = {_identity(weight): weight for weight in _once(weights)}
    own = [(w, firsts[_identity(w)]) for w in weights if w.module == path and w.role == "parameter"]
    devices = Counter(str(weight.value.device) for weight in inside)
    made = [call for call in calls or () if call.key.path == path]
    return Layer(
        name=path,
        parent=_parent(path, types),
        type=types[path],
        registered=True,
        mode="train"
        if modes.get(path, any(modes.values()))
        else "eval",  # most layers have none of their own
        dtype=main_dtype(inside),
        device=max(devices, key=devices.__getitem__, default=None),
        parameters=total,
        own_parameters=sum(size_of(weight.value) for weight, first in own if weight is first),
        trainable=trainable,
        frozen=total - trainable,
        tied_to=[first.path for weight, first in own if weight is not first],
        lazy=False,
        bytes=_bytes(inside),
        calls=None if calls is None else len(made),
        outputs=_forms(made[0].outputs or {}) if made else [],
    )


def _identity(weight: Weight) -> int:
    return id(weight if weight.holder is None else weight.holder)


def _once(weights: Iterable[Weight]) -> list[Weight]:
    firsts: dict[int, Weight] = {}
    return [weight for weight in weights if firsts.setdefault(_identity(weight), weight) is weight]


def _bytes(weights: Iterable[Weight]) -> int:
    return sum(size_of(weight.value) * weight.value.dtype.itemsize for weight in _once(weights))


def _output_bytes(tree: Tree) -> int:
    arrays = (leaf for leaf in tree.values() if isinstance(leaf, Array))
    return sum(a.data.size * 2 if a.dtype == "bfloat16" else a.data.nbytes for a in arrays)


def _forms(tree: Tree) -> list[TensorForm]:
    arrays = ((path, leaf) for path, leaf in tree.items() if isinstance(leaf, Array))
    return [TensorForm(path, list(leaf.data.shape), leaf.dtype) for path, leaf in arrays]
