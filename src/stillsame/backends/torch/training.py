"""A few steps of training, with no data or loss of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.state.snapshot import is_large_and_plain
from stillsame.errors import NothingToCheck

# Each step moves each weight by this share of its tensor's size: plain in bfloat16, and safe.
_STEP = 0.02
_SMALLEST_SIZE = 0.05
_PIECE, _PIECE_ON_ACCELERATOR = 2**17, 2**22

_Step = tuple[nn.Parameter, torch.Tensor]


def projection_loss(outputs: Any) -> torch.Tensor | None:
    """A random direction through every output that has a gradient."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for tensor in nested.tensors(outputs).values():
        if tensor.requires_grad and tensor.layout == torch.strided and not tensor.is_nested:
            values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()
            direction = torch.randn(values.shape[-2:], generator=generator, dtype=torch.float32, device="cpu")
            terms.append((values.nan_to_num(0, 0, 0) * direction.to(values.device)).sum().cpu())
    return torch.stack(terms).sum() if terms else None


def differentiable(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Around a forward and backward pass: cuDNN's recurrent layers refuse the latter in eval mode."""
    refuses = any(isinstance(module, nn.RNNBase) and not module.training for module in modules)
    return private.without_cudnn() if refuses else nullcontext()


def backward_only(outputs: Any, modules: Iterable[nn.Module]) -> None:
    """The backward pass of a training step, with no gradient kept."""
    parameters = [p for module in modules for p in module.parameters(recurse=False) if p.requires_grad]
    if parameters and (loss := projection_loss(outputs)) is not None:
        torch.autograd.grad(loss, parameters, allow_unused=True)


def train(model: nn.Module, forward: Callable[[], Any], steps: int, *, gradients: bool) -> None:
    """Steps along the gradient's sign, which needs no optimizer state, or else in random directions."""
    # Listed before any forward pass, as an optimizer would: a model may swap them as it runs.
    parameters = [p for p in model.parameters() if p.requires_grad and p.is_floating_point()]
    if not parameters:
        raise NothingToCheck("the model has no trainable parameters")
    for _ in range(steps):
        signs = _gradient_signs(parameters, forward) if gradients else _random_signs(parameters, forward)
        for parameter, sign in signs:
            with torch.no_grad():
                size = max(_mean_size(parameter), _SMALLEST_SIZE)
                if is_large_and_plain(parameter):  # in pieces: torch would first cast all the signs
                    for part, its in _pieces(parameter, sign):
                        part.sub_(its, alpha=_STEP * size)
                else:
                    parameter.sub_(sign, alpha=_STEP * size)


def _mean_size(parameter: torch.Tensor) -> float:
    if not is_large_and_plain(parameter):
        return float(parameter.abs().mean())
    return float(parameter.view(-1)[:: max(parameter.numel() // _PIECE, 1)].abs().mean())


def _sign(parameter: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    if not is_large_and_plain(parameter):
        return direction.to_dense().nan_to_num_().sign_()
    signs = torch.empty_like(parameter, dtype=torch.int8, requires_grad=False)
    for its, part in _pieces(signs, direction.to_dense()):
        its.copy_(part.nan_to_num_().sign_())
    return signs


def _pieces(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """On a CPU, pieces that stay in the cache from one operation to the next."""
    size = _PIECE if a.device.type == "cpu" else _PIECE_ON_ACCELERATOR
    return zip(a.view(-1).split(size), b.reshape(-1).split(size), strict=True)


def _random_signs(parameters: list[nn.Parameter], forward: Callable[[], Any]) -> Iterator[_Step]:
    with torch.no_grad():
        forward()
    return ((p, _sign(p, torch.randn_like(p))) for p in parameters if p.numel())


def _gradient_signs(parameters: list[nn.Parameter], forward: Callable[[], Any]) -> list[_Step]:
    signs: dict[int, _Step] = {}

    def take(parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None and parameter.numel():
            signs[id(parameter)] = parameter, _sign(parameter, gradient)

    with torch.enable_grad():
        loss = projection_loss(forward())
    if loss is None:
        raise RuntimeError("no output has a gradient")
    with ExitStack() as hooks:
        # A large gradient is reduced to its sign at once, so that they are never all held together.
        for parameter in (p for p in parameters if is_large_and_plain(p) and p.requires_grad):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
        loss.backward()
    for parameter in parameters:
        take(parameter)
    return list(signs.values())
