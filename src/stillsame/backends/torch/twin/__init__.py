"""Runs a model in float32 with another side's weights, its rounding, or a known slip."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stillsame.backends.torch import nested
from stillsame.backends.torch.branch import Branch
from stillsame.backends.torch.run.running import run_once
from stillsame.backends.torch.twin.rounding import RoundingMode
from stillsame.backends.torch.twin.slipping import SlippingMode
from stillsame.core.capabilities.emulation import Emulated, Emulation
from stillsame.core.runner import Inputs, Plan
from stillsame.core.values import join


def emulate(branch: Branch, inputs: Inputs, emulation: Emulation) -> Emulated:
    slipping = SlippingMode(emulation.change)
    with branch.restoring() as active, ExitStack() as stack:
        _put_in(emulation.weights, active.modules)
        given = branch.prepare(inputs)
        slipping.follow(active.modules)
        # Spelled out, all attention has one form: a product, a mask and a softmax.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if emulation.rounding is not None:
            tensors = nested.tensors((given.args, given.kwargs)).values()
            stack.enter_context(RoundingMode(emulation.rounding, active.modules.values(), tensors))
        stack.enter_context(slipping)
        run = run_once(
            branch.model,
            active.modules,
            given,
            Plan("plain"),
            torch.float32,
            gradients=False,
            native_layers=set(),
        )
    return Emulated(run, tuple(slipping.sites))


def _put_in(weights: Mapping[str, NDArray[Any]], modules: dict[str, nn.Module]) -> None:
    """A weight that is tied to a given one follows it, unless it is given too."""
    held = {
        join(path, name): (module, name, tensor)
        for path, module in (modules.items() if weights else ())
        for name, tensor in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        )
    }
    tied = {id(held[path][2]): values for path, values in weights.items()}
    for path, (module, name, old) in held.items():
        if (values := weights.get(path, tied.get(id(old)))) is not None:
            writable = values if values.flags.writeable else values.copy()
            new = torch.from_numpy(writable).to(old.device, torch.float32).reshape(old.shape)
            setattr(module, name, nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new)
