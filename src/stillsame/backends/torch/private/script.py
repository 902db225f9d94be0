"""TorchScript keeps a module's attributes in C++, out of reach of `vars`."""

from __future__ import annotations

from typing import Any

import torch

from stillsame.backends.torch.private.needs import expect_names, needed_for


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """This is its own probe: every step reads them before it runs or changes anything."""
    with needed_for("looking into TorchScript"):
        expect_names(module._c, "setattr")
        found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        inner = torch.ScriptModule | torch.ScriptObject
        return {name: value for name, value in found if not isinstance(value, inner)}


def set_script_attribute(module: torch.jit.ScriptModule, name: str, value: Any) -> None:
    module._c.setattr(name, value)
