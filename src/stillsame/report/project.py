"""The reports of one command: one as a rule, or one for each of a project's models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stillsame.report.model import SCHEMA, Report

_WORST_FIRST = ("differs", "error", "inconclusive", "same")


@dataclass(frozen=True)
class Entry:
    title: str
    report: Report | None
    error: str | None = None
    """Why there is no report."""
    our_fault: bool = False

    @property
    def verdict(self) -> str:
        return "error" if self.report is None else self.report.verdict


def verdict_of(entries: Sequence[Entry]) -> str:
    return min((entry.verdict for entry in entries), key=_WORST_FIRST.index)


def to_dict(entries: Sequence[Entry]) -> dict[str, Any]:
    models = [
        {"target": e.title, "report": None if e.report is None else e.report.to_dict(), "error": e.error}
        for e in entries
    ]
    return {"schema": SCHEMA, "verdict": verdict_of(entries), "models": models}
