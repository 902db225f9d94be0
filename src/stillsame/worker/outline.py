"""A model's tree and the forms of its tensors, with no values: what `summary` is made from."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..portable import nested
from ..portable.framework import Framework
from ..portable.values import is_array


def form_of(framework: Framework, tensor: Any) -> dict[str, Any]:
    if isinstance(tensor, np.ndarray):
        return {"memory": id(tensor), "shape": tensor.shape, "dtype": "numpy", "device": "cpu"}
    place = {"dtype": framework.dtype(tensor), "device": framework.device(tensor)}
    return {"memory": framework.memory(tensor), "shape": list(tensor.shape), **place}


def outline_of(framework: Framework, modules: dict[str, Any]) -> dict[str, Any]:
    paths = {id(module): path for path, module in modules.items()}

    def layer(module: Any) -> dict[str, Any]:
        held = framework.held(module).items()
        return {
            "type": framework.layer_type(module),
            "training": framework.is_training(module),
            "children": {
                name: paths[id(framework.unwrapped(child))]
                for name, child in framework.children(module).items()
            },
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
