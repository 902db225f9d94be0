"""A setting that both configs have, and that the code of one side leaves out."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace

from stillsame.comparison.result import also_found_by
from stillsame.errors import StepFailed
from stillsame.report import Finding
from stillsame.stages.source import Question, Settings
from stillsame.stages.trial import Trial

_MOST_TRIED = 8


def with_ignored_setting(
    finding: Finding, trial: Trial, agrees_with: Callable[[int, Settings], bool]
) -> Finding | None:
    """Proved by turning the setting off on the side that applies it, which then agrees with the other."""
    # A private setting, such as the attention's implementation, only chooses the code that is at fault.
    chooses_code = finding.kind == "setting" and "._" in (finding.where or "")
    if not finding.where or not (finding.kind == "computation" or chooses_code):
        return None
    for side, name in itertools.islice(_switches(trial, finding.where), _MOST_TRIED):
        value = trial.settings[side][name]
        off = False if value is True else None
        # Building it again may be enough, if it was changed after loading.
        if agrees_with(side, {name: off}) and not agrees_with(side, {}):
            applies, ignores = trial.names[side], trial.names[1 - side]
            proof = f"with {name} set to {json.dumps(off)}, {applies} agrees with {ignores}"
            evidence = {**also_found_by(finding, "config").evidence, "ignored_setting": name, "proof": proof}
            return replace(
                finding,
                message=f"{ignores} ignores {name}, which is {json.dumps(value)} in both configs; "
                + finding.message,
                confirmed=True,
                evidence=evidence,
                fix=f"Make {ignores} apply {name}, or run it with the code that {applies} uses.",
            )
    return None


def _switches(trial: Trial, place: str) -> Iterator[tuple[int, str]]:
    """Those that the layer's code reads, that are on, and that may have an off: flags and floats."""
    for side in (0, 1):
        try:
            (answer,) = trial.answers(side, [Question.of("read_at", place)])
        except StepFailed:
            continue
        for name in (answer or {}).get("settings", ()):
            value = trial.settings[side][name]
            if value and isinstance(value, bool | float) and value == trial.settings[1 - side].get(name):
                yield side, name
