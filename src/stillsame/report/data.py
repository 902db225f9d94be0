"""What two models do over a whole file of examples."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stillsame.wording import count, listing, scientific

_NAMED = 3


@dataclass(frozen=True)
class WorstExample:
    name: str
    """Its row, or its file."""
    gap: float
    effect: str
    start: str
    """Of its text."""


@dataclass(frozen=True)
class DataTotals:
    file: str
    examples: int
    unequal: int
    """How many give results that are not identical, if only by rounding."""
    predictions: int
    changed: int
    kl: float | None
    cosine: float | None
    worst: list[WorstExample]

    def totals(self) -> str:
        whole = f"{count(self.examples, 'example')} in {self.file}"
        if not self.unequal:
            return f"The results are identical on {'all ' * (self.examples > 1)}{whole}."
        effect = effect_in_words(self.changed, self.predictions, self.kl, self.cosine)
        return f"The results are unequal on {self.unequal:,} of {whole}{': ' * bool(effect)}{effect}."

    def worst_in_words(self) -> str:
        named = (
            f"{x.name} ({scientific(x.gap) if math.isfinite(x.gap) else 'an error, NaN or another shape'})"
            for x in self.worst[:_NAMED]
        )
        return f"The largest relative gaps: {listing(named)}." if self.worst and self.examples > 1 else ""


def effect_in_words(changed: int, predictions: int, kl: float | None, cosine: float | None) -> str:
    if kl is not None:
        share = (
            f"{changed:,} of {count(predictions, 'top-1 prediction')} changed ({changed / predictions:.1%})"
        )
        return f"{share}, mean KL divergence {scientific(kl)}"
    return "" if cosine is None else f"mean cosine similarity {cosine:.6f}"
