"""A folder that shows a finding to someone who has neither the model nor stillsame."""

from __future__ import annotations

import io
from importlib.resources import files

import numpy as np

from stillsame.report.model import Report


def repro_files(report: Report) -> dict[str, bytes]:
    """By file name. Empty if no finding has a layer's results to show."""
    samples = (f.exhibit.sample for f in report.findings if f.exhibit and not f.accepted)
    sample = next(filter(None, samples), None)
    if sample is None:
        return {}
    arrays = io.BytesIO()
    inputs = {f"input_{number}": array for number, array in enumerate(sample.inputs.values())}
    np.savez_compressed(arrays, a=sample.a, b=sample.b, **inputs)  # type: ignore[arg-type]
    precision = "Both sides ran in float64, so this gap is not rounding." if sample.in_float64 else ""
    environments = [
        f"{side}: {', '.join(map(' '.join, facts.items()))}" for side, facts in report.environments.items()
    ]
    text = "\n".join(filter(None, [str(report), precision, *environments]))
    return {
        # Names and messages are kept out of the script, so that none of them can become code.
        "repro.py": files(__package__).joinpath("templates/repro.py").read_bytes(),
        "arrays.npz": arrays.getvalue(),
        "finding.txt": f"{text}\n".encode(),
    }
