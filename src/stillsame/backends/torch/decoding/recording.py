"""Records what a decoding loop gives a model and gets back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.decoding.values import as_array, logits_in
from stillsame.backends.torch.run import sources
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.capabilities.decoding import LayerResult, Pass, Position

# Speculative decoding reads several positions of one pass.
_LAST_POSITIONS = 16
_MOST_VALUES = 2**26
_HALF = (torch.bfloat16, torch.float16)


class Recording:
    def __init__(self, modules: dict[str, nn.Module], root: nn.Module) -> None:
        self._modules = {p: m for p, m in modules.items() if not isinstance(m, torch.jit.ScriptModule)}
        self._root = root
        self._layers: list[LayerResult] = []
        self._running: list[tuple[str, list[NDArray[Any]]]] = []
        self._layers_of_pass: int | None = None
        self._values = 0
        self.passes: list[Pass] = []

    @property
    def complete(self) -> bool:
        return self._values <= _MOST_VALUES

    @contextmanager
    def attached(self, layers_of_pass: int | None = None, position: Position | None = None) -> Iterator[None]:
        self._layers_of_pass = layers_of_pass
        with ExitStack() as hooks, private.without_compilation():
            if position is not None:
                module, correct = self._modules[position.path], partial(self._correct_position, position)
                hooks.enter_context(module.register_forward_pre_hook(correct, with_kwargs=True))
            for path, module in self._modules.items() if layers_of_pass is not None else ():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._leave))
            hooks.enter_context(self._root.register_forward_hook(self._passed, with_kwargs=True))
            yield

    def _passed(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        logits = logits_in(output)
        if logits is None or logits.ndim > 3 or not self.complete:
            return
        named = (kwargs.get("decoder_input_ids"), kwargs.get("input_ids"), *args, *kwargs.values())
        ids = next((value for value in named if _counts(value)), None)
        batch = len(ids) if ids is not None and ids.ndim == 2 else 1
        rows = (
            logits
            if logits.ndim == 3
            else logits.reshape(batch if len(logits) == batch else 1, -1, logits.shape[-1])
        )
        kept = as_array(rows[:, -_LAST_POSITIONS:])
        self._values += kept.size
        fed = None if ids is None else [tuple(row) for row in ids.reshape(batch, -1).tolist()]
        self.passes.append(Pass(fed, kept, self._layers))
        self._layers = []

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if len(self.passes) == self._layers_of_pass:
            self._running.append((path, [_copy(t) for t in (*args, *kwargs.values()) if torch.is_tensor(t)]))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if len(self.passes) != self._layers_of_pass:
            return
        path, given = self._running.pop()
        if (first := next(iter(nested.tensors(output).values()), None)) is not None:
            parent = self._running[-1][0] if self._running else ""
            facts = layer_type(module), sources.definition(module)
            self._layers.append(LayerResult(path, parent, *facts, given, _copy(first)))

    def _correct_position(self, position: Position, module: nn.Module, args: Any, kwargs: Any) -> Any:
        later = len(self.passes) - position.from_pass
        tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        if later < 0 or position.argument >= len(tensors) or not _counts(old := tensors[position.argument]):
            return None
        new = (
            old + (position.value + later - old[..., -1:] if old.ndim else position.value + later - old)
        ).clamp(min=0)
        return tuple(new if v is old else v for v in args), {
            k: new if v is old else v for k, v in kwargs.items()
        }


class HalfPrecision(private.WatchingMode):
    """Sees whether a loop computes in 16 bits."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype in _HALF:
            self.dtypes.add(result.dtype)
        return result


def _counts(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64) and value.numel() > 0


def _copy(tensor: torch.Tensor) -> NDArray[Any]:
    return np.array(tensor.tolist()) if _counts(tensor) else as_array(tensor)
