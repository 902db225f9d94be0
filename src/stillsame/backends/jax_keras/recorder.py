"""Follows the layer calls of one run, and finds their places in the user's code."""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.model import Engine
from stillsame.core.run import Call, CallKey, Failure
from stillsame.core.runner import Plan
from stillsame.core.state import Definition, Method
from stillsame.core.values import Array, Tree
from stillsame.errors import one_line, raise_if_out_of_resources
from stillsame.portable import sources
from stillsame.portable.recorder import BaseRecorder, Key, Stop

_LIBRARIES = frozenset({"stillsame", "jax", "jaxlib", "flax", "keras", "torch", "numpy", "optree"})


class LayerRecorder(BaseRecorder):
    def __init__(self, root: Call, plan: Plan, engine: Engine, rename: Callable[[str], str]) -> None:
        super().__init__(root, plan.edits.feed, plan.edits.swap, plan.until)
        self._engine, self._rename = engine, rename
        self._raised_in: Call | None = None

    def record(self, forward: Callable[[], Any]) -> Failure | None:
        self._frame = sys._getframe()
        try:
            self.finish(forward())
        except Stop:
            pass
        except Exception as error:  # whatever the model raises is a finding about the model
            return failure_of(error, self._raised_in or self.root)
        finally:
            del self._frame
        return None

    def around(self, path: str, module: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self._rename(path)
        if not path or path == self.running.key.path:  # a layer's own helper method
            return function(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._raised_in = None
            try:
                return function(*args, **kwargs)
            except Exception:
                self._raised_in = self._raised_in or self.running
                raise

        return super().around(path, module, call, args, kwargs)

    def _new_call(self, key: Key, module: Any, inputs: Tree) -> Call:
        frame = users_frame(self._frame)
        site = frame and sources.place(frame.f_code, frame.f_lineno)
        return Call(CallKey(*key), type(module).__name__, definition(module) or site, site, inputs)

    def _copied(self, value: Any) -> Tree:
        return trees.recorded(value)

    def _replaced(self, value: Any, replacements: Tree) -> Any:
        return replaced(value, replacements, self._engine)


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


@functools.cache
def _is_users(filename: str) -> bool:
    path = Path(filename)
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    if any(path.is_relative_to(Path(file).parent) for file in files if file):
        return False
    return path.parent != Path(sysconfig.get_path("stdlib"))


def definition(layer: Any) -> str | None:
    """Where a layer's code, or a function, is written. None for a library's own."""
    methods = (getattr(type(layer), name, None) for name in ("call", "__call__"))
    found = (sources.definition(f, _is_users) for f in (layer, *methods) if inspect.isroutine(f))
    return next(filter(None, found), None)


def users_frame(outermost: FrameType) -> FrameType | None:
    """The innermost of the user's functions that are running."""
    return next(sources.running_frames(_is_users, outermost), None)


def function_and_line(frame: FrameType) -> tuple[str, str, int]:
    """The name of its function, its file and its line."""
    code = frame.f_code
    return getattr(code, "co_qualname", code.co_name), Path(code.co_filename).name, frame.f_lineno


def failure_of(error: BaseException, call: Call) -> Failure:
    raise_if_out_of_resources(error)
    return Failure(_error_text(error), call.key.path, call.layer_type, **sources.raised_at(error, _is_users))


def _error_text(error: BaseException) -> str:
    """Keras puts terminal escapes for bold type into its messages."""
    return one_line(error).replace("\x1b[1m", "").replace("\x1b[0m", "")


def code_of(layers: Mapping[str, Any], path: str, method: Method) -> list[Definition]:
    kind, names = (
        type(layers.get(path)),
        ("call", "__call__") if method == "forward" else ("__init__", "setup"),
    )
    found = (sources.definitions(getattr(kind, name, None), layers.get(path), _is_users) for name in names)
    return [Definition(*one) for some in found for one in some]
