"""Harm that equal outputs do not rule out: modes, flags, hooks, saved values and the optimizer."""

from __future__ import annotations

from dataclasses import replace

from stillsame.checks.damage import model, next_step
from stillsame.checks.damage.harm import finding_of
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.result import Result
from stillsame.core.capabilities import HasStructure, needs
from stillsame.core.runner import Runner
from stillsame.core.structure import ModelStructure
from stillsame.core.values import within
from stillsame.report import Finding


def damage(
    before: Runner,
    after: Runner,
    labels: SideLabels,
    facts: tuple[ModelStructure, ModelStructure] | None = None,
) -> Result:
    """`facts`: taken of the user's own objects, so that identity, gradients and tensor hooks count too."""
    old, new = facts or (needs(before, HasStructure).structure(), needs(after, HasStructure).structure())
    rebuilt = list(model.layers(old, new))
    # Whatever lies in a layer that was replaced, or built on its first call, is bound to be new.
    lazy = {path for path, layer in old.layers.items() if layer.lazy}
    harms = [*model.modes(old, new), *model.tensors(old, new), *model.values(before, after, old, new, labels)]
    notes: list[str] = []
    harms += model.hooks(old, new, lazy, notes)
    if facts:
        harms += [
            *next_step.gradients(old, new, notes),
            *next_step.detached(old, new, after, notes),
            *next_step.process(old, new),
        ]
        harms += next_step.optimizer(old.optimizer, new.optimizer) if old.optimizer and new.optimizer else []
    replaced = [harm.where for harm in rebuilt if harm.where is not None]
    harms = rebuilt + [
        h for h in harms if h.where is None or not any(within(h.where, path) for path in replaced)
    ]
    findings = [
        finding_of([h for h in harms if h.kind == kind], labels)
        for kind in dict.fromkeys(h.kind for h in harms)
    ]
    return Result("differs" if findings else "identical", findings=findings, notes=notes)


def with_outputs(state: Result, outputs: Result) -> Result:
    """Where changed outputs trace back to harm that is already listed, they are its evidence."""
    findings, left = list(state.findings), []
    for seen in outputs.findings:
        index = next((i for i, known in enumerate(findings) if _explains(known, seen)), None)
        if index is None:
            left.append(seen)
        elif "gap" not in findings[index].evidence:
            sizes = {
                k: v
                for k, v in seen.evidence.items()
                if k not in ("also_at", "input", "layer_type", "a", "b", "index")
            }
            evidence = {**sizes, **findings[index].evidence}
            findings[index] = replace(
                findings[index], confirmed=seen.confirmed, source=seen.source, evidence=evidence
            )
    # Harm that changes today's results comes before harm that waits for the next step.
    ordered = sorted([*left, *findings], key=lambda f: "gap" not in f.evidence and f not in left)
    return replace(Result.worst([state, outputs]), findings=ordered)


def _explains(known: Finding, seen: Finding) -> bool:
    if known.kind in ("dtype-changed", "device-changed") and seen.kind in (
        "dtype-mismatch",
        "device-mismatch",
        "output-dtype",
    ):
        return True
    same_sort = {"mode-changed": "mode", "hook-left": "hook", "hook-removed": "hook"}.get(known.kind)
    if same_sort is not None and seen.evidence.get("role") != same_sort:
        return False
    if same_sort is None and known.kind not in ("layer-changed", "weights-changed", "dtype-changed"):
        return False
    if known.kind == "layer-changed" and within(known.where or "", seen.where or ""):
        return True  # a layer that only one side has shows in its parent
    places = [known.where, *known.evidence.get("also_at", [])]
    return any(place is not None and within(seen.where or "", place) for place in places)
