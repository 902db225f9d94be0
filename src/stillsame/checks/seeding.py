"""`seeding`: in training mode, the model's randomness obeys the seed and its dropout acts."""

from __future__ import annotations

from dataclasses import replace

from stillsame import randomness
from stillsame.checks.context import CheckContext
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Trainable, is_training, modes_of, needs, state_of
from stillsame.errors import NotApplicable, StepFailed
from stillsame.randomness.runs import SeedRuns
from stillsame.report import Finding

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


def run(context: CheckContext) -> Result:
    try:
        with needs(context.runner, Trainable).rng_watcher(
            context.sides[0].inputs, training=can_train(context)
        ) as rng_watcher:
            lab = randomness.of_model(rng_watcher)
    except StepFailed as failure:
        raise refusal(context, failure) from failure
    if any(finding.kind in _UNEXPLAINED for finding in lab.findings) and _is_rounding(context):
        lab.findings = [finding for finding in lab.findings if finding.kind not in _UNEXPLAINED]
        lab.notes.append("In training mode, two runs with one seed differ by rounding.")
        if not lab.findings:
            return Result("rounding", notes=lab.notes)
    lab.findings = [as_found_earlier(finding, context) for finding in lab.findings]
    return result_of(lab)


def can_train(context: CheckContext) -> bool:
    """An exported graph keeps the mode that it was exported in."""
    return is_training(context.runner) or context.runner.info.train_mode


def refusal(context: CheckContext, failure: StepFailed) -> Exception:
    """Many sound models refuse inputs in training mode: one row for a batch norm, or no targets."""
    if all(modes_of(context.runner).values()):
        return failure
    return NotApplicable(f"in training mode the model raises {failure}")


def result_of(lab: SeedRuns) -> Result:
    if lab.undecided:
        return Result("inconclusive", lab.undecided, lab.findings, lab.notes)
    return Result("differs" if lab.findings else "identical", None, lab.findings, lab.notes)


def as_found_earlier(finding: Finding, context: CheckContext) -> Finding:
    """Under the kind and place that an earlier check gave this cause, so that the report joins the two."""
    if finding.kind not in (*_OF_RANDOMNESS, "reseeds-every-call"):
        return finding
    places = [finding.where, *finding.evidence.get("also_at", ())]
    earlier = [other for result in context.results.values() for other in result.findings]
    attributes = state_of(context.runner).attributes if earlier else {}
    for other in earlier:
        attribute = attributes.get(other.where or "")
        random = other.kind in _OF_RANDOMNESS or (attribute is not None and attribute.role == "generator")
        if random and (attribute.module if attribute else other.where) in places:
            return replace(finding, kind=other.kind, where=other.where)
    return finding


def _is_rounding(context: CheckContext) -> bool:
    runner, inputs = context.runner, context.sides[0].inputs
    runner = needs(runner, Trainable).in_train_mode() if runner.info.train_mode else runner
    return compare_steady_sides(Side(runner, inputs), Side(runner, inputs)).status == "rounding"
