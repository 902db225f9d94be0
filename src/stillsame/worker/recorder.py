"""Records each module call of one run, and feeds or swaps values where the plan asks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..portable import lookups, nested
from ..portable.constants import Constants
from ..portable.framework import Framework, is_float
from ..portable.values import Copier, Tree, is_array, leaf_of, replaced, same_leaf, tensors_in
from . import sources
from .patching import patched

_WRITTEN = "arguments"


class Stop(BaseException):
    """Ends a run early. Not an Exception, so that the model's own handlers let it through."""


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


class Recorder:
    def __init__(
        self, framework: Framework, root: dict[str, Any], plan: dict[str, Any], constants: Constants | None
    ) -> None:
        self.copier = Copier(framework)
        self.written_inputs: dict[str, Any] = {}
        self._framework, self._plan, self._constants = framework, plan, constants
        self._feed, self._swap = ({tuple(key): tree for key, tree in plan[name]} for name in ("feed", "swap"))
        self._open = [root]
        self._counts = Counter({"": 1})
        self._watched: dict[str, Any] = {}

    def watch(self, inputs: dict[Any, Any]) -> None:
        """Note which call first writes into each input. A cache object is there to be written."""
        kinds = (tuple, list, dict)
        plain = {n: v for n, v in inputs.items() if is_array(self._framework, v) or isinstance(v, kinds)}
        self._watched = {path: leaf for path, leaf in nested.leaves(plain) if path in self._open[0]["inputs"]}

    def note_writes(self) -> None:
        for path, value in list(self._watched.items()):
            if not same_leaf(leaf_of(self._framework, value), self._open[0]["inputs"][path]):
                self.written_inputs[path] = self._open[-1]["key"]
                del self._watched[path]

    def around(self, path: str, module: Any, plain: Any, args: Any, kwargs: Any) -> Any:
        if self._plan["bounds"]:
            args = lookups.checked(self._framework, module, args, mend=self._plan["bounds"] == "mend")
        if not (path and self._plan["layers"]):
            return self._result(module, plain(module, *args, **kwargs))
        key = (path, self._counts[path])
        self._counts[path] += 1
        self.note_writes()
        given = self._fed({**dict(enumerate(args)), **kwargs}, self._feed.get(key))
        site = sources.call_site(self._framework)
        call = new_call(self._framework, key, module, site, self.copier.tree(given))
        self._open[-1]["children"].append(call)
        self._open.append(call)
        try:
            output = plain(module, *(given[i] for i in range(len(args))), **{n: given[n] for n in kwargs})
            self.note_writes()
        finally:
            self._open.pop()
        return self._left(call, self._shared(given), self._result(module, output))

    def _fed(self, given: dict[Any, Any], values: Tree | None) -> dict[Any, Any]:
        if not values:
            return given
        self._rebind(self._shared(given), values)
        return {**replaced(self._framework, given, values), **self._shared(given)}

    def _left(self, call: dict[str, Any], shared: dict[Any, Any], output: Any) -> Any:
        # What a layer puts into an argument, as attention does into its cache, is a result too.
        after = self.copier.tree(shared).items()
        written = {nested.join(_WRITTEN, p): x for p, x in after if not same_leaf(x, call["inputs"].get(p))}
        call["outputs"] = {**self.copier.tree(output), **written}
        if list(call["key"]) == self._plan["until"]:
            raise Stop
        swapped = self._swap.get(call["key"])
        if not swapped:
            return output
        self._rebind({_WRITTEN: shared}, swapped)
        return replaced(self._framework, output, swapped)

    def _result(self, module: Any, output: Any) -> Any:
        framework, constants = self._framework, self._constants
        if constants is None:
            return output
        floats = {p: t for p, t in tensors_in(framework, output).items() if is_float(framework.dtype(t))}
        constants.partly_native |= any(framework.dtype(tensor) != "float64" for tensor in floats.values())
        if not constants.nudges_results or framework.children(module):
            return output
        moved = {path: ("array", constants.result(framework.array(t)), "") for path, t in floats.items()}
        return replaced(framework, output, moved)

    def _shared(self, arguments: dict[Any, Any]) -> dict[Any, Any]:
        by_value = (self._framework.tensor_type, tuple, int, float, str, type(None))
        return {name: value for name, value in arguments.items() if not isinstance(value, by_value)}

    def _rebind(self, holder: object, values: Tree) -> None:
        """Change tensors inside a container that the caller goes on using."""
        for path, tensor in tensors_in(self._framework, holder).items():
            kind, data, _ = values.get(path, ("absent", None, ""))
            if kind == "array" and data.shape == tuple(tensor.shape):
                self._framework.overwrite(tensor, data)


def new_call(framework: Framework, key: Any, model: Any, site: str | None, inputs: Tree) -> dict[str, Any]:
    is_module = isinstance(model, framework.module_type)
    return {
        "key": key,
        "layer_type": framework.layer_type(model) if is_module else "function",
        "source": sources.definition(framework, model) or site,
        "call_site": site,
        "inputs": inputs,
        "outputs": None,
        "children": [],
    }
