"""A row's result depends on its batch mates, or on its padding."""

from __future__ import annotations

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.fault import Fault


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if labels.relation != "other-batch":
        return None
    if labels.check == "padding":
        return Cause(
            "padding-dependence",
            "masked padding reaches the results for real positions here",
            "Apply the mask here: zero the padding before a convolution, and pool over real positions only.",
        )
    return Cause(
        "batch-dependence",
        "a row's result depends on the other rows here, or on its place among them",
        "Take statistics for each row, not across the batch. If this is not the batch axis, give batch_axis; "
        "if the rows are meant to mix, as in a graph or a contrastive loss, accept batch-dependence.",
    )
