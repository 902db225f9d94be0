"""Islands: the parts of a widened run that have no wide form, and so run in their own dtypes.

What goes in is narrowed and what comes out is widened again. A perturbed run moves both by a rounding,
which measures how much of a gap the island explains.
"""

from __future__ import annotations

import dis
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import dtype_name, is_inexact
from stillsame.backends.torch.float64.tensors import WideTensors, each, inexact_tensors, is_wrapper
from stillsame.backends.torch.run.recorder import hooks, inner_modules
from stillsame.core.run import Island
from stillsame.core.values import unit_roundoff

_TORCHS_OWN = frozenset({"aten", "prims", "prim", "higher_order", "profiler"})


def is_extension(operator: Any) -> bool:
    """A custom operator. It may hand its operands' addresses to code that trusts their dtype."""
    return getattr(operator, "namespace", "aten") not in _TORCHS_OWN and not private.is_collective(operator)


def raised_by_extension(error: BaseException) -> bool:
    """By a compiled function that Python called directly: no mode sees those, so they meet wide tensors."""
    frames, last = list(traceback.walk_tb(error.__traceback__)), error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or any(frame.f_code.co_name == "__torch_function__" for frame, _ in frames):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]].startswith(("CALL", "PRECALL"))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


class Islands:
    def __init__(self, tensors: WideTensors) -> None:
        self._tensors = tensors
        self._default = torch.get_default_dtype()
        self.found: set[Island] = set()
        self.where: Callable[[], str] = str
        self.quantised = False
        self.inside = False
        """The modes let everything pass."""

    def _switch(self, *, inside: bool) -> None:
        self.inside = inside
        torch.set_default_dtype(self._default if inside else self._tensors.wide(self._default))

    @contextmanager
    def natively(self) -> Iterator[None]:
        before = self.inside
        self._switch(inside=True)
        try:
            yield
        finally:
            self._switch(inside=before)

    def _narrow_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        tensors = self._tensors
        if tensor.is_complex() and tensors.was_made(tensor) and tensors.own != torch.float64:
            return torch.complex64
        return tensors.native_dtype(tensor)

    def _narrowed(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        constants = self._tensors.constants
        if tensor.dtype == dtype or is_wrapper(tensor):
            return tensor
        if constants and dtype.itemsize > 1 and tensor.dtype == torch.float64:
            tensor = constants.kernel_operand(tensor, dtype)
        return tensor.to(dtype)

    def _note(self, name: str, tensors: list[torch.Tensor], *, by_address: bool = False) -> None:
        """Going down to 8 bits is quantising, which no allowance for rounding covers."""
        self.quantised |= any(tensor.dtype.itemsize == 1 for tensor in tensors)
        dtypes = (dtype_name(tensor.dtype.to_real()) for tensor in tensors if tensor.dtype.itemsize > 1)
        if (narrowest := max(dtypes, key=unit_roundoff, default="float64")) != "float64":
            self.found.add(Island(name, narrowest, self.where(), by_address))

    def call(
        self,
        name: str,
        func: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        written: Collection[torch.Tensor] = (),
        dtype: torch.dtype | None = None,
    ) -> Any:
        """With each operand in its native dtype, or all in `dtype`. Writes reach the caller's tensors."""
        given: dict[int, torch.Tensor] = {}
        watched: list[tuple[torch.Tensor, torch.Tensor]] = []

        def narrowed(value: Any) -> Any:
            if dtype and isinstance(value, torch.dtype) and value.is_floating_point:
                return dtype
            if not isinstance(value, torch.Tensor) or not is_inexact(value.dtype):
                return value
            if id(value) not in given:
                narrow = dtype if dtype and value.is_floating_point() else self._narrow_dtype(value)
                copy = given[id(value)] = self._narrowed(value, narrow)
                # A custom operator may write to an operand that its schema calls read-only.
                if copy is not value and copy.layout == torch.strided and is_extension(func):
                    watched.append((value, _bytes(copy)))
            return given[id(value)]

        with self.natively():
            args, kwargs = each(narrowed, (args, kwargs))
            result = func(*args, **kwargs)
            self._note(name, inexact_tensors((args, kwargs, result)))
            changed = [wide for wide, before in watched if not torch.equal(_bytes(given[id(wide)]), before)]
            originals = {
                id(given[id(tensor)]): tensor for tensor in (*written, *changed) if id(tensor) in given
            }
            for tensor in originals.values():
                if (stand_in := given[id(tensor)]) is not tensor:
                    resized = tensor if tensor.shape == stand_in.shape else tensor.resize_(stand_in.shape)
                    resized.copy_(self._tensors.lifted_result(stand_in))
                    self._tensors.made(tensor)
            lifted = self._tensors.lifted_result
            return each(lambda v: originals[id(v)] if id(v) in originals else lifted(v), result)

    def hand_over(self, tensor: torch.Tensor, name: str) -> bool:
        """Native code is about to get its address. False if it was never widened.

        Its memory is narrowed under every tensor that shares it, so that all of them see what is written.
        """
        with private.without_modes():
            dtype = self._narrow_dtype(tensor)
            if tensor.dtype == dtype or is_wrapper(tensor) or tensor.layout != torch.strided:
                return False
            whole = self._narrowed(tensor.new_empty(0).set_(tensor.untyped_storage()), dtype)
            for other in self._tensors.sharing_memory_with(tensor):
                other.data = whole.as_strided(other.shape, other.stride(), other.storage_offset())
            self._tensors.given_to_kernel(whole)
            self._note(name, [whole], by_address=True)
            return True

    def widened(self, value: Any) -> Any:
        """A layer's result, with what native code wrote into it widened."""
        tensors = self._tensors
        with private.without_modes():
            written = [tensor for tensor in inexact_tensors(value) if tensors.is_from_kernel(tensor)]
            if self.inside or not written:
                return value
            return each(lambda v: tensors.lifted(v) if any(v is tensor for tensor in written) else v, value)

    def isolate(self, modules: dict[str, nn.Module], kinds: Collection[type]) -> None:
        """Have the own code of these classes run natively. The layers that they call are still widened."""
        callers: list[bool] = []

        def hand_over(value: Any, module: nn.Module) -> None:
            with private.without_modes():
                floats = inexact_tensors(list(nested.tensors(value).values()))
            for tensor in floats:
                self.hand_over(tensor, type(module).__name__)

        def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            callers.append(self.inside)
            running.append(module)
            self._switch(inside=type(module) in kinds)
            if self.inside:
                hand_over((args, kwargs), module)

        def leave(path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            running.pop()
            if self.inside and not callers[-1]:
                with private.without_modes():
                    output = each(self._tensors.lifted_result, output)
            self._switch(inside=callers.pop())
            if self.inside:
                hand_over(output, running[-1])
            return output

        running: list[nn.Module] = []
        hooks({**inner_modules(modules), **({"": modules[""]} if "" in modules else {})}, enter, leave)
