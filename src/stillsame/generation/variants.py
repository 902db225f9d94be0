"""Ways in which loops depart from their settings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillsame.generation.filters import Ranking
from stillsame.generation.sampling import Reading, as_written
from stillsame.generation.settings import FILTERS, OFF, Settings

# A value picked to fit the texts has to beat a plain slip by this much log-likelihood.
_FITTED = 4.0
_HEATS = (0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.4, 1.6, 2, 2.5, 4, 10, 100)
_PENALTIES = (1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2)
_PENALTY_FORMS = {
    "unsigned": (
        "the repetition penalty divides negative logits too, which makes those tokens more likely",
        "Divide positive logits by the penalty, and multiply negative ones.",
    ),
    "new-only": (
        "the repetition penalty leaves out the prompt's tokens",
        "Penalise the tokens of the prompt as well as the new ones.",
    ),
    "each-time": (
        "the repetition penalty is applied once for each time that a token has come",
        "Apply it once to each token that is in the text.",
    ),
}


@dataclass(frozen=True)
class Variant:
    kind: str
    message: str
    fix: str
    settings: Settings
    reading: Reading = as_written
    handicap: float = 0.0

    def changes(self, declared: Settings) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self.settings).items() if value != getattr(declared, name)
        }


def of_settings(declared: Settings, ranking: Ranking) -> Iterator[Variant]:
    """The plainest come first. `ranking` is of the texts that are to be explained."""
    yield from _boundaries(declared)
    yield from _orders(declared)
    for name in declared.active():
        value = getattr(declared, name)
        shown = name if isinstance(value, tuple) else f"{name}={value:g}"
        yield Variant(
            "setting-ignored",
            f"{shown} has no effect",
            f"Apply {name} before each token is chosen.",
            replace(declared, **{name: getattr(OFF, name)}),
        )
    yield from _temperatures(declared)
    yield from _penalties(declared)
    if not declared.greedy:
        yield from _other_cuts(declared, ranking)


def _boundaries(declared: Settings) -> Iterator[Variant]:
    if "top_k" in declared.active():
        for k in (k for k in (declared.top_k - 1, declared.top_k + 1) if k):
            yield Variant(
                "filter-boundary",
                f"top_k keeps {k} tokens, not {declared.top_k}",
                "Keep the tokens whose logit is at least the k-th largest.",
                replace(declared, top_k=k),
            )
    if "top_p" in declared.active():
        fix = "Keep each token while the probability of all better ones is below top_p."
        message = f"top_p leaves out the token that takes the total past {declared.top_p:g}"
        yield Variant("filter-boundary", message, fix, replace(declared, top_p_edge=-1))
        message = f"top_p keeps one more token after the total has passed {declared.top_p:g}"
        yield Variant("filter-boundary", message, fix, replace(declared, top_p_edge=1))


def _orders(declared: Settings) -> Iterator[Variant]:
    # No other pair is changed by a swap: temperature keeps the ranks, and the ratios outlast a cut.
    pairs = (("temperature", "top_p"), ("temperature", "min_p"), ("top_k", "top_p"), ("top_p", "min_p"))
    active = [name for name in FILTERS if name in declared.active()]
    seen: set[tuple[tuple[str, str], ...]] = {()}
    for order in itertools.permutations(active):
        swapped = tuple((a, b) for a, b in pairs if {a, b} <= set(order) and order.index(a) > order.index(b))
        if swapped not in seen:
            seen.add(swapped)
            yield Variant(
                "filter-order",
                ", and ".join(f"{b} is applied before {a}" for a, b in swapped),
                f"Apply them in the order {', '.join(active)}, each to what the one before leaves.",
                replace(declared, order=order),
                handicap=len(swapped) - 1,
            )


def _temperatures(declared: Settings) -> Iterator[Variant]:
    own = declared.temperature
    if declared.greedy:
        for cut in ({"top_k": 0, "top_p": 1.0}, {"top_k": declared.top_k, "top_p": declared.top_p}):
            yield Variant(
                "temperature",
                "the loop samples, though the settings ask for greedy decoding",
                "Take the most likely token, or declare the temperature that the loop uses.",
                replace(declared, temperature=1.0, top_k=int(cut["top_k"]), top_p=cut["top_p"]),
                handicap=_FITTED,
            )
        return
    yield Variant(
        "temperature",
        "the loop always takes the most likely token, though the settings ask for sampling",
        "Turn sampling on in the loop, or declare temperature=0.",
        replace(declared, temperature=0.0),
    )
    fix = "Divide the logits by the temperature, once, before the filters."
    if own != 1:
        for value, how in (
            (own**2, "the temperature is applied twice"),
            (1 / own, "logits are multiplied by it"),
        ):
            message = f"the temperature is {value:.3g} in effect, not {own:g}, as if {how}"
            yield Variant("temperature", message, fix, replace(declared, temperature=value))
    for heat in _HEATS:
        yield at_temperature(declared, own * heat)


def at_temperature(declared: Settings, value: float) -> Variant:
    value = float(f"{value:.2g}")
    flat = value >= declared.temperature * _HEATS[-2]
    return Variant(
        "temperature",
        "the allowed tokens come about equally often, as if softmax were applied twice"
        if flat
        else f"the temperature is about {value:g} in effect, not {declared.temperature:g}",
        "Divide the logits by the temperature, once, and sample from their softmax.",
        replace(declared, temperature=value),
        handicap=_FITTED,
    )


def _penalties(declared: Settings) -> Iterator[Variant]:
    own = declared.repetition_penalty
    if own != 1:
        for form, (message, fix) in _PENALTY_FORMS.items():
            changes: dict[str, Any] = {"penalty_form": form}
            yield Variant("repetition-penalty", message, fix, replace(declared, **changes))
    for value in (value for value in _PENALTIES if value != own):
        yield _undeclared(declared, "repetition_penalty", value)
    for size in (size for size in (2, 3) if size != declared.no_repeat_ngram_size):
        yield _undeclared(declared, "no_repeat_ngram_size", size)


def _other_cuts(declared: Settings, ranking: Ranking) -> Iterator[Variant]:
    """The tightest value of each filter that lets all the tokens through."""
    if not np.isfinite(ranking.chosen).all():
        return
    deepest = int(ranking.rank.max()) + 1
    # The last few ranks are seldom drawn, and people pick round numbers.
    for k in dict.fromkeys((-(-deepest // 10) * 10, deepest) if deepest > 15 else (deepest,)):
        if k != declared.top_k:
            yield _undeclared(declared, "top_k", k)
    size = np.maximum(ranking.allowed(replace(declared, top_p=1.0, min_p=0.0)), ranking.rank + 1)
    above = ranking.mass_above(size, 1 / declared.temperature)[np.arange(len(size)), ranking.rank]
    if (p := float(np.floor(above.max() * 100 + 1) / 100)) < 1 and p != declared.top_p:
        yield _undeclared(declared, "top_p", p)
    ratio = np.exp(float((ranking.chosen - ranking.descending[:, 0]).min()) / declared.temperature)
    if (least := float(np.floor(ratio * 100) / 100)) > 0 and least != declared.min_p:
        yield _undeclared(declared, "min_p", least)


def _undeclared(declared: Settings, name: str, value: Any) -> Variant:
    own = getattr(declared, name)
    promised = "which the settings do not ask for" if own == getattr(OFF, name) else f"not {own:g}"
    return Variant(
        "other-setting",
        f"the loop acts as with {name}={value:g}, {promised}",
        f"Look for a default for {name} in the loop or its engine. If it is meant, declare it.",
        replace(declared, **{name: value}),
        handicap=_FITTED,
    )
