"""A few steps of training, with no data or loss of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.errors import NotApplicable

# Each step moves each weight by this share of its tensor's size: plain in bfloat16, and safe.
_STEP = 0.02
_SMALLEST_SIZE = 0.05


def stand_in_loss(outputs: Any) -> torch.Tensor | None:
    """A random direction through every output that has a gradient."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for tensor in nested.tensors(outputs).values():
        if tensor.requires_grad and tensor.layout == torch.strided and not tensor.is_nested:
            values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()
            direction = torch.randn(values.shape[-2:], generator=generator, dtype=torch.float32, device="cpu")
            terms.append((values.nan_to_num(0, 0, 0) * direction.to(values.device)).sum().cpu())
    return torch.stack(terms).sum() if terms else None


def backward_only(outputs: Any, modules: Iterable[nn.Module]) -> None:
    """The backward pass of a training step, with no gradient kept."""
    parameters = [p for module in modules for p in module.parameters(recurse=False) if p.requires_grad]
    if parameters and (loss := stand_in_loss(outputs)) is not None:
        torch.autograd.grad(loss, parameters, allow_unused=True)


def train(model: nn.Module, forward: Callable[[], Any], steps: int, *, gradients: bool) -> None:
    """Steps along the gradient's sign, which needs no optimizer state, or else in random directions."""
    # Listed before any forward pass, as an optimizer would: a model may swap them as it runs.
    parameters = [p for p in model.parameters() if p.requires_grad and p.is_floating_point()]
    if not parameters:
        raise NotApplicable("the model has no trainable parameters")
    for _ in range(steps):
        with torch.set_grad_enabled(gradients):
            loss = stand_in_loss(forward())
        if gradients and loss is None:
            raise RuntimeError("no output has a gradient")
        if loss is not None and gradients:
            loss.backward()
        with torch.no_grad():
            for parameter in parameters:
                direction = parameter.grad if gradients else torch.randn_like(parameter)
                parameter.grad = None
                if direction is not None and parameter.numel():
                    size = max(float(parameter.abs().mean()), _SMALLEST_SIZE)
                    parameter.sub_(direction.to_dense().nan_to_num_().sign_(), alpha=_STEP * size)
