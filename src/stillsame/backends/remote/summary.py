"""`summary` for the worker's model: a skeleton of it is built here, and listed like any other."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.remote.runner import RemoteRunner
from stillsame.backends.torch import private
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.summary import listed
from stillsame.backends.torch.summary.fitting import Fit
from stillsame.backends.torch.summary.watch import Seen
from stillsame.core.runner import Inputs, Plan
from stillsame.core.values import Array, join
from stillsame.errors import UsageError
from stillsame.report.summary import Summary, TensorForm


class _Placed:
    """A tensor with one value behind it, which names the device that its original is on."""

    place: torch.device

    @property
    def device(self) -> torch.device:
        return self.place

    @property
    def is_cpu(self) -> bool:
        return self.place.type == "cpu"


class _Weight(_Placed, nn.Parameter):  # type: ignore[override]
    pass


class _Other(_Placed, torch.Tensor):  # type: ignore[override]
    pass


def summarise(runner: RemoteRunner, inputs: Inputs | None) -> Summary:
    private.require_basics()
    outline, forms = runner.ask("listing the layers", "outline", inputs=inputs and runner.link.sent(inputs))
    modules = _skeleton(outline)
    arguments = {path: _tensor(form) for path, form in forms.items()}
    seen = (
        Seen("not-run")
        if inputs is None
        else _shapes(runner, inputs, Fit.of(modules), list(arguments.values()))
    )
    return listed(modules, seen, None if inputs is None else arguments)


def _shapes(runner: RemoteRunner, inputs: Inputs, fit: Fit, given: list[torch.Tensor]) -> Seen:
    if any(fit.other_dtype(tensor) or fit.other_device(tensor, given) for tensor in given):
        # Copies go by value, and the worker puts those on the model's device.
        inputs = calling.copied(inputs, lambda tensor: tensor.to(fit.dtype_for(tensor)))
    run, seen = runner.run(inputs, Plan(layers=True)), Seen("real-run")
    for call in run.root.walk():
        seen.calls[call.key.path] += 1
        outputs = (call.outputs or {}).items()
        arrays = {p: x for p, x in outputs if isinstance(x, Array) and not p.startswith("arguments")}
        known = seen.outputs.setdefault(call.key.path, [])
        forms = (TensorForm(path, list(array.data.shape), array.dtype) for path, array in arrays.items())
        known += [form for form in forms if form not in known]
        if not call.children:
            seen.output_bytes += sum(x.data.size * getattr(torch, x.dtype).itemsize for x in arrays.values())
    if run.failure is None:
        return replace(seen, built=_built(runner, inputs))
    if mistake := runner.call_mistake(inputs, run.failure.error, rank=True):
        raise UsageError(f"the model cannot be called: {mistake}")
    place = f" (in {run.failure.where})" if run.failure.where else ""
    note = f"The model stopped, so later layers have no shapes: {run.failure.error.rstrip('.')}{place}."
    return replace(seen, failure=run.failure, notes=[note])


def _built(runner: RemoteRunner, inputs: Inputs) -> dict[str, int]:
    """The number of elements that a call gives to each tensor, if any is lazy."""
    ready = runner.initialised(inputs)
    if not isinstance(ready, RemoteRunner) or ready is runner:
        return {}
    layers = ready.ask("listing the layers", "outline", inputs=None)[0].items()
    held = (
        (join(path, name), item["tensor"]) for path, layer in layers for name, item in layer["held"].items()
    )
    return {path: math.prod(form["shape"]) for path, form in held if form}


def _tensor(form: dict[str, Any], kind: Any = _Other, *, trainable: bool = False) -> Any:
    if form["dtype"] == "numpy":
        return np.broadcast_to(0, form["shape"])
    data = torch.zeros((), dtype=getattr(torch, form["dtype"], torch.uint8)).expand(form["shape"])
    tensor: Any = private.as_subclass(kind, data, trainable and data.is_floating_point())
    tensor.place = torch.device(form["device"])
    return tensor


def _skeleton(outline: dict[str, Any]) -> dict[str, nn.Module]:
    modules = {path: type(layer["type"], (nn.Module,), {})() for path, layer in outline.items()}
    made: dict[int, Any] = {}
    for path, layer in outline.items():
        module = modules[path]
        module.training = layer["training"]
        private.table_of_children(module).update({name: modules[c] for name, c in layer["children"].items()})
        for name, held in layer["held"].items():
            form, is_parameter = held["tensor"], held["role"] == "parameter"
            if form is None:
                tensor = (nn.UninitializedParameter if is_parameter else nn.UninitializedBuffer)(
                    held["trainable"]
                )
            else:
                new = _tensor(form, _Weight if is_parameter else _Other, trainable=held["trainable"])
                tensor = made.setdefault(form["memory"], new)
            private.register(module, name, tensor, parameter=is_parameter, saved=held["saved"])
    for path, layer in outline.items():
        for name, forms in layer["loose"].items():
            if forms:
                vars(modules[path])[name] = [made.setdefault(form["memory"], _tensor(form)) for form in forms]
    return modules
