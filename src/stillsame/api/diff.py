"""`stillsame.diff`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from stillsame.api import arguments
from stillsame.api.guards import guarded
from stillsame.report import AcceptRules, Report
from stillsame.traces.diff import diff_traces
from stillsame.traces.file import as_path, read_trace


@guarded
def diff(
    path_a: str | os.PathLike[str],
    path_b: str | os.PathLike[str],
    *,
    accept: str | Iterable[str] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Are two traces of the same model? If not: the first layer that differs, and what changed there.

    Args:
        path_a, path_b: files that `record` wrote, from the same inputs. Places are named as in the first.
        accept: findings that are intended, as "kind" or "kind:where-glob".
        tolerance: the relative gap to allow after a change made on purpose. Rounding needs none.
    """
    rules = AcceptRules(accept)
    arguments.require_tolerance(tolerance)
    a, b = as_path(path_a, "path_a"), as_path(path_b, "path_b")
    names = (a.name, b.name) if a.name != b.name else (str(a), str(b))
    first, second = read_trace(a), read_trace(b)
    if first.served is not None or second.served is not None:
        from stillsame.api.server_traces import diff_servers

        return rules.apply(diff_servers(first, second, names, tolerance))
    return diff_traces(first, second, names, tolerance=tolerance, rules=rules)
