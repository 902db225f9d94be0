"""A model inside a wrapper, as PEFT or DataParallel make, has the other side's layers under longer names."""

from __future__ import annotations

from stillsame.core.run import Run

_LEAST_SHARE = 0.8


def prefixes_of(a: Run, b: Run) -> tuple[str, str]:
    """What stands before the names of each side. Nothing, if they share any name as they are."""
    x, y = ({call.key.path: call.layer_type for call in run.root.walk() if call.key.path} for run in (a, b))
    if x.keys() & y.keys():
        return "", ""
    prefix = _prefix(x, y)
    return (prefix, "") if prefix else ("", _prefix(y, x))


def _prefix(wrapped: dict[str, str], plain: dict[str, str]) -> str:
    """Any two containers number their layers alike, so most types must agree too."""
    first = next(iter(plain), None)
    for prefix in (path.removesuffix(first) for path in wrapped if first and path.endswith(f".{first}")):
        found = [wrapped[prefix + path] == kind for path, kind in plain.items() if prefix + path in wrapped]
        if len(found) >= _LEAST_SHARE * len(plain) and 2 * sum(found) > len(found) > 1:
            return prefix
    return ""
