"""`seeding`: in training mode, the model's randomness obeys the seed and its dropout acts."""

from __future__ import annotations

from dataclasses import replace

from stillsame import seeding
from stillsame.backends.protocol import NotApplicable, StepFailed
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.judge.contrast import contrast
from stillsame.judge.side import Side
from stillsame.report import Finding
from stillsame.seeding.lab import Lab

_UNEXPLAINED = ("unrepeatable", "nondeterministic-kernel")
# What other checks call randomness that is out of the seed's reach.
_OF_RANDOMNESS = (
    *_UNEXPLAINED,
    "random-in-eval",
    "ignores-seed",
    "global-reseeded",
    "constant-seed",
    "repeated-draws",
)


def run(trial: Trial) -> Result:
    try:
        with trial.subject.sampler(trial.sides[0].inputs, training=can_train(trial)) as sampler:
            lab = seeding.of_model(sampler)
    except StepFailed as failure:
        raise refusal(trial, failure) from failure
    if any(finding.kind in _UNEXPLAINED for finding in lab.findings) and _is_rounding(trial):
        lab.findings = [finding for finding in lab.findings if finding.kind not in _UNEXPLAINED]
        lab.notes.append("In training mode, two runs with one seed differ by rounding.")
        if not lab.findings:
            return Result("rounding", notes=lab.notes)
    lab.findings = [as_found_earlier(finding, trial) for finding in lab.findings]
    return result_of(lab)


def can_train(trial: Trial) -> bool:
    """An exported graph keeps the mode that it was exported in."""
    return trial.subject.training or not trial.subject.exported


def refusal(trial: Trial, failure: StepFailed) -> Exception:
    """Many sound models refuse inputs in training mode: one row for a batch norm, or no targets."""
    if all(trial.subject.modes.values()):
        return failure
    return NotApplicable(f"in training mode the model raises {failure}")


def result_of(lab: Lab) -> Result:
    if lab.undecided:
        return Result("inconclusive", lab.undecided, lab.findings, lab.notes)
    return Result("differs" if lab.findings else "identical", None, lab.findings, lab.notes)


def as_found_earlier(finding: Finding, trial: Trial) -> Finding:
    """Under the kind and place that an earlier check gave this cause, so that the report joins the two."""
    if finding.kind not in (*_OF_RANDOMNESS, "reseeds-every-call"):
        return finding
    places = [finding.where, *finding.evidence.get("also_at", ())]
    earlier = [other for result in trial.results.values() for other in result.findings]
    slots = trial.subject.census().slots if earlier else {}
    for other in earlier:
        slot = slots.get(other.where or "")
        random = other.kind in _OF_RANDOMNESS or (slot is not None and slot.role == "generator")
        if random and (slot.module if slot else other.where) in places:
            return replace(finding, kind=other.kind, where=other.where)
    return finding


def _is_rounding(trial: Trial) -> bool:
    subject, inputs = trial.subject, trial.sides[0].inputs
    subject = subject if subject.exported else subject.in_train_mode()
    return contrast(Side(subject, inputs), Side(subject, inputs)).status == "rounding"
