"""Records the target at each version that a search tries, and reports the first change with its layer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stillsame.api.record_target import recorded_target
from stillsame.cli.bisect.search import History, Search, Setting, Unusable
from stillsame.core.progress import announce
from stillsame.errors import NotApplicable, StepFailed, UsageError
from stillsame.report import AcceptRules, CheckResult, Report
from stillsame.stages import CHECKS
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.load import load_target
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust
from stillsame.traces.diff import diff_traces
from stillsame.traces.diff.pair import OtherInputs
from stillsame.traces.file import write_trace
from stillsame.traces.model import Trace
from stillsame.wording import listing


@dataclass(frozen=True)
class VersionRecorder:
    history: History
    spec: TargetSpec
    python: Path
    device: str | None
    trust: Trust

    def trace(self, version: str, inputs_file: Path | None) -> Trace:
        setting = self.history.setting(version, self.spec)
        spec = replace(setting.spec, weights=self.spec.weights and str(Path(self.spec.weights).absolute()))
        announce(f"running {self.history.label(version)}")
        try:
            with _inherited(setting):
                target = load_target(spec, self.trust, self.device, self.python)
            try:
                if target.findings:
                    raise Unusable(f"its checkpoint does not load ({target.findings[0].message})")
                inputs = choose_inputs((target,), inputs_file, self.trust)
                return recorded_target(target, inputs, inputs_file, full=False)
            finally:
                target.model.runner.link.process.close()
        except (UsageError, StepFailed, NotApplicable) as error:
            why = str(error).replace(spec.location, self.spec.location)
            raise Unusable(f"it does not run: {why.rstrip('.')}") from None


@contextmanager
def _inherited(setting: Setting) -> Iterator[None]:
    """The worker takes its path and directory from this process, as it starts."""
    before, folder = os.environ.get("PYTHONPATH"), Path.cwd()
    own = [Path(entry).absolute() for entry in (before or "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [*setting.paths, *own]))
    try:
        if setting.folder is not None:
            setting.folder.mkdir(parents=True, exist_ok=True)
            os.chdir(setting.folder)
        yield
    finally:
        os.chdir(folder)
        if before is None:
            del os.environ["PYTHONPATH"]
        else:
            os.environ["PYTHONPATH"] = before


@dataclass(frozen=True, repr=False)
class Bisection(Report):
    last_good: str | None = None
    first_bad: str | None = None
    suspects: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        fields = ("last_good", "first_bad", "suspects", "skipped")
        return {**super().to_dict(), "bisect": {name: getattr(self, name) for name in fields}}


def _undecided(report: Report) -> str | None:
    return next((check for check in report.checks if check.status == "inconclusive"), report.checks[0]).reason


class Bisector:
    def __init__(
        self,
        recorder: VersionRecorder,
        inputs_file: Path | None,
        tolerance: float | None,
        rules: AcceptRules,
        scratch: Path,
    ) -> None:
        self._recorder, self._history = recorder, recorder.history
        self._inputs_file, self._replay = inputs_file, scratch / "good.trace"
        self._tolerance, self._rules = tolerance, rules
        self._good, *_, self._bad = self._history.parents
        self._traces: dict[str, Trace] = {}
        self._notes: list[str] = []

    def run(self) -> Bisection:
        good, bad = self._history.label(self._good), self._history.label(self._bad)
        self._start()
        try:
            whole = self._against_good(self._bad)
        except Unusable as why:
            raise UsageError(f"{bad}, given as --bad, cannot be used, as {why}. Try one near it.") from None
        if whole.verdict != "differs":
            note = f"There is nothing to bisect: no change was found between {good} and {bad}."
            return Bisection(
                whole.checks,
                whole.findings,
                list(dict.fromkeys([note, *whole.notes, *self._notes, *self._history.notes])),
            )
        return self._result(Search.over(self._history.parents, self._has_changed))

    def _start(self) -> None:
        """A target that differs from itself would put the blame on whatever comes next."""
        good = self._history.label(self._good)
        try:
            first, again = (self._recorder.trace(self._good, self._inputs_file) for _ in range(2))
        except Unusable as why:
            raise UsageError(f"{good}, given as --good, cannot be used, as {why}. Try one near it.") from None
        first, again = self._usable_stages(first), self._usable_stages(again)
        self._traces[self._good] = first
        write_trace(first, self._replay)
        try:
            control = self._diff(first, again, ("one run", "the next"))
        except OtherInputs:  # it draws them anew, so each version gets those of the first run
            control = self._against_good(self._good)
            self._traces[self._good] = first
        if control.verdict != "same":
            reason = control.findings[0].message if control.findings else _undecided(control)
            raise UsageError(
                f"Two runs of {good} are not the same ({reason}), so no change could be told from that. "
                "Seed or load the weights inside the target, and put the model in eval mode."
            )

    def _usable_stages(self, trace: Trace) -> Trace:
        """A stage that does not run at the good version would leave every version undecided."""
        if trace.stages is None:
            return trace
        described = trace.stages.descriptions
        self._notes += [
            f"The {stage} stage was left out, as it fails at --good ({described[stage].problem})."
            for stage in described
            if described[stage].problem
        ]
        usable = {stage: description for stage, description in described.items() if not description.problem}
        return replace(trace, stages=replace(trace.stages, descriptions=usable))

    def _diff(self, a: Trace, b: Trace, names: tuple[str, str]) -> Report:
        return diff_traces(a, b, names, tolerance=self._tolerance, rules=self._rules)

    def _between(self, a: str, b: str) -> Report:
        return self._diff(self._traces[a], self._traces[b], (self._history.label(a), self._history.label(b)))

    def _against_good(self, version: str) -> Report:
        reference, names = (
            self._traces[self._good],
            (self._history.label(self._good), self._history.label(version)),
        )
        for inputs_file in (self._inputs_file, self._replay):
            self._traces[version] = self._recorder.trace(version, inputs_file)
            try:
                return self._diff(reference, self._traces[version], names)
            except OtherInputs:
                self._notes.append(
                    f"The target gives different inputs at {names[1]}, so those of {names[0]} were used."
                )
        raise Unusable(f"it does not take the inputs of {names[0]}")

    def _has_changed(self, version: str) -> bool:
        report = self._against_good(version)
        if report.verdict == "inconclusive":
            raise Unusable(f"it could not be judged: {_undecided(report)}")
        return report.verdict == "differs"

    def _result(self, search: Search) -> Bisection:
        history, suspects = self._history, search.suspects
        # Neighbours show the one change alone, unless it only adds up with earlier ones.
        report = self._between(search.last_good, search.bad)
        if report.verdict != "differs":
            report = self._between(self._good, search.bad)
        first, *rest = report.findings
        bad, good = history.described(search.bad), history.described(search.last_good)
        when = f"since {history.label(search.bad)}"
        answer = f"the first {history.noun} that differs is {bad}, after {good}"
        if len(suspects) > 1:
            when += f" or a skipped {history.noun} before it"
            answer = f"the change came after {good}, with one of {listing(map(history.label, suspects), 8)}"
        skipped = {
            version: search.skipped[version] for version in history.parents if version in search.skipped
        }
        notes = [f"Skipped {history.label(version)}, as {why}." for version, why in skipped.items()]
        return Bisection(
            [CheckResult(first.check if first.check in CHECKS else "outputs", "differs", answer)],
            [replace(first, evidence={**first.evidence, "when": when}), *rest],
            list(dict.fromkeys([*notes, *report.notes, *self._notes, *history.notes])),
            last_good=search.last_good,
            first_bad=search.bad,
            suspects=suspects,
            skipped=skipped,
        )
