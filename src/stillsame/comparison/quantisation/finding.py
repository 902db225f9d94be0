"""The `quantisation` finding: what the quantiser does to the outputs, and where it costs most."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from stillsame.comparison.causes.labels import A_AND_B, SideLabels
from stillsame.comparison.predictions import effect_on_embeddings, effect_on_predictions
from stillsame.core.padding import Padding
from stillsame.core.values import Array, Tree, output_name, paired_paths
from stillsame.report import Finding
from stillsame.wording import listing, scientific

_MOST_LISTED = 10
_MOST_NAMED = 3


def effect(a: Tree, b: Tree, padding: Padding, logits: str | None = None) -> dict[str, Any]:
    """The gap, with top-1 and KL if `logits` names an output of `a`, and else with the cosine."""
    paths = dict(paired_paths(a, b))
    gaps = {path: padding.gap(a[path], b[other]).relative for path, other in paths.items()}
    if logits in paths and (predictions := effect_on_predictions(a[logits], b[paths[logits]], padding)):
        return {"output": output_name(logits), "gap": gaps[logits], "predictions": predictions}
    # A pooled embedding is what gets used, so the output with the fewest axes speaks for the rest.
    axes = {path: leaf.data.ndim for path in paths if gaps[path] and isinstance(leaf := a[path], Array)}
    for path in sorted(axes, key=axes.__getitem__):
        if cosine := effect_on_embeddings(a[path], b[paths[path]], padding):
            return {"output": output_name(path), "gap": gaps[path], "cosine": cosine}
    worst = max(gaps, key=gaps.__getitem__, default=None)
    return {} if worst is None else {"output": output_name(worst), "gap": gaps[worst]}


def quantisation_finding(
    figures: Mapping[str, Any],
    costs: Mapping[str, float],
    schemes: Iterable[str],
    *,
    confirmed: bool,
    proof: str,
    side: str = "b",
    labels: SideLabels = A_AND_B,
    costs_of: str = "layers",
) -> Finding:
    """`figures` come from `effect`. `costs` has the relative error of each layer or tensor, earliest first.

    Unless it is `confirmed` that nothing else differs, accepting the finding gives `inconclusive`.
    """
    ranked = sorted((place for place in costs if costs[place]), key=costs.__getitem__, reverse=True)
    kinds = listing(dict.fromkeys(schemes))
    message = f"{labels.name(side)} is quantised" + (f" to {kinds}" if kinds else "")
    if named := [
        f"{place or 'the top level'} ({scientific(costs[place])})" for place in ranked[:_MOST_NAMED]
    ]:
        message += (
            f"; of its {costs_of}, {listing(named)} {'has' if len(named) == 1 else 'have'} the most error"
        )
    added = [{"where": place, "error": costs[place]} for place in ranked[:_MOST_LISTED]]
    return Finding(
        check=labels.check,
        kind="quantisation",
        where=next(iter(costs), ""),
        message=message,
        confirmed=confirmed,
        evidence={**figures, "added_errors": added, "proof": proof},
        fix="If this effect is acceptable, accept quantisation: any other change still counts. "
        f"If not, keep the {costs_of} with the most error in a wider type.",
    )
