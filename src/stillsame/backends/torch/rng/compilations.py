"""Counts what `torch.compile` compiles, call by call, without touching what the user has compiled."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from stillsame.backends.torch import private
from stillsame.backends.torch.quiet import quiet
from stillsame.backends.torch.rng.sites import Sites
from stillsame.backends.torch.state.attributes import layer_type
from stillsame.core.capabilities.rng import Recompilation, RngSite


def counted(
    call: Callable[[], object],
    calls: int,
    codes: Collection[CodeType],
    modules: Mapping[str, torch.nn.Module],
) -> list[list[Recompilation]]:
    private.COMPILATIONS.require()
    found: list[list[Recompilation]] = []
    paths = {id(module): path for path, module in modules.items()}
    sites = Sites(sys._getframe(), paths)

    def counting(graph: Any, example: Any) -> Any:
        code, arguments, reason = private.being_compiled()
        site = RngSite(
            getattr(code, "co_qualname", code.co_name), Path(code.co_filename).name, code.co_firstlineno
        )
        if module := next((value for value in arguments if id(value) in paths), None):
            site = replace(site, layer_type=layer_type(module), module=paths[id(module)])
        elif caller := sites.of(sys._getframe()):
            site = replace(site, layer_type=caller.layer_type, module=caller.module)
        found[-1].append(Recompilation(site, reason))
        return graph.forward

    with (
        private.forgotten_afterwards(),
        _with_own_code(codes),
        quiet(),
        private.never_quietly_eager(),
        torch.compiler.set_stance("default", force_backend=counting),
    ):
        while len(found) < calls and all(found):
            found.append([])
            call()
    return found


@contextmanager
def _with_own_code(codes: Collection[CodeType]) -> Iterator[None]:
    """Compiled code is cached on the code object, and one that was compiled too often is given up on."""
    wanted = set(map(id, codes))
    functions = [
        (function, function.__code__)
        for function in gc.get_referrers(*codes)
        if type(function) is FunctionType and id(function.__code__) in wanted
    ]
    copies = {id(code): _copied(code) for code in codes}
    try:
        for function, code in functions:
            function.__code__ = copies[id(code)]
        yield
    finally:
        for function, code in functions:
            function.__code__ = code


def _copied(code: CodeType) -> CodeType:
    return code.replace(co_consts=tuple(_copied(c) if isinstance(c, CodeType) else c for c in code.co_consts))
