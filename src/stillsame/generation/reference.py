"""The uncached model's logits, and how far rounding can move them."""

from __future__ import annotations

import bisect
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.comparison.noise import FLOAT32_UNIT
from stillsame.core.capabilities.decoding import Decoder, Logits, Tokens
from stillsame.core.values import unit_roundoff
from stillsame.errors import StepFailed
from stillsame.report import Finding

_VALUES_AT_ONCE = 2**21

# A token this far below the best is never drawn, and masks such as -1e9 must not set the scale.
_RELEVANT = 40.0
# Each of two runs may be off by the largest error that was seen, and by half as much again.
_WORST_CASE = 3.0
# The sampler's own float32 arithmetic is in no measurement, and some models cannot run in float64.
_FLOAT32_ROUNDINGS = 256
# The largest of many errors is about four times their root mean square.
_LARGEST_OF_MANY = 4
_MEASURED_POSITIONS = 16
_REMEMBERED_VALUES = 2**26


@dataclass(frozen=True)
class DecodingSteps:
    """Generated tokens beside the logits that they should have been drawn from."""

    logits: Logits
    tokens: NDArray[np.int64]
    number: NDArray[np.int64]
    """How many new tokens came before each."""
    before: list[Tokens]
    """The text before each, prompt included."""
    hidden_cost: float = 0.0
    """The log-probability of whatever had to be assumed to read the text in this way."""

    @classmethod
    def of(cls, text: Tokens, start: int, logits: Logits, first_number: int = 0) -> DecodingSteps:
        tokens = np.array(text[start:], dtype=np.int64)
        before = [text[:end] for end in range(start, len(text))]
        return cls(logits, tokens, np.arange(len(tokens)) + first_number, before)

    @classmethod
    def joined(cls, parts: Sequence[DecodingSteps]) -> DecodingSteps:
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.logits for part in parts]),
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.number for part in parts]),
            [text for part in parts for text in part.before],
            sum(part.hidden_cost for part in parts),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def pieces(self) -> Iterator[DecodingSteps]:
        """Small enough that a large vocabulary does not fill the memory."""
        size = max(1, _VALUES_AT_ONCE // self.logits.shape[1])
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield DecodingSteps(self.logits[rows], self.tokens[rows], self.number[rows], self.before[rows])


@dataclass(frozen=True)
class LogitRounding:
    """A bound on each logit, where `NoiseBudget` bounds the L2 gap of a whole tensor.

    One logit can decide whether a filter keeps a token, and a shift of a whole row changes no probability.
    """

    most: float = 0.0
    typical: float = 0.0
    dtype: str = "float32"

    @property
    def unit(self) -> float:
        return max(unit_roundoff(self.dtype), FLOAT32_UNIT)


def errors(logits: Logits, expected: Logits) -> NDArray[np.float64]:
    """Less what is common to a row, which changes no probability. NaN where a token does not matter."""
    relevant = expected > expected.max(axis=-1, keepdims=True) - _RELEVANT
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(logits.astype(np.float64) - expected, nan=1e30, posinf=1e30, neginf=-1e30)
    gaps = np.where(relevant, gaps, np.nan)
    return np.asarray(gaps - np.nanmean(gaps, axis=-1, keepdims=True))


def gap(logits: Logits, expected: Logits) -> float:
    return float(np.nanmax(np.abs(errors(logits, expected))))


class ReferenceModel:
    def __init__(self, decoder: Decoder, tolerance: float | None) -> None:
        self.decoder = decoder
        self.prompt = decoder.setup.prompt
        self.rounding = LogitRounding()
        self.longest = sys.maxsize
        """The most tokens that a text may have to be scored."""
        self.noise = 0.0
        """The typical error of a logit that is allowed for beyond rounding, in a loop that runs a copy."""
        self.causal = True
        self.notes: list[str] = []
        self._tolerance = tolerance or 0.0
        self._by_prefix = False
        self._measured: set[Tokens] = set()
        self._known: dict[tuple[Tokens, int], Logits] = {}
        self._held = 0
        self.vocabulary: int = self.after([self.prompt])[0].shape[-1]

    def after(self, texts: Sequence[Tokens]) -> Logits:
        """For each text, the logits of the token that comes next."""
        return np.concatenate(self.rows([(text, 1) for text in texts]))

    def steps(self, texts: Sequence[Tokens], start: int | None = None) -> list[DecodingSteps]:
        start = len(self.prompt) if start is None else start
        rows = self.rows([(text[:-1], len(text) - start) for text in texts])
        return [DecodingSteps.of(text, start, logits) for text, logits in zip(texts, rows, strict=True)]

    def rows(self, wanted: Sequence[tuple[Tokens, int]]) -> list[Logits]:
        """The logits at so many of each text's last positions."""
        if self._held > _REMEMBERED_VALUES:
            self._known, self._held = {}, 0
        missing = [key for key in dict.fromkeys(wanted) if key not in self._known]
        if missing:
            for key, logits in zip(missing, self._computed(missing), strict=True):
                if not np.isfinite(logits.max(axis=-1)).all():
                    raise StepFailed("the model's logits hold NaN or infinity")
                self._known[key] = logits
                self._held += logits.size
        return [self._known[key] for key in wanted]

    def _computed(self, wanted: Sequence[tuple[Tokens, int]]) -> list[Logits]:
        if not self._by_prefix:
            found = self.decoder.logits([text for text, _ in wanted], [last for _, last in wanted])
            if all(len(logits) == last for logits, (_, last) in zip(found, wanted, strict=True)):
                return found
            self._by_prefix = True
        prefixes = [[text[: len(text) - back] for back in reversed(range(last))] for text, last in wanted]
        distinct = list(dict.fromkeys(prefix for group in prefixes for prefix in group))
        rows = dict(zip(distinct, self.decoder.logits(distinct, [1] * len(distinct)), strict=True))
        return [np.concatenate([rows[prefix] for prefix in group]) for group in prefixes]

    def scorable(self, text: Tokens) -> Tokens:
        """Loops crop their context to go on past a model's last position. No pass can score that part."""
        return text[: self.longest]

    def calibrate(self, text: Tokens) -> None:
        """On the first text: what the model can score, how it rounds, and whether one pass will do."""
        if not self._takes(text[:-1]):
            lengths = range(len(self.prompt), len(text))
            self.longest = lengths[bisect.bisect_left(lengths, True, key=lambda n: not self._takes(text[:n]))]
            self.notes.append(f"The model takes {self.longest - 1:,} tokens, so later ones were not checked.")
            text = self.scorable(text)
        self.measure(text)
        (first,) = self.after([self.prompt])
        (again,) = self.decoder.logits([self.prompt], [1])
        if gap(again[0], first) > self.rounding.most:
            raise StepFailed("the model gives different logits on each call, even in eval mode")
        if gap(self.steps([text])[0].logits[0], first) > self.rounding.most:
            self.causal, self._by_prefix, self._known = False, True, {}
            self.notes.append(
                "The model's logits change with later tokens, so each step was scored by a pass of its own."
            )

    def _takes(self, text: Tokens) -> bool:
        try:
            self.rows([(text, max(1, len(text) + 1 - len(self.prompt)))])
        except StepFailed as failure:
            if failure.__cause__ is None:
                raise
            return False
        return True

    def measure(self, text: Tokens) -> bool:
        """Take in the rounding on this text, and say whether it is more than was known."""
        if text in self._measured:
            return False
        self._measured.add(text)
        last = min(len(text) - len(self.prompt), _MEASURED_POSITIONS)
        coarse, exact, dtype = self.decoder.rounded(text[:-1], last)
        sizes = np.abs(coarse[coarse > coarse.max(axis=-1, keepdims=True) - _RELEVANT])
        peak, spread = float(sizes.max()), math.sqrt(np.mean(np.square(sizes)))
        if exact is None:
            most, typical = unit_roundoff(dtype) * peak * 2, unit_roundoff(dtype) * spread * 2
        else:
            found = errors(coarse, exact)
            most, typical = float(np.nanmax(np.abs(found))), math.sqrt(np.nanmean(np.square(found)))
        most = max(_WORST_CASE * most, _FLOAT32_ROUNDINGS * FLOAT32_UNIT * peak)
        self.noise = max(self.noise, self._tolerance * spread)
        most += _WORST_CASE * _LARGEST_OF_MANY * self.noise
        typical = math.sqrt(2) * typical + self.noise
        known = self.rounding
        self.rounding = LogitRounding(max(most, known.most), max(typical, known.typical), dtype)
        return most > known.most

    def allow(self, noise: float) -> None:
        more, known = max(noise - self.noise, 0.0), self.rounding
        self.noise += more
        most = known.most + _WORST_CASE * _LARGEST_OF_MANY * more
        self.rounding = LogitRounding(most, known.typical + more, known.dtype)


def token_name(reference: ReferenceModel, token: int) -> str:
    spelling = reference.decoder.spelling(token)
    return f"token {token}" + ("" if spelling is None else f" ({spelling!r})")


def loop_finding(
    reference: ReferenceModel,
    kind: str,
    message: str,
    fix: str,
    evidence: dict[str, Any],
    *,
    confirmed: bool = False,
) -> Finding:
    """One about the loop, which is no module of the model."""
    source = reference.decoder.setup.source
    return Finding(
        check="generation",
        kind=kind,
        where=None,
        source=source,
        message=message,
        confirmed=confirmed,
        evidence={"when": "in decoding", **evidence},
        fix=fix,
    )
