"""The rules that come before numbers: the structure and the dtypes of two models' outputs."""

from __future__ import annotations

import re

from stillsame.comparison.evidence import Evidence, Output
from stillsame.comparison.fault import Fault
from stillsame.core.caches import cache_paths, is_cache_name
from stillsame.core.values import output_name
from stillsame.wording import listing


def structure(evidence: Evidence) -> tuple[Fault | None, list[str]]:
    """A fault if the sides return other things, and notes."""
    a, b = evidence.outputs.values()
    cached = _cached(evidence)
    both_cache = all(cached & side.keys() for side in (a, b))
    paired = (evidence.paths.keys(), set(evidence.paths.values()))
    only: list[list[str]] = [[], []]
    dropped, in_cache = [], []
    for outputs, other, has_pair, own in zip((a, b), (b, a), paired, only, strict=True):
        for path, output in outputs.items():
            if path in cached and (both_cache or evidence.renames_outputs):
                in_cache += [path] * (path not in has_pair or output.opaque)
            elif not evidence.renames_outputs:
                own += [output_name(path)] * (path not in other)
            elif path not in has_pair and _is_tensor(output):
                own.append(f"{output_name(path)} ({output.text})")
            elif path not in has_pair:  # exporters keep only tensors
                dropped.append(path)
    notes = []
    if dropped:
        notes.append(f"Only one side returns {_names(dropped)}, which was not compared.")
    if both_cache and cached & a.keys() != cached & b.keys():
        rest = f", so {_names(in_cache)} could not be compared" if in_cache else ""
        notes.append(f"The two caches are laid out differently{rest}.")
    elif in_cache:
        notes.append(f"Of the cache, {_names(in_cache)} could not be compared.")
    return (_structure_fault(only) if any(only) else None), notes


def _cached(evidence: Evidence) -> set[str]:
    """With caches that could not be opened, such as those that are torch modules."""
    sides = evidence.outputs.values()
    closed = (path for side in sides for path, output in side.items() if output.opaque)
    return cache_paths(*sides).union(filter(is_cache_name, closed))


def _is_tensor(output: Output) -> bool:
    """A plain Python number is recorded as a lone int64, float64 or bool."""
    is_lone = output.size == 1 and not re.search(r"\[\d", output.text)
    return bool(output.dtype) and not (is_lone and (not output.inexact or output.dtype == "float64"))


def _names(paths: list[str]) -> str:
    return listing(map(output_name, dict.fromkeys(paths)), limit=3)


def _structure_fault(only: list[list[str]]) -> Fault:
    return Fault("structure", "", evidence={"only_in_a": only[0], "only_in_b": only[1]})


def dtype(evidence: Evidence, *, cast: bool) -> Fault | None:
    """`cast`: the floats are expected to have different dtypes."""
    for path, other in evidence.paths.items():
        x, y = evidence.outputs["a"][path], evidence.outputs["b"][other]
        if x.dtype and y.dtype and x.dtype != y.dtype and not (cast and x.inexact and y.inexact):
            return Fault("dtype", "", evidence={"output": output_name(path), "a": x.dtype, "b": y.dtype})
    return None


def left_unjudged(evidence: Evidence) -> str | None:
    """Why equal outputs would not show that the models are the same. No output vouches for another."""
    a, b = evidence.outputs.values()
    cached = _cached(evidence)
    opaque = {p: o.text for outputs in (a, b) for p, o in outputs.items() if o.opaque and p not in cached}
    if opaque:
        things = listing(f"{output_name(path)} is {text}" for path, text in opaque.items())
        return f"{things}, which cannot be compared; return tensors instead"
    compared = {path: a[path] for path in evidence.paths if a[path].size and not a[path].opaque}
    if not compared:
        return "the models return no values that could be compared"
    # A cache may start out as infinities, so it matters only where it is all that there is.
    answers = [path for path in compared if path not in cached]
    blank = [path for path in answers or compared if a[path].non_finite == a[path].size]
    if blank:
        values = "every output value" if len(blank) == len(compared) else f"every value of {_names(blank)}"
        return f"{values} is NaN or infinite, which would hide any difference"
    # A row that was cut out of a batch may be mostly padding, and NaN there on purpose.
    spoilt = [path for path in answers if a[path].mostly_nan]
    if spoilt and evidence.labels.relation != "other-batch":
        return f"most values of {_names(spoilt)} are NaN, which would hide a difference there"
    return None
