"""How far apart two sets of answers to the same prompts are, and whether noise accounts for that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillsame.backends.servers.server import Completion, Step, Token
from stillsame.comparison.noise import FLOAT32_UNIT, UNMEASURED_ROUNDINGS, most_a_cast_costs
from stillsame.core.precision import precision_named
from stillsame.core.values import unit_roundoff
from stillsame.report import Status
from stillsame.wording import count, scientific

Vectors = Sequence[Sequence[float]]
_MOST_TOKENS = 32
# Two runs that each have the noise are 1.4 times as far apart, and it is measured on few positions.
NOISE_SLACK = 3


@dataclass(frozen=True)
class Agreement:
    output: str
    gap: float | None
    """Relative. None where there is only text to go by."""
    changed: int
    total: int
    effect: dict[str, Any]
    typical: float = 0.0
    """The median gap of one position."""

    @property
    def identical(self) -> bool:
        return not self.gap and not self.changed

    @property
    def evidence(self) -> dict[str, Any]:
        return {"output": self.output, **({} if self.gap is None else {"gap": self.gap}), **self.effect}

    def __str__(self) -> str:
        if self.gap is None:
            return f"{self.changed} of {count(self.total, 'greedy text')} differ"
        return f"relative gap {scientific(self.gap)} in {self.output}"


def of_completions(ours: Sequence[Completion], theirs: Sequence[Completion]) -> Agreement:
    pairs = list(zip(ours, theirs, strict=True))
    if steps := [pair for a, b in pairs for pair in _after_one_text(a.steps, b.steps)]:
        return of_steps(steps)
    changed = sum(a.text != b.text for a, b in pairs)
    at_once = sum(a.text.split()[:1] != b.text.split()[:1] for a, b in pairs)
    effect = {
        "effect": f"{changed} of {count(len(pairs), 'greedy text')} differ, {at_once} in the first word"
    }
    return Agreement("text", None, changed, len(pairs), effect, at_once / max(len(pairs), 1))


def _after_one_text(ours: Sequence[Step], theirs: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    for a, b in zip(ours, theirs, strict=False):
        if len(a.top) > 1 and len(b.top) > 1:
            yield a, b
        if a.token != b.token:
            return


def of_steps(pairs: Sequence[tuple[Step, Step]]) -> Agreement:
    """Only the differences within a position count, among the tokens that both sides list."""
    errors, sizes, changed, kl = [], [], 0, 0.0
    for a, b in pairs:
        shared = shared_tokens(a, b)
        x, y = (np.array([step.top[token] for token in shared or step.top]) for step in (a, b))
        sizes.append(float(np.var(x) * len(x)))
        errors.append(float(np.var(x - y) * len(x)) if shared else sizes[-1])
        changed += b.top.get(max(a.top, key=a.top.__getitem__)) != max(b.top.values())
        kl += _divergence(a, b)
    each = np.sqrt(np.divide(errors, np.mean(sizes) or 1))
    effect = {"predictions": {"changed": changed, "total": len(pairs), "kl": max(kl / len(pairs), 0.0)}}
    gap = math.sqrt(np.mean(np.square(each)))
    return Agreement("log-probabilities", gap, changed, len(pairs), effect, float(np.median(each)))


def shared_tokens(a: Step, b: Step) -> list[Token]:
    """Ranked by `a`: the last ones in the list of `b` are there because their errors are positive."""
    shared = sorted((token for token in a.top if token in b.top), key=a.top.__getitem__, reverse=True)
    return shared[: max(2, min(_MOST_TOKENS, len(b.top) // 2))] if len(shared) > 1 else []


def _divergence(a: Step, b: Step) -> float:
    """With all tokens that a side does not list taken as one."""
    shared = [token for token in a.top if token in b.top]
    p, q = (np.exp([min(step.top[token], 0.0) for token in shared]) for step in (a, b))
    p, q = (np.append(side, 1 - side.sum()).clip(1e-7) for side in (p, q))
    return float((p * np.log(p / q) - p + q).sum())


def of_vectors(ours: Vectors, theirs: Vectors) -> Agreement:
    x, y = np.array(ours), np.array(theirs)
    if x.shape != y.shape:
        effect = {"effect": f"embeddings have {x.shape[1]} values on one side and {y.shape[1]} on the other"}
        return Agreement("embeddings", 1.0, len(x), len(x), effect)
    lengths = np.linalg.norm([x, y], axis=2).clip(1e-30)
    each, cosines = np.linalg.norm(x - y, axis=1) / lengths[0], (x * y).sum(axis=1) / lengths.prod(axis=0)
    cosine = {"mean": float(cosines.mean()), "lowest": float(cosines.min()), "total": len(x)}
    gap = math.sqrt(np.mean(np.square(each)))
    return Agreement("embeddings", gap, 0, len(x), {"cosine": cosine}, float(np.median(each)))


def arithmetic_unit(precisions: Sequence[str]) -> float | None:
    """One rounding of an activation, if known. Quantised kernels keep 8 bits, as bfloat16 does."""
    held = map(precision_named, precisions)
    units = (unit_roundoff("bfloat16" if p.operands else p.results or "float32") for p in held)
    return max(units, default=None)


def ceiling(unit: float | None) -> float:
    return most_a_cast_costs(unit or unit_roundoff("bfloat16") / 4)


def allowed_by(noise: float, unit: float | None) -> float:
    """Noise past what any rounding gives excuses nothing."""
    return min(NOISE_SLACK * noise, ceiling(unit)) + UNMEASURED_ROUNDINGS * FLOAT32_UNIT


def status_of(found: Agreement, noise: float, unit: float | None) -> Status:
    """A server that hardly differs from itself may still round otherwise than another build does."""
    if found.identical:
        return "identical"
    if found.gap is None:  # a near-tie changes a text from there on, but seldom its first word
        return "differs" if found.typical > 0.5 > 2 * noise else "inconclusive"
    if found.gap <= allowed_by(noise, unit):
        return "rounding"
    shows_its_rounding = noise >= (unit or unit_roundoff("bfloat16")) / 2
    return (
        "differs"
        if found.gap > NOISE_SLACK * noise and (shows_its_rounding or found.gap > ceiling(unit))
        else "inconclusive"
    )
