"""Lists what each layer holds, and moves such a value into another model."""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import Model, Weight
from stillsame.backends.jax_keras.recorder import code_of
from stillsame.backends.torch.arrays import rounded
from stillsame.backends.torch.state import generators
from stillsame.backends.torch.state.reachable import TORCH
from stillsame.core.state import Attribute, AttributePair, ModelState, Role
from stillsame.core.structure import LayerFacts, ModelStructure, TensorFacts
from stillsame.core.values import Array, Label, Opaque, Tree, join
from stillsame.portable.attributes import callable_parts

MODE = "training"
_PLAIN = (str, bytes, int, float, complex, enum.Enum, np.generic)


def layer_type(layer: object) -> str:
    return "Module" if layer is None else type(layer).__name__


def size_of(array: Any) -> int:
    return int(np.prod(array.shape))


def main_dtype(weights: list[Weight]) -> str | None:
    sizes: Counter[str] = Counter()
    for weight in [weight for weight in weights if weight.role == "parameter"] or weights:
        if trees.is_float(weight.value) and weight.value.dtype.itemsize > 1:
            sizes[trees.dtype_of(weight.value)] += size_of(weight.value)
    return max(sizes, key=sizes.__getitem__, default=None)


def take_model_state(model: Model, shown: Callable[[str], str]) -> ModelState:
    layers = model.met_layers()
    attributes = [_attribute(shown(path), MODE, "mode", training) for path, training in model.modes().items()]
    for weight in model.weights():
        value = weight.value.data if isinstance(weight.value, torch.Tensor) else weight.value
        identity = None if weight.holder is None else id(weight.holder)
        attributes.append(
            _attribute(shown(weight.module), weight.name, weight.role, value, weight.saved, identity)
        )
    for path, layer in layers.items():
        settings = model.settings(path, layer).items()
        attributes += [_attribute(shown(path), name, _role(value), value) for name, value in settings]
    types = {shown(path): layer_type(layer) for path, layer in layers.items()}
    code = functools.partial(code_of, {shown(path): layer for path, layer in layers.items()})
    return ModelState({attribute.path: attribute for attribute in reversed(attributes)}, types, code)


def _role(value: Any) -> Role:
    if generators.is_generator(value):
        return "generator"
    if callable(value) and not isinstance(value, type):
        return "method"
    return "tensor" if any(trees.is_array(leaf) for _, leaf in trees.leaves(value)) else "setting"


def _attribute(
    module: str, name: str, role: Role, value: Any, saved: bool = False, identity: int | None = None
) -> Attribute:
    # The model moves on, so the attribute keeps its own containers.
    kept = trees.mapped(lambda _, leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)
    state = generators.state_of(value) if generators.is_generator(value) else kept
    return Attribute(module, name, role, saved, functools.partial(_read, state), kept, identity)


def _read(value: Any, round_to: str | None) -> Tree:
    tree: Tree = {}
    for path, leaf in trees.leaves(value):
        if trees.is_array(leaf) and round_to and trees.is_float(leaf):
            tree[path] = trees.values_of(rounded(trees.as_tensor(leaf).detach(), round_to))
        elif trees.is_array(leaf) or isinstance(leaf, _PLAIN):
            tree.update({join(path, suffix): item for suffix, item in trees.recorded(leaf).items()})
        elif leaf is None or isinstance(leaf, np.dtype | type):
            tree[path] = Label(getattr(leaf, "__name__", str(leaf)))
        elif isinstance(leaf, functools.partial) or hasattr(leaf, "__name__"):
            name, captured = callable_parts(TORCH, leaf)
            plain = {key: item for key, item in captured.items() if isinstance(item, _PLAIN)}
            tree[path] = Label(name + "".join(f", {key}={item!r}" for key, item in plain.items()))
        else:
            tree[path] = Opaque(type(leaf).__name__)
    return tree


def transplant(pair: AttributePair, model: Model, shown: Callable[[str], str]) -> None:
    """Give a layer the other model's value. One that it has no place for is left out."""
    layers = {shown(path): path for path in model.met_layers()}
    if pair.a is None or pair.a.module not in layers:
        return
    path, name = layers[pair.a.module], pair.a.name
    weight = next((w for w in model.weights() if (w.module, w.name) == (path, name)), None)
    if pair.a.role == "mode":
        model.set_modes({path: bool(pair.a.handle)})
    elif weight is None:
        model.set(path, name, pair.a.handle)
    elif isinstance(values := pair.a.read(None).get(""), Array):
        weight.put(model.engine.like(values.data, weight.value))


def take_structure(model: Model) -> ModelStructure:
    modes, first_paths, tensors = model.modes(), dict[int, str](), {}
    for weight in model.weights():
        tied_to = (
            weight.path if weight.holder is None else first_paths.setdefault(id(weight.holder), weight.path)
        )
        tensors[weight.path] = TensorFacts(
            module=weight.module,
            saved=weight.saved,
            dtype=trees.dtype_of(weight.value),
            device=str(weight.value.device),
            trainable=weight.trainable,
            tied_to=tied_to,
            gradient=0.0,
            handle=weight.holder,
        )
    layers = {
        path: LayerFacts(layer_type(layer), modes.get(path, False), [], False)
        for path, layer in model.layers().items()
    }
    return ModelStructure(layers, tensors, dict(model.engine.environment()), None)
