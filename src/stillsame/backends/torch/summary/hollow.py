"""Runs operators on shapes alone.

A hollow tensor has a shape and a dtype but no values, and says that it is on the CPU, since much code
refuses the meta device. Small tensors that depend on no weight keep real values beside the hollow ones:
masks, positions and lengths steer ordinary models, and torch's own fake tensors would lose them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import is_inexact

_MOST_REAL_ELEMENTS = 2**22
_VALUE_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# These read memory without passing an operator.
_READERS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr")


class NeedsValues(RuntimeError):
    """The model asked for values that only real arithmetic gives."""


class Hollow(private.Valueless):
    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _inferred(func, args, kwargs or {}, lambda _: False)


def keeps_values(tensor: torch.Tensor) -> bool:
    """For an input or a tensor of the model: is it small enough, and of a kind that may steer the model?"""
    if tensor.is_meta or isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.numel() <= (1 if is_inexact(tensor.dtype) else _MOST_REAL_ELEMENTS)


def hollow_copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        kind: Any = type(tensor)
        lazy: torch.Tensor = kind(tensor.requires_grad, device="meta", dtype=tensor.dtype)
        return lazy
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NeedsValues("sparse, nested and quantized tensors cannot be replaced by shapes")
    new = tensor.detach().to("cpu", dtype, copy=True) if keeps_values(tensor) else Hollow.like(tensor, dtype)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(new, tensor.requires_grad)
    return new.requires_grad_(tensor.requires_grad)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in optree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _on_meta(func: Any, args: Any, kwargs: Any, stays: Callable[[torch.Tensor], bool]) -> tuple[Any, Any]:
    """The operator's result on the meta device, and the argument behind each meta tensor that it took."""
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def meta(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("meta")
        if not isinstance(leaf, torch.Tensor) or stays(leaf):
            return leaf
        twin = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
        originals[id(twin)] = twin, leaf
        return twin

    with private.without_modes():
        args, kwargs = optree.tree_map(meta, (args, kwargs))  # type: ignore[arg-type]
        return func(*args, **kwargs), originals


def _inferred(func: Any, args: Any, kwargs: Any, is_known: Callable[[torch.Tensor], bool]) -> Any:
    written = set(map(id, private.written_tensors(func, args, kwargs)))

    def steers(tensor: torch.Tensor) -> bool:
        return is_known(tensor) and not is_inexact(tensor.dtype) and id(tensor) not in written

    try:
        result, originals = _on_meta(func, args, kwargs, lambda _: False)
    except Exception:
        if not any(map(steers, _tensors((args, kwargs)))):
            raise
        # The shape may follow from the values of a mask or of lengths.
        result, originals = _on_meta(func, args, kwargs, steers)

    def returned(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_meta:
            return leaf
        if id(leaf) not in originals or not written:
            return Hollow.like(leaf)
        original = originals[id(leaf)][1]
        if (original.shape, original.stride()) != (leaf.shape, leaf.stride()):
            if not isinstance(original, Hollow):
                raise NeedsValues(f"{private.operator_name(func)} reshapes a real tensor in place")
            original.data = Hollow.like(leaf)
        return original

    return optree.tree_map(returned, result)


class ShapesOnly(private.OperatorMode):
    """Never writes into `held`, the tensors of the model, and computes only with the small ones."""

    def __init__(self, held: Iterable[torch.Tensor]) -> None:
        super().__init__()
        # By storage, so that views follow. The tensors are kept so that no key is used again.
        self._held = {private.storage_key(t): t for t in held if not nn.parameter.is_lazy(t)}
        self._unknown = {key: tensor for key, tensor in self._held.items() if not keeps_values(tensor)}
        self.wanted: str | None = None
        """The first request for values that was refused. The model may have caught the exception."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with _NoReading(self), self:
            yield

    def is_known(self, tensor: torch.Tensor) -> bool:
        valueless = isinstance(tensor, Hollow) or tensor.is_meta
        return not valueless and private.storage_key(tensor) not in self._unknown

    def refusal(self, request: str) -> NeedsValues:
        self.wanted = self.wanted or request
        return NeedsValues(f"{request} needs real values")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        taken, written = _tensors((args, kwargs)), private.written_tensors(func, args, kwargs)
        if any(map(nn.parameter.is_lazy, taken)):  # it is being given its size
            return func(*args, **kwargs)
        harmless = not any(private.storage_key(tensor) in self._held for tensor in written)
        known = all(map(self.is_known, taken))
        if known and harmless and (written or private.is_view(func) or _is_cheap(func, args, kwargs)):
            return func(*args, **kwargs)
        try:
            result = _inferred(func, args, kwargs, self.is_known)
        except Exception as error:
            if any(tag in private.tags(func) for tag in _VALUE_TAGS):
                name = private.operator_name(func)
                raise self.refusal(".item() or an if" if "scalar" in name else name) from error
            raise
        self._unknown.update((private.storage_key(t), t) for t in written if self.is_known(t))
        return result


def _is_cheap(func: Any, args: Any, kwargs: Any) -> bool:
    if kwargs.get("device") == torch.device("meta"):  # a lazy layer is being built
        return True
    try:
        result, _ = _on_meta(func, args, kwargs, lambda _: False)
    except Exception:  # the size depends on the values; if the call is at fault, the real one raises too
        return True
    return all(tensor.numel() <= _MOST_REAL_ELEMENTS for tensor in _tensors(result))


class _NoReading(TorchFunctionMode):
    def __init__(self, shapes: ShapesOnly) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READERS and not self._shapes.is_known(args[0]):
            raise self._shapes.refusal(f".{name}()")
        return func(*args, **(kwargs or {}))
