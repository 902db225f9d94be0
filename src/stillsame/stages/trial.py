"""Puts the same questions to both sides of one stage, and finds the settings behind answers that differ."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packaging.version import InvalidVersion, Version

from stillsame.comparison.result import Result
from stillsame.errors import StepFailed
from stillsame.portable.stages.text import NO_LIMIT
from stillsame.report import Finding
from stillsame.stages.source import Answer, Description, Question, Settings, Source, brief
from stillsame.wording import listing

Agree = Callable[[Answer, Answer], bool]
_LONGEST_SHOWN = 60


@dataclass(frozen=True)
class Difference:
    question: Question
    a: Answer
    b: Answer


@dataclass(frozen=True)
class Cause:
    setting: str | None
    """None for the differences that no setting was shown to explain."""
    differences: list[Difference]
    others: tuple[str, ...] = ()
    """The settings that were made equal, so that this one shows alone."""


def equal_answers(a: Answer, b: Answer) -> bool:
    """`tokens` only shows the ids to a reader, and each library spells them in its own way."""
    return all(a[key] == b[key] for key in a.keys() & b.keys() - {"tokens"})


def _shown(setting: str, value: object) -> str:
    unlimited = setting == "model_max_length" and isinstance(value, int | float) and value >= NO_LIMIT
    return "unlimited" if unlimited else json.dumps(value, ensure_ascii=False)


def _is_older(library: str, other: str | None) -> bool:
    (name, _, version), (other_name, _, other_version) = library.partition(" "), (other or "").partition(" ")
    try:
        return name == other_name and Version(version) < Version(other_version)
    except InvalidVersion:
        return False


@dataclass
class Trial:
    stage: str
    sources: tuple[Source, Source]
    descriptions: tuple[Description, Description]
    names: tuple[str, str] = ("a", "b")
    agree: Agree = equal_answers
    _known: dict[tuple[int, tuple[str, ...], Question], Answer | None] = field(default_factory=dict)

    @property
    def settings(self) -> tuple[Settings, Settings]:
        return self.descriptions[0].settings, self.descriptions[1].settings

    @property
    def one_library(self) -> bool:
        a, b = self.descriptions
        return a.library is not None and a.library == b.library

    @cached_property
    def changed_settings(self) -> list[str]:
        a, b = self.settings
        names = {**a, **b} if self.one_library else [name for name in a if name in b]
        return [name for name in names if a.get(name) != b.get(name)]

    @property
    def edited(self) -> int | None:
        """The side that gets the other's settings."""
        return next((side for side in (1, 0) if self.sources[side].editable), None)

    def with_recorded(self, questions: Iterable[Question]) -> list[Question]:
        held = (question for source in self.sources for question in source.recorded(self.stage))
        return list(dict.fromkeys([*questions, *held]))

    def answers(
        self, side: int, questions: Sequence[Question], equalised: Sequence[str] = ()
    ) -> list[Answer | None]:
        """`equalised` names the settings in which the edited side follows the other."""
        names = tuple(equalised) if side == self.edited else ()
        if new := [question for question in questions if (side, names, question) not in self._known]:
            settings = {name: self.settings[1 - side].get(name) for name in names}
            found = self.sources[side].ask(self.stage, new, settings or None)
            self._known.update({(side, names, q): answer for q, answer in zip(new, found, strict=True)})
        return [self._known[side, names, question] for question in questions]

    def compared(self, questions: Sequence[Question], equalised: Sequence[str] = ()) -> list[Difference]:
        """Both answers, wherever both sides gave one and at most one refused."""
        rows = zip(questions, *(self.answers(side, questions, equalised) for side in (0, 1)), strict=True)
        return [Difference(q, a, b) for q, a, b in rows if a and b and not ("error" in a and "error" in b)]

    def differences(self, questions: Sequence[Question], equalised: Sequence[str] = ()) -> list[Difference]:
        pairs = self.compared(questions, equalised)
        return [d for d in pairs if "error" in d.a or "error" in d.b or not self.agree(d.a, d.b)]

    def causes(self, questions: Sequence[Question]) -> list[Cause]:
        """The fewest settings that make the answers agree once they are put in, then what is left."""
        found = self.differences(questions)
        if not found or self.edited is None:
            return [Cause(None, found)] if found else []

        def left(names: Sequence[str]) -> set[Question] | None:
            try:
                return {difference.question for difference in self.differences(questions, names)}
            except StepFailed:  # these settings do not go together
                return None

        # All at once first, as some work only together. One that does not fit must not block the rest.
        groups = [self.changed_settings, *([name] for name in self.changed_settings)]
        needed, rest = list[str](), {difference.question for difference in found}
        for group in groups:
            more = [*needed, *(name for name in group if name not in needed)]
            if rest and (after := left(more)) is not None and after < rest:
                needed, rest = more, after
        for name in reversed(needed):
            fewer = [other for other in needed if other != name]
            if (after := left(fewer)) is not None and after <= rest:
                needed, rest = fewer, after
        causes = []
        for name in needed:
            others = tuple(other for other in needed if other != name)
            alone = self.differences(questions, others) if left(others) is not None else []
            # A setting may have to change only for the sake of another, as merges do with a vocabulary.
            own = [d for d in alone if d.question not in rest]
            if not own:
                own, others = [d for d in found if d.question not in rest], ()
            causes.append(Cause(name, own, others))
        if rest:
            causes.append(Cause(None, self.differences(questions, needed), tuple(needed)))
        return causes

    def values(self, setting: str, *, short: bool = False) -> str:
        """As in "padding_side is "left" in a and "right" in b", or shorter where the values are long."""
        a, b = (_shown(setting, side.get(setting)) for side in self.settings)
        if max(len(a), len(b)) > _LONGEST_SHOWN:
            return setting if short else f"{setting} differs"
        if short:
            return f"{setting} ({a} against {b})"
        return f"{setting} is {a} in {self.names[0]} and {b} in {self.names[1]}"

    def finding(
        self,
        cause: Cause,
        message: str,
        evidence: dict[str, Any],
        *,
        suspects: Sequence[str] | None = None,
        otherwise: str | None = None,
    ) -> Finding:
        """With no proven setting, `suspects` are those that could do this, and `otherwise` is the place."""
        a, b = self.names
        if cause.setting is not None:
            named, side = [cause.setting], self.edited or 0
            too = f" (and {listing(cause.others)})" if cause.others else ""
            proof = (
                f"once {self.names[side]} has the {cause.setting}{too} of {self.names[1 - side]}, they agree"
            )
        else:
            possible = self.changed_settings if suspects is None else suspects
            named = [name for name in self.changed_settings if name in possible and name not in cause.others]
            proof = "no setting could be put in" if self.edited is None else "no setting explains it"
        evidence = {**evidence, "proof": proof}
        if named:
            message = f"{listing(map(self.values, named), 3)}: {message}"
            evidence |= {
                key: brief(side.get(named[0])) for key, side in zip("ab", self.settings, strict=True)
            }
            fix = f"Give {b} the {listing(named, 3)} of {a}."
        else:
            fix = f"Use the {self.stage.replace('-', ' ')} of {a} for {b}."
        if len(named) > 1:
            evidence["also_at"] = [f"{self.stage}.{name}" for name in named[1:]]
        fix = self.across_releases(fix)
        place = named[0] if named else otherwise
        return Finding(
            check=self.stage,
            kind=self.stage,
            where=f"{self.stage}.{place}" if place else self.stage,
            message=message,
            confirmed=cause.setting is not None,
            evidence=evidence,
            fix=fix,
        )

    def across_releases(self, fix: str) -> str:
        """Where each side has its own release of the library, the files may not be at fault."""
        a, b = self.descriptions
        if not (a.library and b.library) or self.one_library:
            return fix
        if _is_older(a.library, a.saved_with) and not _is_older(b.library, a.saved_with):
            return (
                f"If the files are equal, {a.library} is too old for what {a.saved_with} saved: upgrade it "
                f"in {self.names[0]}, or save the model with it. If they are not, {fix[0].lower()}{fix[1:]}"
            )
        return f"{fix} If the files are equal, the library reads them differently: pin {a.library}."

    def result(self, findings: list[Finding], tried: str | None) -> Result:
        """`tried` counts what both sides answered, as in "12 chats". None if that is nothing."""
        if findings:
            return Result("differs", findings=findings)
        if tried is None:
            return Result("inconclusive", "there is no input that both sides could be tried on")
        if not self.changed_settings:
            return Result("identical")
        return Result("identical", f"on {tried}, though they differ in {listing(self.changed_settings, 4)}")
