"""Finds the operators at which known slips can be made, by what they do, and makes one of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from stillsame.backends.torch import private
from stillsame.backends.torch.float64.tensors import inexact_tensors
from stillsame.backends.torch.run.recorder import hooks, inner_modules
from stillsame.backends.torch.twin import rotary
from stillsame.core.capabilities.emulation import Change, Family, Site

Arguments = dict[str, Any]

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "the exact form of GELU": F.gelu,
    "the tanh form of GELU": lambda x: F.gelu(x, approximate="tanh"),
    "the sigmoid (quick) form of GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "ReLU": F.relu,
    "ReLU6": F.relu6,
    "leaky ReLU with slope 0.01": F.leaky_relu,
    "hard swish": F.hardswish,
}
_NAMED_ACTIVATIONS = {"silu": "SiLU", "relu": "ReLU", "hardswish": "hard swish"}
_CURVES = frozenset({"tanh", "erf", "sigmoid"})
_SAME_FUNCTION = 3e-6
_SAMPLES = 1024
_STATISTICS = frozenset({"mean", "var", "sum", "std", "sqrt", "var_mean"})
_LARGEST_EPSILON = 0.1
_SMALLEST_CAP = 4
_MASKING = frozenset({"add", "masked_fill", "where"})
_COPIES = frozenset({"_unsafe_view", "clone", "_to_copy"})
# Old code masks with -1e4, and adds that to the scores.
_HIDDEN = -5e3


@dataclass(frozen=True)
class _Origin:
    """How a tensor was made. A view has that of its base."""

    operator: str = ""
    number: int = -1
    source: torch.Tensor | None = None
    """The one tensor of which it is an elementwise function."""
    curved: bool = False
    divisor: float = 1.0
    head: int = 0
    """For attention scores, which may since have been scaled and masked: the size of a head."""
    unmasked: torch.Tensor | None = None
    cosines: bool = False


class SlippingMode(private.UncompiledMode):
    def __init__(self, change: Change | None) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self._changed = frozenset(change.sites if change else ())
        self._family = change.sites[0].family if change else None
        self._value: Any = change.value if change else None
        self._layouts = rotary.Layouts(change if self._family == "rope-layout" else None)
        self._origins = WeakIdKeyDictionary()
        self._running = [""]
        self._number = 0

    def follow(self, modules: dict[str, nn.Module]) -> None:
        def leave(*_: object) -> None:
            self._running.pop()

        # A function that is wrapped as a module, and kept in a plain list or dict, is part of its caller.
        layers = {
            path: m for path, m in inner_modules(modules).items() if "[" not in path or [*m.parameters()]
        }
        hooks(layers, lambda path, *_: self._running.append(path), leave, even_if_raised=True)

    def _slips(self, family: Family, value: Any = None, detail: Any = None) -> bool:
        """Notes a site, and says whether the slip is to be made here."""
        self.sites.append(site := Site(family, self._running[-1], value, detail))
        return site in self._changed

    def _origin(self, value: Any) -> _Origin:
        origin: _Origin = self._origins.get(value, _NEW) if isinstance(value, torch.Tensor) else _NEW
        return origin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_functions():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        full_name = private.operator_name(func)
        operands = [tensor for tensor in inexact_tensors((args, kwargs)) if _is_plain(tensor)]
        if not operands:
            return func(*args, **kwargs)
        if private.is_view(func) or full_name in _COPIES:
            result = func(*args, **kwargs)
            origin = replace(self._origin(operands[0]), source=None, curved=False)
            if not private.is_view(func) and full_name != "_unsafe_view":
                origin = self._numbered(replace(origin, operator=full_name), result)
            self._note(result, origin)
            return result
        name, in_place = full_name.rstrip("_"), full_name.endswith("_")
        named = private.named_arguments(func, args, kwargs)
        if new := self._other_arguments(name, named):
            named = {**named, **new}
            args, kwargs = list(named.values())[: len(args)], dict(list(named.items())[len(args) :])
        origin = self._made_by(name, func, named, operands, in_place=in_place)
        other = self._other_result(name, named)
        result = func(*args, **kwargs)
        if name == "mul" and origin.curved and origin.source is not None:
            other = self._other_activation(_name_of(origin.source, result), origin.source)
        if other is not None:
            result.copy_(other)
        self._note(result, self._numbered(origin, result))
        return result

    def _numbered(self, origin: _Origin, result: Any) -> _Origin:
        self._number += 1
        self._layouts.reorder(self._number, result)
        return replace(origin, number=self._number)

    def _note(self, result: Any, origin: _Origin) -> None:
        for tensor in inexact_tensors(result):
            self._origins[tensor] = origin

    def _made_by(
        self, name: str, func: Any, named: Arguments, operands: list[torch.Tensor], *, in_place: bool
    ) -> _Origin:
        origins = [self._origin(tensor) for tensor in operands]
        if name in ("bmm", "baddbmm"):
            return _Origin(name, head=operands[-1].shape[-2])
        cosines = name == "cos" or all(origin.cosines for origin in origins)
        if torch.Tag.pointwise not in private.tags(func) and name not in _MASKING:
            return _Origin(name, cosines=cosines)
        sources = [
            tensor if origin.source is None else origin.source
            for tensor, origin in zip(operands, origins, strict=True)
            if tensor.ndim
        ]
        alone = (
            sources and all(s is sources[0] for s in sources) and not (in_place and sources[0] is operands[0])
        )
        scalar = _scalar(named.get("other"))
        made = _Origin(
            name,
            source=sources[0] if alone else None,
            curved=name in _CURVES or any(origin.curved for origin in origins),
            divisor={"div": scalar, "mul": 1 / scalar}.get(name, 1.0) if scalar else 1.0,
            cosines=cosines,
        )
        for tensor, origin in zip(operands, origins, strict=True):
            if origin.head:
                masks = self._family == "mask" and name in _MASKING and bool(tensor.min() > _HIDDEN)
                return replace(made, head=origin.head, unmasked=tensor.clone() if masks else origin.unmasked)
        return made

    # Slips in an operator's arguments

    def _other_arguments(self, name: str, named: Arguments) -> Arguments:
        if "norm" in name and isinstance(named.get("eps"), float):
            changed = {"eps": self._value} if self._slips("epsilon", named["eps"]) else {}
            return changed | self._without_bias(named, "bias")
        if name in ("convolution", "addmm"):
            return self._without_bias(named, "self" if name == "addmm" else "bias")
        if name == "add":
            return self._other_term(named)
        if name in ("_softmax", "_safe_softmax") and self._origin(named["self"]).head:
            return (
                {"self": self._other_scores(named["self"])}
                if named["dim"] in (-1, named["self"].ndim - 1)
                else {}
            )
        if name in ("cos", "sin", "polar"):
            return self._other_angles(named, "angle" if name == "polar" else "self")
        if name == "mul":
            self._note_rotation(named["self"], named["other"])
        if name == "embedding" and _counts_up(named["indices"]) and self._slips("position-offset"):
            return {"indices": (named["indices"] + self._value).clamp_(0, len(named["weight"]) - 1)}
        return {}

    def _without_bias(self, named: Arguments, key: str) -> Arguments:
        bias = named.get(key)
        if not isinstance(bias, torch.Tensor) or bias.ndim != 1 or not bias.any():
            return {}
        return {key: torch.zeros_like(bias)} if self._slips("bias") else {}

    def _other_term(self, named: Arguments) -> Arguments:
        before, term = self._origin(named["self"]).operator, _scalar(named["other"])
        if before in _STATISTICS and 0 < term <= _LARGEST_EPSILON:  # a norm that is spelled out
            return {"other": self._value} if self._slips("epsilon", term) else {}
        return self._without_bias(named, "other") if before in ("mm", "bmm", "mul") else {}

    def _other_scores(self, scores: torch.Tensor) -> torch.Tensor:
        seen, origin = scores > _HIDDEN, self._origin(scores)
        first = not any(site.family == "mask" for site in self.sites)
        if self._slips("attention-scale", 1.0, origin.head):
            scores = torch.where(seen, scores * self._value, scores)
        if self._slips("attention-cap", 0.0):
            cap = self._value**-0.5
            scores = torch.where(seen, torch.tanh(scores / cap) * cap, scores)
        if self._slips("mask", detail=seen.cpu().numpy() if first and self._family is None else None):
            unmasked = origin.unmasked
            fits = unmasked is not None and unmasked.numel() == scores.numel()
            visible = torch.from_numpy(self._value(seen.cpu().numpy()).copy()).to(scores.device)
            whole = unmasked.reshape(scores.shape) if unmasked is not None and fits else scores
            scores = torch.where(seen, scores, whole).masked_fill_(~visible, 1e5 * _HIDDEN)
        return scores

    def _other_angles(self, named: Arguments, key: str) -> Arguments:
        if (found := rotary.frequencies(named[key])) is None:
            return {}
        self._layouts.pairs = found.pairs
        if not self._slips("rope-base", found.log_base):
            return {}
        return {key: named[key] * found.relative ** (self._value / found.log_base - 1)}

    def _note_rotation(self, *factors: Any) -> None:
        for x, table in (factors, factors[::-1]):
            origin = self._origin(x)
            rotates = self._origin(table).cosines and isinstance(x, torch.Tensor) and not origin.cosines
            if rotates and (view := self._layouts.view_of(x, origin.number)):
                self._slips("rope-layout", detail=view)

    # Slips in an operator's result

    def _other_result(self, name: str, named: Arguments) -> torch.Tensor | None:
        """Before the operator runs, as it may overwrite its operand."""
        x: Any = named.get("self")
        if name == "gelu":
            form = "tanh" if named.get("approximate") == "tanh" else "exact"
            return self._other_activation(f"the {form} form of GELU", x)
        if name == "hardtanh" and (named.get("min_val"), named.get("max_val")) == (0, 6):
            return self._other_activation("ReLU6", x)
        if name == "tanh" and (cap := self._origin(x).divisor) >= _SMALLEST_CAP:
            return x.clone() if self._slips("soft-cap", round(cap, 4)) else None
        return self._other_activation(_NAMED_ACTIVATIONS.get(name), x)

    def _other_activation(self, ours: str | None, x: torch.Tensor) -> torch.Tensor | None:
        return _ACTIVATIONS[self._value](x) if ours and self._slips("activation", ours) else None


_NEW = _Origin()


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return dense and type(tensor) in (torch.Tensor, nn.Parameter) and tensor.numel() > 0


def _scalar(value: Any) -> float:
    """Zero for anything but one finite number."""
    if isinstance(value, torch.Tensor) and not value.ndim and value.is_floating_point():
        value = value.item()
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else 0.0


def _counts_up(indices: torch.Tensor) -> bool:
    """As positions do, apart from padding."""
    return indices.ndim > 0 and indices.shape[-1] > 1 and bool((indices.diff() == 1).float().mean() > 1 / 3)


def _name_of(x: torch.Tensor, y: torch.Tensor) -> str | None:
    """The activation that several operators spell out, if they do."""
    if x.shape != y.shape:
        return None
    step = (x.numel() // _SAMPLES) | 1
    with private.without_modes():
        x, y = x.flatten()[::step], y.flatten()[::step]
        gaps = {name: float((function(x) - y).norm()) for name, function in _ACTIVATIONS.items()}
        best = min(gaps, key=gaps.__getitem__)
        return best if gaps[best] < _SAME_FUNCTION * float(y.norm()) else None
