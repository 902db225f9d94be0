"""Causes that show in a run as a whole."""

from __future__ import annotations

import re

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import attributes_behind, both_values
from stillsame.comparison.fault import Fault
from stillsame.wording import listing

_KINDS = [
    (
        "device-mismatch",
        r"same device|expected device|on (different|two) devices|is on device|is not on the expected device",
        "Put the model and its inputs on one device, and make new tensors on the input's device.",
    ),
    (
        "dtype-mismatch",
        r"same dtype|scalar type|[Ii]nput (d)?type|mixed dtype|expected .*dtype|dtype .* match",
        "Cast the inputs to the model's dtype, or the model to theirs.",
    ),
    (
        "index-out-of-range",
        r"outside a table|index out of range in self|(index|Target) -?\d+ is out of bounds",
        "Make the table large enough, or fix the code that makes the indices.",
    ),
]


def raises(fault: Fault, labels: SideLabels) -> Cause | None:
    """The model raises on these inputs."""
    if fault.failure is None:
        return None
    error = fault.failure.error
    kind, fix = next(
        ((kind, fix) for kind, pattern, fix in _KINDS if re.search(pattern, error)),
        ("raises", "Fix the error above, or pass inputs that the model accepts."),
    )
    evidence = {"traceback": fault.failure.frames} if fault.failure.frames else {}
    message = f"{labels.name(fault.side)} raises {error}"
    if fault.failure.evidence:
        message = f"{error.partition(': ')[2]}. A CPU raises, and a GPU aborts or reads stray memory"
        proof = f"with them moved into the table, the model {'runs' if fault.confirmed else 'still raises'}"
        return Cause(kind, message, fix, evidence, proof)
    if fault.attributes:
        message += (
            f", because {fault.attributes[0].attribute.name} {both_values(fault.attributes[0], labels)[0]}"
        )
    return Cause(kind, message, fix, evidence)


def self_disagreement(fault: Fault, labels: SideLabels) -> Cause | None:
    """One model, given one input, gives two results."""
    if fault.nature == "raises":
        return None
    if labels.relation == "same-run":
        return Cause(
            "unrepeatable",
            "it disagrees with itself, even from the same state and with Python, NumPy and torch seeded",
            "Look here for an unseeded generator, the clock, uninitialised memory or state kept in a global.",
        )
    if labels.relation == "other-seed":
        return Cause(
            "random-in-eval",
            "it draws random numbers in eval mode, so it disagrees with itself from call to call",
            "Draw only if self.training; a functional dropout must be given training=self.training, "
            "and fused attention a rate of 0.",
        )
    if labels.relation != "later-call":
        return None
    fix = "Keep this out of eval mode; if the model carries state on purpose, pass reset=."
    if not fault.attributes:
        return Cause("drift", "it disagrees with itself: an earlier call changes what it gives", fix)
    attribute = fault.attributes[0].attribute
    if attribute.role == "generator":
        message = (
            f"it draws from its own generator {attribute.name} in eval mode, so it disagrees with itself"
        )
        return Cause("random-in-eval", message, "Draw only if self.training.", attributes_behind(fault))
    phrase, evidence = both_values(fault.attributes[0], labels)
    return Cause(
        "drift",
        f"it disagrees with itself, as each call changes {attribute.name}: it {phrase}",
        fix,
        evidence | attributes_behind(fault),
    )


def neighbours(fault: Fault, labels: SideLabels) -> Cause | None:
    """A row's result depends on its batch mates, or on its padding."""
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


def outputs(fault: Fault, labels: SideLabels) -> Cause | None:
    """Faults that show in the outputs as a whole."""
    evidence = fault.evidence
    if fault.nature == "structure":
        sides = ((labels.a, evidence["only_in_a"]), (labels.b, evidence["only_in_b"]))
        message = "; ".join(
            f"only {name} returns {listing(paths, limit=3)}" for name, paths in sides if paths
        )
        return Cause("output-structure", message, "Return the same things from both, or accept this finding.")
    if fault.nature == "dtype":
        message = f"{evidence['output']} is {evidence['a']} in {labels.a} and {evidence['b']} in {labels.b}"
        return Cause("output-dtype", message, "Remove the cast; if it is meant, accept this finding.")
    if fault.nature == "tolerance":
        message = f"no layer is at fault, but the gap is above the tolerance of {evidence['tolerance']:g}"
        return Cause(
            "over-tolerance", message, "Keep more of the model in a wider dtype, or raise the tolerance."
        )
    if fault.nature == "quantised":
        message = "one side is quantised from here on, which costs more than rounding does"
        fix = "If that is meant, give the gap you accept as a tolerance; keep the costliest layers in float."
        return Cause("quantisation", message, fix)
    if fault.nature == "remainder":
        message = "the outputs differ by more than rounding in a way that could not be traced to a layer"
        return Cause(
            "unexplained", message, "Fix the other findings, if any, and compare again; or compare parts."
        )
    return None
