"""Follows the module calls of one run by wrapping `__call__`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..portable import lookups, nested
from ..portable.constants import WideConstants
from ..portable.framework import Framework, is_float
from ..portable.recorder import BaseRecorder, Key
from ..portable.values import LeafCopier, Tree, is_array, leaf_of, replaced, same_leaf, tensors_in
from . import sources
from .snapshot import patched


@dataclass
class RecordedCall:
    key: Key
    layer_type: str
    source: str | None
    call_site: str | None
    inputs: Tree
    outputs: Tree | None = None
    children: list[RecordedCall] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        return {**vars(self), "children": [child.as_data() for child in self.children]}


@contextmanager
def intercepting(framework: Framework, modules: dict[str, Any], around: Callable[..., Any]) -> Iterator[None]:
    """Each call of these modules becomes `around(path, module, call, args, kwargs)`.

    Not through hooks: before torch 2.0 they miss keyword arguments, and Gluon's cannot change a value.
    """
    if not modules:
        yield
        return
    paths = {id(module): path for path, module in modules.items()}
    plain = framework.module_type.__call__

    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in paths:
            return plain(module, *args, **kwargs)
        return around(paths[id(module)], module, plain, args, kwargs)

    with patched(framework.module_type, "__call__", call):
        yield


class WrappingRecorder(BaseRecorder):
    def __init__(
        self, framework: Framework, root: RecordedCall, plan: dict[str, Any], constants: WideConstants | None
    ) -> None:
        feed, swap = ({tuple(key): tree for key, tree in plan[name]} for name in ("feed", "swap"))
        super().__init__(root, feed, swap, plan["until"] and tuple(plan["until"]))
        self.copier = LeafCopier(framework)
        self._framework, self._plan, self._constants = framework, plan, constants

    def watch(self, inputs: dict[Any, Any]) -> None:
        """Note which call first writes into each input. A cache object is there to be written."""
        framework, kinds = self._framework, (tuple, list, dict)
        plain = {n: v for n, v in inputs.items() if is_array(framework, v) or isinstance(v, kinds)}
        self._watch(nested.leaves(plain), lambda value, kept: same_leaf(leaf_of(framework, value), kept))

    def intercepted(self, path: str, module: Any, plain: Any, args: Any, kwargs: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._result(module, plain(module, *args, **kwargs))

        if self._plan["bounds"]:
            args = lookups.checked(self._framework, module, args, mend=self._plan["bounds"] == "mend")
        if path and self._plan["layers"]:
            return self.around(path, module, call, args, kwargs)
        return call(*args, **kwargs)

    def _new_call(self, key: Key, module: Any, inputs: Tree) -> RecordedCall:
        return new_call(self._framework, key, module, sources.call_site(self._framework), inputs)

    def _copied(self, value: Any) -> Tree:
        return self.copier.tree(value)

    def _replaced(self, value: Any, replacements: Tree) -> Any:
        return replaced(self._framework, value, replacements)

    def _is_new(self, leaf: Any, before: Any) -> bool:
        return not same_leaf(leaf, before)

    def _result(self, module: Any, output: Any) -> Any:
        framework, constants = self._framework, self._constants
        if constants is None:
            return output
        floats = {p: t for p, t in tensors_in(framework, output).items() if is_float(framework.dtype(t))}
        constants.partly_native |= any(framework.dtype(tensor) != "float64" for tensor in floats.values())
        if not constants.perturbs_results or framework.children(module):
            return output
        moved = {path: ("array", constants.result(framework.array(t)), "") for path, t in floats.items()}
        return replaced(framework, output, moved)

    def _by_reference(self, arguments: dict[Any, Any]) -> dict[Any, Any]:
        by_value = (self._framework.tensor_type, tuple, int, float, str, type(None))
        return {name: value for name, value in arguments.items() if not isinstance(value, by_value)}

    def _overwrite(self, holder: object, values: Tree) -> None:
        for path, tensor in tensors_in(self._framework, holder).items():
            kind, data, _ = values.get(path, ("absent", None, ""))
            if kind == "array" and data.shape == tuple(tensor.shape):
                self._framework.overwrite(tensor, data)


def new_call(framework: Framework, key: Key, model: Any, site: str | None, inputs: Tree) -> RecordedCall:
    kind = framework.layer_type(model) if isinstance(model, framework.module_type) else "function"
    return RecordedCall(key, kind, sources.definition(framework, model) or site, site, inputs)
