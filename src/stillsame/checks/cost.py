"""`cost`: no set-up work, such as seeding or compiling, is done again on every call."""

from __future__ import annotations

from stillsame.checks.context import CheckContext
from stillsame.checks.seeding import as_found_earlier, can_train, result_of
from stillsame.comparison.result import Result
from stillsame.core.capabilities import Trainable, needs
from stillsame.core.capabilities.rng import Site
from stillsame.errors import StepFailed
from stillsame.randomness import set_up
from stillsame.randomness.runs import SeedRuns


def run(context: CheckContext) -> Result:
    """In each mode, since such work often hides in only one."""
    constants: set[Site] = set()
    results, refused = [], {}
    for mode in ("eval", "training") if can_train(context) else ("eval",):
        try:
            with needs(context.runner, Trainable).rng_watcher(
                context.sides[0].inputs, training=mode == "training"
            ) as rng_watcher:
                lab = SeedRuns(rng_watcher, model=True, check="cost")
                set_up.judge(lab, mode, constants)
        except StepFailed as failure:
            refused[mode] = failure
            continue
        lab.findings = [as_found_earlier(finding, context) for finding in lab.findings]
        results.append(result_of(lab))
    if not results:
        raise refused["eval"]
    result = Result.worst(results)
    result.notes += [
        f"Set-up work was not counted in {mode} mode, which raises {why}." for mode, why in refused.items()
    ]
    return result
