"""Runs a file's settings and tensors in transformers, in float32.

A weight is dequantised when its layer asks for it and dropped afterwards, so the twin takes no memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize

from stillsame.backends.gguf.architectures import Architecture, Settings
from stillsame.backends.gguf.contents import Contents, Link
from stillsame.backends.gguf.settings import configured
from stillsame.core.tensors import Values
from stillsame.errors import StepFailed, one_line, raise_if_out_of_resources

Rows = Sequence[Sequence[int]]

# Logits are kept for so many positions, which is 300 MB with the largest vocabularies.
MOST_POSITIONS = 384


@contextmanager
def failing_as_a_step() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises every type of exception for a setting that it refuses
        raise_if_out_of_resources(error)
        raise StepFailed(f"transformers cannot run the file's contents ({one_line(error, 160)})") from error


def hollow(model_class: Any, config: Any) -> Any:
    """With real buffers, and parameters that take no memory."""

    def to_meta(module: torch.nn.Module, name: str, value: torch.nn.Parameter) -> Any:
        return value if value.is_meta else torch.nn.Parameter(value.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng([]), torch.device("cpu"):
        return model_class(config).eval()


class _Read(torch.nn.Module):
    def __init__(self, read: Callable[[], Values], take_gradient: Callable[[Values], None] | None) -> None:
        super().__init__()
        self._read, self._take_gradient = read, take_gradient

    def forward(self, hollow: torch.Tensor) -> torch.Tensor:
        weight = torch.from_numpy(self._read())
        if self._take_gradient is not None:
            weight.requires_grad_().register_post_accumulate_grad_hook(
                partial(_hand_over, self._take_gradient)
            )
        return weight


def _hand_over(take: Callable[[Values], None], weight: Any) -> None:
    take(weight.grad.numpy())
    weight.grad = None


@dataclass(frozen=True)
class Twin:
    model_class: Any
    config: Any
    architecture: Architecture
    links: Mapping[str, Link]

    def model(self, contents: Contents, gradients: Callable[[str, Values], None] | None = None) -> Any:
        """A backward pass calls `gradients` for each tensor, with its gradient in the file's layout."""
        with failing_as_a_step():
            model = hollow(self.model_class, configured(self.config, contents.settings, self.architecture))
            held: dict[str, list[str]] = {}
            for tensor, link in self.links.items():
                held.setdefault(link.parameter, []).append(tensor)
            for path, tensors in held.items():
                holder, _, name = path.rpartition(".")
                module = model.get_submodule(holder)
                if name == "bias" and tensors[0] not in contents.tensors:
                    module.register_parameter(name, None)
                    continue
                if lacking := [tensor for tensor in tensors if tensor not in contents.tensors]:
                    raise StepFailed(f"there is no {lacking[0]}")
                values = partial(self._values, contents, tensors, getattr(getattr(module, name), "ndim", 1))
                read = _Read(values, gradients and partial(self._by_tensor, gradients, tensors))
                module.register_parameter(name, torch.nn.Parameter(torch.empty(0, device="meta")))
                parametrize.register_parametrization(module, name, read, unsafe=True)
        return model

    def _values(self, contents: Contents, names: list[str], axes: int) -> Values:
        parts = [self.links[name].layout.restored(contents.tensors[name].values()) for name in names]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return whole.reshape((1,) * (axes - whole.ndim) + whole.shape)  # a file drops leading axes of one

    def _by_tensor(self, take: Callable[[str, Values], None], names: list[str], gradient: Values) -> None:
        for name, part in zip(names, np.split(gradient, 2, 1) if names[1:] else [gradient], strict=True):
            take(name, replace(self.links[name].layout, offset=0.0).stored(part))

    def logits(self, contents: Contents, rows: Rows) -> Values:
        return logits_of(self.model(contents), rows)

    def rebuilt(self, source: Any, settings: Settings) -> Any:
        """A plain model with these settings that shares the source's parameters."""
        with failing_as_a_step():
            model = hollow(self.model_class, configured(self.config, settings, self.architecture))
            model.load_state_dict(source.state_dict(), strict=False, assign=True)
            return model.to(source.device)


def kept_positions(rows: Rows) -> Values:
    """Among the tokens of all the rows, joined."""
    total = sum(map(len, rows))
    return np.linspace(0, total - 1, min(total, MOST_POSITIONS)).round().astype(np.int64)


def logits_of(model: Any, rows: Rows) -> Values:
    with failing_as_a_step(), torch.no_grad():
        return forward(model, rows).numpy()


def forward(model: Any, rows: Rows) -> torch.Tensor:
    """One row of logits for each of the `kept_positions`."""
    width = max(map(len, rows))
    # Padding on the right needs no mask, as no token looks ahead.
    ids = torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device="cpu")
    real = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]

    def keep(module: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        return arguments[0][real][kept_positions(rows)][None]

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0]
    return logits
