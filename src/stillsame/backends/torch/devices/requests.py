"""Reads which device a call asks for, and rewrites the call so that it runs on the CPU."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch

DEVICE = torch.device("cuda", 0)
# Under this name a model passes over its CUDA-only branches, which cannot run here.
PLAIN_DEVICE = torch.device("mps", 0)

Target = Literal["device", "cpu"] | torch.Tensor | None
"""A tensor stands for the device that it is on."""


class Request(NamedTuple):
    target: Target
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def request_of(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    if name == "cuda":
        return Request("device", torch.Tensor.cpu, args[:1], {})
    if name == "cpu":
        return Request("cpu", func, args, kwargs)
    if target := _named(kwargs.get("device")):
        return Request(target, func, args, {**kwargs, "device": "cpu"})
    if name in ("to", "type_as", "type"):
        first = next(iter((*args[1:], *kwargs.values())), None)
        if isinstance(first, torch.Tensor):
            return Request(first, func, args, kwargs)
        if name == "type" and (legacy := _legacy_type(first)):
            target = "device" if ".cuda." in legacy else "cpu"
            return Request(target, func, (args[0], legacy.replace(".cuda.", ".")), {})
        if name == "to" and len(args) > 1 and (target := _named(first)):
            return Request(target, func, (args[0], "cpu", *args[2:]), kwargs)
    follows_self = (name == "new" or name.startswith("new_")) and kwargs.get("device") is None
    return Request(args[0] if follows_self else None, func, args, kwargs)


def _named(device: object) -> Literal["device", "cpu"] | None:
    if type(device) is int:
        return "device"
    kind = torch.device(device).type if isinstance(device, str | torch.device) else None
    return "device" if kind in (DEVICE.type, PLAIN_DEVICE.type) else "cpu" if kind == "cpu" else None


def _legacy_type(kind: object) -> str | None:
    """`torch.LongTensor` names the CPU as well as a dtype."""
    if isinstance(kind, type) and kind is not torch.Tensor:
        return f"{kind.__module__}.{kind.__name__}"
    return kind if isinstance(kind, str) else None
