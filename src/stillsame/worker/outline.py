"""A model's tree and the forms of its tensors, with no values: what `summary` is made from."""

from __future__ import annotations

from typing import Any

from ..portable import nested
from ..portable.framework import Framework
from ..portable.values import is_array


def form_of(framework: Framework, tensor: Any) -> dict[str, Any]:
    """The arguments of `core.capabilities.summary.TensorSpec.of`."""
    if not isinstance(tensor, framework.tensor_type):
        return {"shape": list(tensor.shape), "dtype": tensor.dtype.name}
    place = {"dtype": framework.dtype(tensor), "device": framework.device(tensor)}
    return {"identity": framework.memory(tensor), "shape": list(tensor.shape), **place}


def outline_of(framework: Framework, modules: dict[str, Any]) -> dict[str, Any]:
    paths = {id(module): path for path, module in modules.items()}

    def layer(module: Any) -> dict[str, Any]:
        held = framework.held(module).items()
        return {
            "type": framework.layer_type(module),
            "training": framework.is_training(module),
            "children": [paths[id(framework.unwrapped(c))] for c in framework.children(module).values()],
            "held": {
                name: {**item._asdict(), "tensor": None if item.lazy else form_of(framework, item.tensor)}
                for name, item in held
                if item.lazy or item.tensor is not None
            },
            "loose": {
                name: [
                    form_of(framework, leaf) for _, leaf in nested.leaves(value) if is_array(framework, leaf)
                ]
                for name, value in framework.attributes(module).items()
            },
        }

    return {path: layer(module) for path, module in modules.items()}
