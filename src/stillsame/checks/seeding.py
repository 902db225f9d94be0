"""`seeding` and `cost`: the checks that watch the random generators while the model runs."""

from __future__ import annotations

from dataclasses import replace

from stillsame import randomness
from stillsame.checks.context import CheckContext, is_refusal
from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Trainable, is_training, modes_of, needs, state_of
from stillsame.core.capabilities.rng import RngSite
from stillsame.errors import NotApplicable, StepFailed
from stillsame.randomness import set_up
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


def seeding(context: CheckContext) -> Result:
    """In training mode, the model's randomness obeys the seed and its dropout acts."""
    try:
        with needs(context.runner, Trainable).rng_watcher(
            context.sides[0].inputs, training=_can_train(context)
        ) as rng_watcher:
            runs = randomness.of_model(rng_watcher)
    except StepFailed as failure:
        raise _refusal(context, failure) from failure
    if any(finding.kind in _UNEXPLAINED for finding in runs.findings) and _is_rounding(context):
        runs.findings = [finding for finding in runs.findings if finding.kind not in _UNEXPLAINED]
        runs.notes.append("In training mode, two runs with one seed differ by rounding.")
        if not runs.findings:
            return Result("rounding", notes=runs.notes)
    runs.findings = [_as_found_earlier(finding, context) for finding in runs.findings]
    return runs.result()


def _can_train(context: CheckContext) -> bool:
    """An exported graph keeps the mode that it was exported in."""
    return is_training(context.runner) or context.runner.info.train_mode


def _refusal(context: CheckContext, failure: StepFailed) -> Exception:
    if all(modes_of(context.runner).values()):
        return failure
    return (NotApplicable if is_refusal(failure) else StepFailed)(
        f"in training mode the model raises {failure}"
    )


def _as_found_earlier(finding: Finding, context: CheckContext) -> Finding:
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


def cost(context: CheckContext) -> Result:
    """No set-up work, such as seeding or compiling, recurs on every call. It often hides in one mode."""
    constants: set[RngSite] = set()
    results, refused = [], {}
    for mode in ("eval", "training") if _can_train(context) else ("eval",):
        try:
            with needs(context.runner, Trainable).rng_watcher(
                context.sides[0].inputs, training=mode == "training"
            ) as rng_watcher:
                runs = SeedRuns(rng_watcher, model=True, check="cost")
                set_up.judge(runs, mode, constants)
        except StepFailed as failure:
            refused[mode] = failure
            continue
        runs.findings = [_as_found_earlier(finding, context) for finding in runs.findings]
        results.append(runs.result())
    if not results:
        raise refused["eval"]
    for mode, why in refused.items():
        if is_refusal(why):
            note = f"Set-up work was not counted in {mode} mode, which raises {why}."
            results.append(Result("skipped", notes=[note]))
        else:
            results.append(Result("inconclusive", f"in {mode} mode the model raises {why}"))
    return Result.worst(results)
