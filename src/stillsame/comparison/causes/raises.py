"""The model raises on these inputs."""

from __future__ import annotations

import re

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.fault import Fault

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
        "Make the table large enough, or mend the code that makes the indices.",
    ),
]


def explain(fault: Fault, labels: SideLabels) -> Cause | None:
    if fault.failure is None:
        return None
    error = fault.failure.error
    kind, fix = next(
        ((kind, fix) for kind, pattern, fix in _KINDS if re.search(pattern, error)),
        ("raises", "Mend this error, or give inputs that the model takes."),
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
