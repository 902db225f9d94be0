"""The slips that are tried on the twin, and their words."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillsame.comparison.by_value.slips import (
    activation,
    epsilon,
    mask,
    position_offset,
    rotary_base,
    rotary_layout,
)
from stillsame.core.capabilities.emulation import Change, Family, Site
from stillsame.core.precision import Precision
from stillsame.core.values import NARROW_DTYPES

_GELUS = ("the exact form of GELU", "the tanh form of GELU", "the sigmoid (quick) form of GELU")
_MISTAKEN_FOR = {
    "SiLU": (_GELUS[0], _GELUS[1], "ReLU"),
    "ReLU": (_GELUS[0], "SiLU", "ReLU6", "leaky ReLU with slope 0.01"),
    "ReLU6": ("ReLU", "hard swish"),
    "hard swish": ("SiLU", "ReLU6"),
}
_USUAL_EPSILONS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_USUAL_BASES = tuple(map(math.log, rotary_base.USUAL_BASES))
_USUAL_CAPS = (50.0**-2, 30.0**-2)
_MOST_BIASES = 8


@dataclass(frozen=True)
class Range:
    """Of a number that is fitted. The value that is tried first only shows the direction."""

    lowest: float
    usual: tuple[float, ...]
    rounding: float = 0.0
    """A healthy side's value may be this far from the reference's."""
    far: tuple[float, ...] = ()
    """Too far off to be found by fitting."""


@dataclass(frozen=True)
class Slip:
    family: Family
    ours: Any
    theirs: Any
    paths: tuple[str, ...]
    """The modules in which it is made, in execution order."""
    fitted: Range | None = None

    def change(self, sites: Sequence[Site]) -> Change | None:
        own = (s for s in sites if (s.family, s.value) == (self.family, self.ours) and s.path in self.paths)
        chosen = tuple(own)
        value = mask.MISTAKES[self.theirs] if self.family == "mask" else self.theirs
        return Change(chosen, value) if chosen else None

    def halves(self) -> list[Slip]:
        middle = len(self.paths) // 2
        return [replace(self, paths=part) for part in (self.paths[:middle], self.paths[middle:]) if middle]

    @property
    def title(self) -> str:
        return str(self.theirs) if self.family == "activation" else _TITLES[self.family]

    def in_words(self) -> tuple[str, str, str]:
        """Kind, message and fix, with `{ours}` for the reference and `{theirs}` for the other side."""
        return _WORDS[self.family](self.ours, self.theirs)


def known_slips(sites: Sequence[Site], precision: Precision) -> list[Slip]:
    """Those that are usually small come first."""
    groups: dict[tuple[Family, Any], list[Site]] = defaultdict(list)
    for site in sites:
        groups[site.family, site.value].append(site)
    slips = [slip for own in groups.values() for slip in _of_family(own, precision)]
    return sorted(slips, key=lambda slip: list(_WORDS).index(slip.family))


def _of_family(sites: list[Site], precision: Precision) -> Iterator[Slip]:
    family, ours = sites[0].family, sites[0].value
    paths = tuple(dict.fromkeys(site.path for site in sites))

    def slip(theirs: Any, fitted: Range | None = None) -> Slip:
        return Slip(family, ours, theirs, paths, fitted)

    if family == "activation":
        yield from (slip(f) for f in _MISTAKEN_FOR.get(ours, (*_GELUS, "SiLU", "ReLU")) if f != ours)
    elif family == "epsilon":
        rounding = min(2 * precision.unit, 0.01) * ours
        yield slip(ours + max(ours, 1e-4), Range(_USUAL_EPSILONS[0], _USUAL_EPSILONS, rounding))
    elif family == "attention-scale":
        root = math.sqrt(sites[0].detail)
        usual = (root, 1 / root, 2**0.5, 2**-0.5)
        yield slip(1.02, Range(1e-3, usual, _rounding_of_scale(root, precision), far=usual[:2]))
    elif family == "attention-cap":
        yield slip(_USUAL_CAPS[0], Range(0.0, _USUAL_CAPS))
    elif family == "rope-base":
        far = tuple(base for base in _USUAL_BASES if abs(base - ours) > 0.1)
        yield slip(ours + 0.02, Range(0.1, _USUAL_BASES, 1e-4, far))
    elif family == "rope-layout":
        yield from (slip(True), slip(False))
    elif family == "position-offset":
        yield from (Slip(family, ours, offset, (path,)) for path in paths[-2:] for offset in (1, 2, -1, -2))
    elif family == "mask":
        yield from map(slip, _other_masks([site.detail for site in sites if site.detail is not None]))
    else:
        yield slip(None)
        if family == "bias":
            yield from (Slip(family, ours, None, part) for part in _by_role(paths) if part != paths)


def _rounding_of_scale(root: float, precision: Precision) -> float:
    """A side may hold the scale, its inverse or its root as a 16-bit constant."""
    rounded = NARROW_DTYPES.get(precision.results or "")
    forms = np.array([1 / root, root, root**-0.5])
    errors = np.abs(rounded(forms) / forms - 1) * (1, 1, 2) if rounded else np.zeros(1)
    return 2 * float(errors.max()) + 1e-6


def _other_masks(seen: list[Any]) -> Iterator[str]:
    """One name for each different thing that the mistakes make of these masks."""
    made = [seen]
    for how, mistake in mask.MISTAKES.items():
        other = [mistake(own) for own in seen]
        if not any(all(map(np.array_equal, other, known)) for known in made):
            made.append(other)
            yield how


def _by_role(paths: tuple[str, ...]) -> list[tuple[str, ...]]:
    """A port's code is the same for each block, so its slips are too."""
    roles: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        roles[path if len(paths) <= _MOST_BIASES else re.sub(r"(?<![^.])\d+", "", path)].append(path)
    return [tuple(own) for own in roles.values()]


def _cap(cap: float, has: str, lacks: str) -> tuple[str, str, str]:
    message = f"{has} squashes these values with a soft cap of {cap:.3g}, and {lacks} does not"
    return "soft-cap", message, "Apply the same soft cap on both sides."


_WORDS: dict[Family, Callable[[Any, Any], tuple[str, str, str]]] = {
    "activation": activation.in_words,
    "epsilon": epsilon.in_words,
    "attention-scale": lambda _, factor: (
        "constant-factor",
        f"the attention scores in {{theirs}} are {factor:.6g} times those of {{ours}}",
        "Scale the attention scores by the same constant on both sides.",
    ),
    "soft-cap": lambda cap, _: _cap(cap, "{ours}", "{theirs}"),
    "attention-cap": lambda _, value: _cap(value**-0.5, "{theirs}", "{ours}"),
    "rope-base": lambda ours, theirs: rotary_base.in_words(math.exp(ours), math.exp(theirs)),
    "rope-layout": lambda *_: rotary_layout.WORDS,
    "position-offset": lambda _, offset: position_offset.in_words(offset),
    "mask": lambda _, how: mask.in_words(how),
    "bias": lambda *_: (
        "lost-bias",
        "{ours} adds a bias here, and {theirs} does not",
        "See that {theirs} has this bias, and that the conversion copies it.",
    ),
}
_TITLES: dict[Family, str] = {
    "epsilon": "a different epsilon",
    "attention-scale": "a different attention scale",
    "soft-cap": "a lost soft cap",
    "attention-cap": "a soft cap on attention",
    "rope-base": "a different rotary base",
    "rope-layout": "the other rotary layout",
    "position-offset": "a position offset",
    "mask": "a different mask",
    "bias": "a lost bias",
}
