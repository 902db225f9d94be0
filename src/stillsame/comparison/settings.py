"""Tells a fault in a file from the effect of its runtime's setting, by comparing with that off too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stillsame.comparison.noise import MEANINGLESS
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities.settings import HasSetting, Setting
from stillsame.core.values import output_name, paired_paths
from stillsame.report import Finding
from stillsame.wording import scientific

_FIGURES = ("output", "gap", "rounding", "predictions")


def compare_with_settings(a: Side, b: Side, compare: Callable[[Side, Side], Result]) -> Result:
    settings = {name: setting for name, side in (("a", a), ("b", b)) if (setting := _setting(side))}
    if not settings or a.native.failure or b.native.failure:
        return compare(a, b)
    plain = _without_setting(a), _without_setting(b)
    if any(setting.narrows for setting in settings.values()) and largest_gap(*plain) is not None:
        return _finer_first(a, b, plain, settings, compare)
    result = compare(a, b)
    if (
        result.findings
        and (left := largest_gap(*plain)) is not None
        and left < (largest_gap(a, b) or 0.0) / 2
    ):
        return _blamed(result, a, b, settings, left) if compare(*plain).agrees else result
    return result


def _finer_first(
    a: Side,
    b: Side,
    plain: tuple[Side, Side],
    settings: dict[str, Setting],
    compare: Callable[[Side, Side], Result],
) -> Result:
    """A fault in the file is there at any precision, and is best seen at the higher one."""
    finer = compare(*plain)
    gap, left = largest_gap(a, b) or 0.0, largest_gap(*plain) or 0.0
    notes = [
        f"{setting.fact}. As {name} runs, the gap is {scientific(gap)}; {setting.without} it is "
        f"{scientific(left)}, and faults in the file were looked for there. {setting.switch}"
        for name, setting in settings.items()
    ]
    if finer.findings:
        return replace(finer, notes=[*finer.notes, *notes])
    result = compare(a, b)
    # Where the twin loses the result too it decides nothing, but the run without the setting does.
    if finer.agrees and (result.findings or (not result.agrees and gap > MEANINGLESS)):
        return _blamed(result, a, b, settings, left)
    # The file was judged at the higher precision, so that says how small a change would have been seen.
    result = replace(Result.worst([result, finer]), resolution=finer.resolution)
    return replace(result, notes=[*finer.notes, *notes]) if gap or left else result


def _blamed(result: Result, a: Side, b: Side, settings: dict[str, Setting], left: float) -> Result:
    first = next(iter(result.findings), None)
    name, setting = list(settings.items())[-1]
    if first is not None:
        figures = {key: first.evidence[key] for key in _FIGURES if key in first.evidence}
    else:
        path, gap = max(_gaps(a, b).items(), key=lambda item: item[1])
        figures = {"output": output_name(path), "gap": gap}
    proof = f"{setting.without}, the outputs agree to rounding ({scientific(left)})"
    finding = Finding(
        check=first.check if first else "outputs",
        kind="precision-cast" if setting.narrows else "fused-path",
        where=first.where if first else None,
        message=f"the file is right, but {setting.fact}, and that changes the results of {name}",
        confirmed=True,
        evidence={**figures, "proof": proof},
        fix=setting.switch,
    )
    return Result("differs", findings=[finding])


def _setting(side: Side) -> Setting | None:
    return side.runner.setting if isinstance(side.runner, HasSetting) else None


def _without_setting(side: Side) -> Side:
    runner = side.runner
    if not isinstance(runner, HasSetting) or runner.setting is None:
        return side
    stated = side.precision if side.precision != runner.info.precision else None
    return Side(runner.without_setting(), side.inputs, stated)


def largest_gap(a: Side, b: Side) -> float | None:
    """The largest relative gap among the outputs. None if a side does not run."""
    if a.native.failure or b.native.failure:
        return None
    return max(_gaps(a, b).values(), default=0.0)


def _gaps(a: Side, b: Side) -> dict[str, float]:
    x, y = a.native.outputs, b.native.outputs
    return {p: a.padding.gap(x[p], y[q]).relative for p, q in paired_paths(x, y)}
