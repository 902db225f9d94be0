"""A folder that shows a finding to someone who has neither the model nor stillsame."""

from __future__ import annotations

import io
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np

from stillsame.report.model import Report


def repro_files(report: Report) -> dict[str, bytes]:
    """By file name. Empty if no finding has a layer's results or an input to show."""
    exhibits = [f.exhibit for f in report.findings if f.exhibit and not f.accepted]
    written, lines = {}, [str(report)]
    if sample := next((exhibit.sample for exhibit in exhibits if exhibit.sample), None):
        inputs = {f"input_{number}": array for number, array in enumerate(sample.inputs.values())}
        # Names and messages are kept out of the script, so that none of them can become code.
        written["repro.py"] = files(__package__).joinpath("templates/repro.py").read_bytes()
        written["arrays.npz"] = _npz({"a": sample.a, "b": sample.b, **inputs})
        lines += ["Both sides ran in float64, so this gap is not rounding."] * sample.in_float64
    if found := next((exhibit.inputs for exhibit in exhibits if exhibit.inputs), None):
        written["inputs.npz"] = _npz(found)
        lines.append("inputs.npz holds the input that shows it. Pass it to --inputs.")
    lines += [
        f"{side}: {', '.join(map(' '.join, facts.items()))}" for side, facts in report.environments.items()
    ]
    return {**written, "finding.txt": "\n".join([*lines, ""]).encode()} if written else {}


def _npz(arrays: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()
