"""Records each module call of one run, and feeds or swaps values where the plan asks.

This is the part that needs no framework. A subclass copies and replaces values, and gets the calls here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Tuple

from .nested import join

Key = Tuple[str, int]
"""A module's path, and how often it was called before."""
WRITTEN = "arguments"
"""Among a call's outputs, the path under which it has what it put into its arguments."""


class Stop(BaseException):
    """Ends a run early. Not an Exception, so that the model's own handlers let it through."""


class CallStack:
    """The calls that have not returned yet. Each has a `key`, `inputs`, `outputs` and `children`."""

    def __init__(self, root: Any) -> None:
        self.root, self._open = root, [root]
        self._counts = Counter({"": 1})

    @property
    def running(self) -> Any:
        return self._open[-1]

    def next_key(self, path: str) -> Key:
        self._counts[path] += 1
        return path, self._counts[path] - 1

    def push(self, call: Any) -> None:
        self.running.children.append(call)
        self._open.append(call)

    def pop(self, path: str) -> Any:
        call = self._open.pop()
        while call.key[0] != path:  # a layer raised and its parent caught that
            call = self._open.pop()
        return call


class BaseRecorder(CallStack, ABC):
    def __init__(
        self, root: Any, feed: Mapping[Any, Any], swap: Mapping[Any, Any], until: Key | None
    ) -> None:
        super().__init__(root)
        self._feed, self._swap, self._until = feed, swap, until
        self._watched: dict[str, Callable[[], bool]] = {}
        self.written_inputs: dict[str, Any] = {}
        """The key of the call that first wrote into each watched input."""

    @abstractmethod
    def _new_call(self, key: Key, module: Any, inputs: Any) -> Any: ...

    @abstractmethod
    def _copied(self, value: Any) -> Any:
        """As a tree of recorded values."""

    @abstractmethod
    def _replaced(self, value: Any, replacements: Any) -> Any:
        """The structure of `value`, with recorded arrays in place of its own."""

    def _by_reference(self, arguments: dict[Any, Any]) -> dict[Any, Any]:
        """The arguments that the caller goes on using, such as a cache."""
        return {}

    def _overwrite(self, holder: object, values: Any) -> None:
        """Change the tensors inside such arguments."""

    def _is_new(self, leaf: Any, before: Any) -> bool:
        """Of a recorded value in such an argument, and the one that was there when the call began."""
        return bool(leaf != before)

    def _watch(self, leaves: Iterable[tuple[str, Any]], unchanged: Callable[[Any, Any], bool]) -> None:
        """`unchanged` is asked of each input's live value and its recorded one."""
        recorded = self.root.inputs
        self._watched = {p: partial(unchanged, leaf, recorded[p]) for p, leaf in leaves if p in recorded}

    def _note_writes(self, call: Any) -> None:
        for path, unchanged in list(self._watched.items()):
            if not unchanged():
                self.written_inputs[path] = call.key
                del self._watched[path]

    def enter(self, path: str, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Gives the arguments to go on with."""
        key, given = self.next_key(path), _arguments(args, kwargs)
        self._note_writes(self.running)
        fed = self._feed.get(key)
        if fed:
            shared = self._by_reference(given)
            self._overwrite(shared, fed)
            given = {**self._replaced(given, fed), **shared}
            args, kwargs = tuple(given[i] for i in range(len(args))), {name: given[name] for name in kwargs}
        self.push(self._new_call(key, module, self._copied(given)))
        return args, kwargs

    def leave(self, path: str, args: Any, kwargs: Any, output: Any) -> Any:
        """Gives the output to go on with."""
        call, shared = self.pop(path), self._by_reference(_arguments(args, kwargs))
        self._note_writes(call)
        # What a layer puts into an argument, as attention does into its cache, is a result too.
        after = self._copied(shared).items() if shared else ()
        written = {join(WRITTEN, p): leaf for p, leaf in after if self._is_new(leaf, call.inputs.get(p))}
        call.outputs = {**self._copied(output), **written}
        if call.key == self._until:
            raise Stop
        swapped = self._swap.get(call.key)
        if not swapped:
            return output
        self._overwrite({WRITTEN: shared}, swapped)
        return self._replaced(output, swapped)

    def around(self, path: str, module: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """One whole call, for frameworks whose calls are wrapped rather than hooked."""
        args, kwargs = self.enter(path, module, args, kwargs)
        try:
            output = function(*args, **kwargs)
        except BaseException:
            self.pop(path)
            raise
        return self.leave(path, args, kwargs, output)

    def finish(self, output: Any) -> None:
        """The model itself has returned."""
        self.root.outputs = self._copied(output)
        self._note_writes(self.root)


def _arguments(args: Any, kwargs: Any) -> dict[Any, Any]:
    return {**dict(enumerate(args)), **kwargs}
