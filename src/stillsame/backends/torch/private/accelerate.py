"""What accelerate adds to the modules of a model that was loaded with a `device_map`."""

from __future__ import annotations

from typing import Any

from torch import nn

_HOOK, _OWN_FORWARD = "_hf_hook", "_old_forward"
_MOVES = ("to", "cuda", "mps", "xpu", "npu")


def device_hooks(module: nn.Module) -> list[Any]:
    """Those that send its inputs, and any offloaded weights, to the device that it runs on."""
    hooks, found = [vars(module).get(_HOOK)], []
    for hook in hooks:
        hooks += getattr(hook, "hooks", ())
        found += [hook] if hasattr(hook, "weights_map") else []
    return found


def without_device_map(module: nn.Module) -> dict[str, Any]:
    """The module's attributes as they would be had it been loaded onto one device."""
    found = vars(module)
    if "hf_device_map" not in found and not device_hooks(module):
        return found
    added = {"hf_device_map"}
    if device_hooks(module):
        added |= {
            _HOOK,
            _OWN_FORWARD,
            "forward",
            *(m for m in _MOVES if hasattr(found.get(m), "__wrapped__")),
        }
    own = {name: value for name, value in found.items() if name not in added}
    forward = found.get(_OWN_FORWARD)
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        own["forward"] = forward
    return own


def forward_slot(module: object) -> str:
    """The attribute that holds its own `forward`, which accelerate's wrapper calls."""
    return _OWN_FORWARD if isinstance(module, nn.Module) and device_hooks(module) else "forward"
