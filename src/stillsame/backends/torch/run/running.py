"""One watched call of a model that is already in the wanted state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import Copier
from stillsame.backends.torch.float64.islands import raised_by_extension
from stillsame.backends.torch.float64.precision import Precision
from stillsame.backends.torch.run import calling, sources
from stillsame.backends.torch.run.lookups import BoundsCheck
from stillsame.backends.torch.run.operator_log import OperatorLog
from stillsame.backends.torch.run.recorder import Recorder
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.backends.torch.state.device_maps import load_unwatched
from stillsame.backends.torch.training import backward_only, differentiable
from stillsame.core.run import ROOT, Arithmetic, Call, Run
from stillsame.core.runner import Inputs, Plan


def run_once(
    model: Callable[..., Any],
    modules: dict[str, nn.Module],
    inputs: Inputs,
    plan: Plan,
    dtype: torch.dtype | None,
    *,
    gradients: bool,
    native_layers: set[type],
) -> Run:
    """The model may write into `inputs`. A class whose extension refuses float64 joins `native_layers`."""
    copier, top = Copier(), modules.get("")
    kind = layer_type(top) if top is not None else "function"
    source = sources.definition(top if isinstance(model, nn.Module) else model)
    root = Call(ROOT, kind, source, None, copier.tree(calling.by_name(model, inputs)))
    recorder = Recorder(root, plan, copier)
    if plan.watch_inputs:
        recorder.watch(calling.by_name(model, inputs))
    given = nested.tensors((inputs.args, inputs.kwargs)).values()
    precision, log = None, OperatorLog(lambda: recorder.running, plan.edits.rewrites)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(gradients or any(t.requires_grad for t in given)))
        if gradients:
            stack.enter_context(differentiable(modules.values()))
        if plan.bounds:
            stack.enter_context(BoundsCheck(mend=plan.bounds == "mend"))
        if plan.layers or plan.precision != "native":
            stack.enter_context(private.without_compilation())
        if plan.precision != "native":
            load_unwatched(modules.values())
            input_dtypes = (tensor.dtype for tensor in given if tensor.is_floating_point())
            precision = Precision(plan, dtype or next(input_dtypes, torch.get_default_dtype()))
            precision.follow(recorder)
            if native_layers:
                precision.run_natively(modules, native_layers)
        if plan.layers:
            recorder.attach(modules)
        try:
            if precision:
                inputs = calling.copied(inputs, precision.lifted_input)
                stack.enter_context(precision.active())
            if plan.operators:  # entered last, so that it sees each operator as the model wrote it
                stack.enter_context(log).add_inputs((inputs.args, inputs.kwargs))
            output = recorder.record(lambda: model(*inputs.args, **inputs.kwargs))
            if plan.backward:
                backward_only(output, modules.values())
        except Exception as error:  # whatever the model raises is a finding about the model
            failure = sources.failure_of(error, modules)
            if precision and failure.where is not None and raised_by_extension(error):
                native_layers.add(type(modules[failure.where]))
            return Run(root, failure)
    arithmetic = precision.arithmetic() if precision else Arithmetic()
    return Run(root, arithmetic=arithmetic, operators=log.operators, written_inputs=recorder.written_inputs)
