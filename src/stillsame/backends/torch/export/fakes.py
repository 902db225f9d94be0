"""Finds the fake tensors that an exporter leaves in a model's caches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stillsame.backends.torch import nested
from stillsame.backends.torch.private import is_fake
from stillsame.backends.torch.quiet import quiet
from stillsame.backends.torch.state.reachable import attributes, everything, named_modules
from stillsame.core.values import join
from stillsame.errors import raise_if_out_of_resources


def lasting_fakes(model: Any, call: Callable[[], object]) -> list[str]:
    """Their paths. Those that the next call overwrites unread do no harm, and do not count."""
    found = _fakes(model)
    if not found:
        return []
    try:
        with quiet(), torch.no_grad():
            outputs = nested.tensors(call())
    except Exception as error:  # it tripped over them
        raise_if_out_of_resources(error)
        return found
    return found if any(map(is_fake, outputs.values())) else _fakes(model)


def _fakes(model: Any) -> list[str]:
    modules = named_modules(model)
    if not any(map(is_fake, everything([model, *modules.values()]))):
        return []
    return [
        join(path, name)
        for path, module in modules.items()
        for name, leaf in nested.leaves({**attributes(module), **dict(module.named_buffers(recurse=False))})
        if is_fake(leaf)
    ] or [""]
