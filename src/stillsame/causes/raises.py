"""The model raises on these inputs."""

from __future__ import annotations

import re

from stillsame.causes.scene import Cause, Scene
from stillsame.judge.fault import Fault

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
        r"index out of range in self|index -?\d+ is out of bounds|Target -?\d+ is out of bounds",
        "Make the table large enough, or mend the code that makes the indices.",
    ),
]


def explain(fault: Fault, scene: Scene) -> Cause | None:
    if fault.failure is None:
        return None
    error = fault.failure.error
    kind, fix = next(
        ((kind, fix) for kind, pattern, fix in _KINDS if re.search(pattern, error)),
        ("raises", "Mend this error, or give inputs that the model takes."),
    )
    evidence = {"traceback": fault.failure.frames} if fault.failure.frames else {}
    return Cause(kind, f"{scene.name(fault.side)} raises {error}", fix, evidence)
