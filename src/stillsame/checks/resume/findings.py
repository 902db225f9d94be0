"""Puts into words what a checkpoint lost."""

from __future__ import annotations

from typing import Any, NamedTuple

from stillsame.checks.resume.runs import Lost, Resumed
from stillsame.core.values import Array, same_leaf
from stillsame.report import Finding
from stillsame.wording import listing

_BOTH_WAYS = "Save {name}.state_dict() with the checkpoint, and load it"
_KINDS = {
    "weights": ("lost-weights", "its weights", f"{_BOTH_WAYS}. Averaged weights need that too."),
    "optimizer": ("lost-optimizer", "the optimizer's state", f"{_BOTH_WAYS} once any scheduler is built."),
    "scheduler": ("lost-scheduler", "the scheduler's place", f"{_BOTH_WAYS}."),
    "scaler": ("lost-scaler", "the gradient scaler's state", f"{_BOTH_WAYS}."),
    "stateful": ("lost-state", "its state", f"{_BOTH_WAYS}."),
    "generator": (
        "lost-generator",
        "this random generator's state",
        "Save the generator's state, and set it as the last thing that loading does.",
    ),
    "data": (
        "lost-data-position",
        "the position in the data",
        "Save the epoch, the batch number and the shuffling state, and skip ahead to them after loading.",
    ),
    "tensors": ("lost-state", "these tensors", "Save {name} with the checkpoint, and copy it back in place."),
    "value": ("lost-state", "this value", "Save {name} with the checkpoint, and put it back when loading."),
}


class FirstDifference(NamedTuple):
    step: int
    """Counted from 1."""
    what: str
    gap: float

    def evidence(self, when: str = "after resuming") -> dict[str, Any]:
        return {
            "when": f"{when}, from step {self.step} on",
            "step": self.step,
            "output": self.what,
            "gap": self.gap,
        }


def lost(name: str, part: Lost, divergence: FirstDifference, *, others: int) -> Finding:
    kind, what, fix = _KINDS[part.sort]
    restored = "it and the others named here" if others else "it"
    return Finding(
        check="resume",
        kind=kind,
        where=name,
        message=f"the checkpoint loses {what}{_detail(part)}",
        confirmed=True,
        evidence={**divergence.evidence(), "proof": f"with {restored} restored, every step agrees"},
        fix=fix.replace("{name}", name),
    )


def _detail(part: Lost) -> str:
    changed = [
        p for p, leaf in part.before.items() if p not in part.after or not same_leaf(leaf, part.after[p])
    ]
    if part.sort == "generator" or not changed:
        return ""
    was, now = part.before[changed[0]], part.after.get(changed[0])
    if all(isinstance(leaf, Array) and not leaf.data.ndim for leaf in (was, now)):
        return f": {changed[0] or 'it'} was {was} when saved and is {now} after loading"
    names = dict.fromkeys(path.rpartition(".")[2] if part.sort == "optimizer" else path for path in changed)
    return f" ({listing(names, limit=3)})" if any(names) else ""


def uncured(run: Resumed, divergence: FirstDifference) -> Finding:
    if run.detached:
        return Finding(
            check="resume",
            kind="optimizer-detached",
            where=None,
            message="after loading, the optimizer holds different parameters than the model",
            evidence=divergence.evidence(),
            fix="Load in place (no assign=True, no new model), or build the optimizer afterwards.",
        )
    tried = f"restoring {listing(run.lost)} does not fix that" if run.lost else "all that it holds comes back"
    return Finding(
        check="resume",
        kind="unexplained",
        where=None,
        message=f"the run goes on differently, and {tried}",
        evidence=divergence.evidence(),
        fix="Look for state outside the dict from setup: a closure, a global or a running loop's position.",
    )


def unrepeatable(divergence: FirstDifference) -> Finding:
    return Finding(
        check="resume",
        kind="unrepeatable",
        where=None,
        message="two unbroken runs from one seed differ, so a resumed one cannot be compared with either",
        evidence=divergence.evidence("between two unbroken runs"),
        fix="Find the unseeded draw with stillsame.reproducible, and build all state inside setup.",
    )


def raised(function: str, error: str) -> Finding:
    return Finding(
        check="resume",
        kind="load-fails" if function == "load" else "raises",
        where=None,
        message=f"{function} raises {error}" + (" after loading" if function == "step" else ""),
        evidence={"when": "on resuming"},
        fix="Make save and load fit each other, and the state that a new setup() builds.",
    )
