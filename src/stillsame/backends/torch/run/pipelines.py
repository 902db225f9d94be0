"""Gets between a function's own preprocessing and its network: a torch module, or an ONNX Runtime session."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.run import calling
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree

Edit = Callable[[dict[str, Any]], dict[str, Any]]
"""From a network's arguments by name to those that it is to get."""


def is_raw(inputs: Inputs) -> bool:
    """Text, paths, pictures and pixels are. Tensors are past preprocessing."""
    values = [*inputs.args, *inputs.kwargs.values()]
    arrays = (value for value in values if hasattr(value, "dtype"))
    return bool(values) and not nested.tensors(values) and all(x.dtype == np.uint8 for x in arrays)


def intercepted(function: Any, edit: Edit) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _first_network(edit):
            return function(*args, **kwargs)

    return call


def keeping(seen: Tree) -> Edit:
    def keep(arguments: dict[str, Any]) -> dict[str, Any]:
        seen.update(Copier().tree({n: x for n, x in arguments.items() if hasattr(x, "shape")}))
        return arguments

    return keep


def putting_in(values: Tree) -> Edit:
    def like(own: Any, new: Array) -> Any:
        if not isinstance(own, torch.Tensor):
            return new.data.astype(own.dtype)
        return torch.from_numpy(new.data.copy()).to(own.device, own.dtype)

    return lambda given: {
        name: like(own, new) if isinstance(new := values.get(name), Array) else own
        for name, own in given.items()
    }


@contextmanager
def _first_network(edit: Edit) -> Iterator[None]:
    """The classes are as they were before that network runs, so a compiler never sees them patched."""
    thread, patches = threading.get_ident(), ExitStack()
    call_module = nn.Module.__call__

    def module_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # torchvision's transforms are modules too, with no weights.
        if threading.get_ident() == thread and next(module.parameters(), None) is not None:
            patches.close()
            named = edit({str(n): x for n, x in calling.by_name(module, Inputs(args, kwargs)).items()})
            args, kwargs = tuple(named.values())[: len(args)], {name: named[name] for name in kwargs}
        return call_module(module, *args, **kwargs)

    with patches:
        patches.enter_context(mock.patch.object(nn.Module, "__call__", module_call))
        if session_class := getattr(sys.modules.get("onnxruntime"), "InferenceSession", None):
            run_session = session_class.run

            def session_run(
                session: Any, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any
            ) -> Any:
                if threading.get_ident() == thread:
                    patches.close()
                    input_feed = edit(dict(input_feed))
                return run_session(session, output_names, input_feed, *args, **kwargs)

            patches.enter_context(mock.patch.object(session_class, "run", session_run))
        yield
