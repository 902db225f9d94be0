"""Facts about a model that need no values: its dtype and device, its environment, and its outline."""

from __future__ import annotations

import platform
import sys
from collections import Counter
from typing import Any

import numpy as np

from ..portable import nested, reachable
from ..portable.framework import Framework, is_float
from ..portable.values import is_array


def size_of(tensor: Any) -> int:
    return int(np.prod(tuple(tensor.shape), dtype=np.int64))


def placement(framework: Framework, modules: dict[str, Any]) -> tuple[str | None, str]:
    """The dtype and the device of most of its weights."""
    held = list(reachable.held_in(framework, modules).values())
    dtypes: Counter[str] = Counter()
    devices: Counter[str] = Counter()
    for item in [item for item in held if item.role == "parameter"] or held:
        devices[framework.device(item.tensor)] += size_of(item.tensor)
        if is_float(framework.dtype(item.tensor)):
            dtypes[framework.dtype(item.tensor)] += size_of(item.tensor)
    return max(dtypes, key=dtypes.__getitem__, default=None), max(
        devices, key=devices.__getitem__, default="cpu"
    )


def describe(framework: Framework, modules: dict[str, Any]) -> dict[str, str]:
    definers = {kind.__module__.partition(".")[0] for m in modules.values() for kind in type(m).__mro__}
    names = sorted({framework.name, "numpy", *definers})
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    device = placement(framework, modules)[1]
    return {
        "framework": framework.name,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{name: str(version) for name, version in versions.items() if isinstance(version, str)},
        "device": device,
        **framework.environment(device),
    }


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
