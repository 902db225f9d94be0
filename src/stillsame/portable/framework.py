"""What the shared code needs to know of a framework. As it stands, this class serves NumPy functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import NotApplicable
from . import nested

if TYPE_CHECKING:
    from .constants import WideConstants


FORWARD_HOOKS = {"_forward_pre_hooks": "forward pre-hook", "_forward_hooks": "forward hook"}
"""By the name of its table, which is the same in torch and Gluon: a kind of hook."""


class RegisteredTensor(NamedTuple):
    """A registered parameter or buffer."""

    tensor: Any
    """None if it is registered as empty. While it is lazy, None or a placeholder."""
    role: str
    saved: bool
    trainable: bool
    lazy: bool = False


class KeptTensor:
    """A tensor as it was."""

    def restore(self) -> bool:
        """Put it back, and say whether it had changed."""
        raise NotImplementedError


class Framework:
    name, title = "numpy", "NumPy"
    index_dtype = "int64"
    folder = ""
    """Where its source is. Frames in there are not the user's."""
    module_type: Any = ()
    tensor_type: Any = ()
    generator_type: Any = ()

    def __init__(self) -> None:
        self.switches: dict[str, Any] = {}
        """State that belongs to a model, though the framework keeps it elsewhere."""

    def environment(self, device: str) -> dict[str, str]:
        return {}

    def seed(self, seed: int) -> None:
        """Its own global generators."""

    def global_generators(self) -> list[Any]:
        return []

    def seeders(self) -> list[tuple[Any, str, Any]]:
        """Functions that seed a generator unseen: each one's module, its name, and that generator."""
        return []

    def count_draw(self) -> None:
        """A layer is known to have drawn from the global generator, whose state may not show it."""

    # Tensors. With no `tensor_type` there are none, and those sent here become NumPy arrays.

    def leaves(self, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        return nested.leaves(value, path, into_callables=False)

    def array(self, tensor: Any) -> Any:
        """A copy for NumPy, wider where it lacks the dtype. None if there are no values to read."""
        return np.array(tensor)

    def dtype(self, tensor: Any) -> str:
        return str(np.dtype(tensor.dtype).name)

    def device(self, tensor: Any) -> str:
        return "cpu"

    def tensor(self, data: Any, dtype: str, device: str) -> Any:
        return np.array(data)

    def like(self, data: Any, tensor: Any) -> Any:
        return self.tensor(data, self.dtype(tensor), self.device(tensor))

    def copy(self, tensor: Any, dtype: str | None = None, device: str | None = None) -> Any:
        return self.tensor(self.array(tensor), dtype or self.dtype(tensor), device or self.device(tensor))

    def memory(self, tensor: Any) -> int:
        """Equal for tensors that show the same memory."""
        return id(tensor)

    def is_inference(self, tensor: Any) -> bool:
        return False

    def keep(self, tensor: Any, earlier: Any) -> KeptTensor:
        """`earlier` is how it was kept before, if at all: equal values need no second copy."""
        raise NotImplementedError

    def overwrite(self, tensor: Any, data: Any, *, visibly: bool = False) -> None:
        """In place. `visibly`: as an optimizer would, so that a cache can notice."""
        raise NotImplementedError

    def named_tuple(self, name: str) -> Any:
        """The framework's own container of that name, if it has one."""

    # Modules. With no `module_type` there are none.

    def unwrapped(self, module: Any) -> Any:
        return module

    def layer_type(self, module: Any) -> str:
        return type(module).__name__

    def children(self, module: Any) -> dict[str, Any]:
        raise NotImplementedError

    def held(self, module: Any) -> dict[str, RegisteredTensor]:
        raise NotImplementedError

    def attributes(self, module: Any) -> dict[str, Any]:
        """What it holds beside its parameters, buffers, children and hooks."""
        raise NotImplementedError

    def hook_tables(self, module: Any) -> dict[str, Any]:
        """Those that decide what it computes, by attribute name."""
        return {name: getattr(module, name, {}) for name in FORWARD_HOOKS}

    def hooks(self, holder: Any) -> Iterator[tuple[str, int, Any]]:
        """The kind, key and function of each hook on a module or tensor."""
        for name, kind in FORWARD_HOOKS.items():
            for key, function in getattr(holder, name, {}).items():
                yield kind, key, function

    def put(self, module: Any, name: str, value: Any) -> None:
        setattr(module, name, value)

    def table_rows(self, module: Any) -> int | None:
        """If it is an embedding."""
        return None

    def stacked_layers(self, module: Any) -> int | None:
        """If it is a recurrent layer, whose dropout acts between those."""
        return None

    def is_training(self, module: Any) -> bool:
        raise NotImplementedError

    def set_mode(self, module: Any, training: bool) -> None:
        raise NotImplementedError

    # Calls.

    def forward(self, model: Any) -> Any:
        """The function in which its computation is written."""
        return model

    def parameters(self, model: Any) -> list[inspect.Parameter] | None:
        try:
            return list(inspect.signature(self.forward(model)).parameters.values())
        except (TypeError, ValueError):  # compiled functions have none
            return None

    def call(self, model: Any, args: Any, kwargs: Any, *, gradients: bool = False) -> Any:
        return model(*args, **kwargs)

    @contextmanager
    def unfused(self, modules: list[Any]) -> Iterator[None]:
        """With no compiled code or fused path, so that every layer is called."""
        yield

    def watching_operators(
        self, note: Callable[[str, dict[str, Any], bool], None]
    ) -> AbstractContextManager[Any]:
        """`note` gets each operator's name and arguments, and whether it is a view."""
        return nullcontext()

    def widened(self, tensors: list[Any], constants: WideConstants) -> AbstractContextManager[None]:
        """In float64, with each of these tensors as `constants` gives it."""
        constants.partly_native = True  # nothing here can see what a plain function casts
        return nullcontext()

    def gradients(self, tensors: list[Any], forward: Callable[[], list[Any]]) -> list[Any]:
        """Of a random direction through the tensors that `forward` gives; None where there is none."""
        raise NotImplementedError

    # Whole models. Only modules get this far.

    def move(self, model: Any, device: str) -> None:
        raise NotImplementedError

    def there_and_back(self, model: Any, home: str) -> None:
        raise NotImplementedError

    def through_float64(self, model: Any, dtype: str) -> None:
        raise NotImplementedError

    def save(self, model: Any, file_format: str, path: str) -> None:
        raise NotImplementedError

    def read(self, model: Any, file_format: str, path: str) -> dict[str, Any]:
        """The tensors of a checkpoint, by key."""
        raise NotImplementedError

    def load(self, model: Any, tensors: dict[str, Any]) -> tuple[list[str], list[str]]:
        """Gives the missing keys and the unexpected ones."""
        raise NotImplementedError

    def reopen(self, model: Any, file_format: str, path: str) -> Any:
        raise NotImplementedError

    def is_exported(self, model: Any) -> bool:
        """It is a graph made by an exporter, which renames, flattens and drops outputs."""
        return False

    def is_compiled(self, module: Any) -> bool:
        return False

    def has_compiled(self, modules: list[Any]) -> bool:
        """Whether calls of these may go through compiled code."""
        return any(map(self.is_compiled, modules))

    def compilations(self, call: Callable[[], object], calls: int) -> list[int]:
        """How much each call compiles, starting from nothing, until one needs nothing."""
        return []

    def compile(self, modules: list[Any], active: bool) -> int:
        """Just these modules. Gives how many of them can be compiled."""
        raise NotApplicable("with --python, only Gluon models are compiled")


def direction(shape: Any) -> Any:
    """What an output is multiplied by, to make a loss of it."""
    return np.random.RandomState(0).standard_normal(tuple(shape)[-2:])


def counted(call: Callable[[], object], calls: int, so_far: Callable[[], int]) -> list[int]:
    """What each call adds to a count, until one adds nothing."""
    added: list[int] = []
    while len(added) < calls and all(added):
        before = so_far()
        call()
        added.append(so_far() - before)
    return added


def is_float(dtype: str) -> bool:
    return "float" in dtype
