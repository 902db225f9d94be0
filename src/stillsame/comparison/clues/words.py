"""Puts the clues to one difference into a message and a fix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stillsame.comparison.clues.lines import Lines, shown
from stillsame.comparison.clues.relation import Relation
from stillsame.comparison.clues.steps import Steps


@dataclass(frozen=True)
class Clue:
    """`{a}` and `{b}` stand for the sides."""

    words: str
    advice: str | None


@dataclass(frozen=True)
class Clues:
    subject: str = "the result"
    """What the relation is about."""
    relation: Relation | None = None
    weights: Clue | None = None
    steps: Steps | None = None
    lines: Lines | None = None

    def in_order(self) -> list[Clue]:
        """The last to give advice is nearest to the cause."""
        relation, steps = self.relation, self.steps
        found = [Clue(f"{self.subject} in {{b}} {relation.words}", relation.advice)] if relation else []
        found += [Clue(steps.in_words(), steps.advice())] if steps else []
        return [*found, *filter(None, [self.weights])]

    @property
    def places(self) -> str:
        return " and ".join(dict.fromkeys(own[0].place for own in self.lines or () if own))

    def told(self, names: tuple[str, str]) -> tuple[str, str | None, dict[str, Any]]:
        """The words, the fix if there is one, and the evidence."""

        def named(text: str) -> str:
            return text.replace("{a}", names[0]).replace("{b}", names[1])

        clues, evidence = self.in_order(), dict[str, Any]()
        advice = next((named(clue.advice) for clue in reversed(clues) if clue.advice), None)
        if self.relation:
            evidence["relation"] = {"how": self.relation.how, **self.relation.facts}
        if self.steps and self.steps.arguments:
            evidence["arguments"] = {one.name: list(one.values) for one in reversed(self.steps.arguments)}
        if self.lines:
            evidence["example"] = shown(self.lines, names)
        return named("; ".join(clue.words for clue in clues)), advice, evidence
