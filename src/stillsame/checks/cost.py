"""`cost`: no set-up work, such as seeding or compiling, is done again on every call."""

from __future__ import annotations

from stillsame.backends.draws import Site
from stillsame.backends.protocol import StepFailed
from stillsame.checks.results import Result
from stillsame.checks.seeding import as_found_earlier, can_train, result_of
from stillsame.checks.trial import Trial
from stillsame.seeding import set_up
from stillsame.seeding.lab import Lab


def run(trial: Trial) -> Result:
    """In each mode, since such work often hides in only one."""
    constants: set[Site] = set()
    results, refused = [], {}
    for mode in ("eval", "training") if can_train(trial) else ("eval",):
        try:
            with trial.subject.sampler(trial.sides[0].inputs, training=mode == "training") as sampler:
                lab = Lab(sampler, model=True, check="cost")
                set_up.judge(lab, mode, constants)
        except StepFailed as failure:
            refused[mode] = failure
            continue
        lab.findings = [as_found_earlier(finding, trial) for finding in lab.findings]
        results.append(result_of(lab))
    if not results:
        raise refused["eval"]
    result = Result.worst(results)
    result.notes += [
        f"Set-up work was not counted in {mode} mode, which raises {why}." for mode, why in refused.items()
    ]
    return result
