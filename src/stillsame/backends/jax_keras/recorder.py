"""Records each layer call of one run, and feeds or swaps values where the plan asks."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from stillsame.backends.jax_keras import sources, trees
from stillsame.backends.jax_keras.engine import Engine
from stillsame.core.run import ROOT, Call, CallKey, Failure
from stillsame.core.runner import Plan
from stillsame.core.values import Array, Tree


class _Stop(BaseException):
    """Ends a run early. Not an Exception, so that the model's own handlers let it through."""


class Recorder:
    def __init__(self, root: Call, plan: Plan, engine: Engine, rename: Callable[[str], str]) -> None:
        self._plan, self._engine, self._rename = plan, engine, rename
        self._open = [root]
        self._counts = Counter({ROOT.path: 1})
        self._raised_in: Call | None = None

    @property
    def running(self) -> Call:
        return self._open[-1]

    def record(self, forward: Callable[[], Any]) -> Failure | None:
        root, self._frame = self._open[0], sys._getframe()
        try:
            root.outputs = trees.recorded(forward())
        except _Stop:
            pass
        except Exception as error:  # whatever the model raises is a finding about the model
            return sources.failure_of(error, self._raised_in or root)
        finally:
            del self._frame
        return None

    def around(
        self,
        path: str,
        layer: Any,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        path = self._rename(path)
        if not path or path == self.running.key.path:  # a layer's own helper method
            return function(*args, **kwargs)
        key = CallKey(path, self._counts[path])
        self._counts[path] += 1
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if fed := self._plan.edits.feed.get(key):
            given = replaced(given, fed, self._engine)
        site = sources.call_site(self._frame)
        call = Call(key, type(layer).__name__, sources.definition(layer) or site, site, trees.recorded(given))
        self.running.children.append(call)
        self._open.append(call)
        self._raised_in = None
        try:
            output = function(*(given[i] for i in range(len(args))), **{name: given[name] for name in kwargs})
        except Exception:
            self._raised_in = self._raised_in or call
            raise
        finally:
            self._open.pop()
        call.outputs = trees.recorded(output)
        if key == self._plan.until:
            raise _Stop
        swapped = self._plan.edits.swap.get(key)
        return replaced(output, swapped, self._engine) if swapped else output


def replaced(value: Any, replacements: Tree, engine: Engine) -> Any:
    """The structure of `value`, with recorded arrays in place of its own."""

    def change(path: str, leaf: Any) -> Any:
        new = replacements.get(path)
        if not isinstance(new, Array):
            return leaf
        if trees.is_array(leaf):
            return engine.like(new.data, leaf)
        return new.data.item() if isinstance(leaf, int | float) and new.data.ndim == 0 else leaf

    return trees.mapped(change, value)
