"""Holds what a server showed against the twin of the reference, in the precision that is known or found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stillsame.comparison.noise import MEANINGLESS, most_a_cast_costs
from stillsame.comparison.quantisation.finding import quantisation_finding
from stillsame.comparison.result import Result
from stillsame.comparison.twin import Judgement, Observation, Reference, Twin
from stillsame.core.precision import precision_named
from stillsame.core.runner import Runner
from stillsame.generation.choices import USUAL_QUANTISERS
from stillsame.report import Finding
from stillsame.report.prose import sizes

ANY_PRECISION = ("float32", "float16", "bfloat16", *USUAL_QUANTISERS)


@dataclass(frozen=True)
class Served:
    """What the judges need to know of the side that is a server."""

    name: str
    precisions: Sequence[str]
    """Empty if unknown."""

    @property
    def names(self) -> dict[str, str]:
        return {"ours": "a" if self.name == "b" else "b", "theirs": self.name}

    def needs_precision(self, size: str, likely: str) -> Result:
        why = f"{self.name} does not say what it works in, and {likely} would explain that"
        return Result(
            "inconclusive", f"{size}; {why}. Add its precision to the address, as in ,precision={likely}"
        )

    def quantisation(self, precision: str, effect: dict[str, Any]) -> Finding:
        proof = f"{self.names['ours']}, quantised to {precision}, moves about as far or further"
        finding = quantisation_finding(effect, {}, [precision], confirmed=True, proof=proof, side=self.name)
        return replace(finding, fix="If this effect is acceptable, accept quantisation.")


def judge_observation(
    runner: Runner, observation: Observation, served: Served, effect: dict[str, Any]
) -> tuple[Result, Judgement]:
    """`effect` is the evidence of what the gap means for the answers."""
    reference = Reference(runner, [observation])
    *finer, coarsest = served.precisions or ANY_PRECISION
    twins = (
        Twin(reference, name)
        for name in finer
        if effect["gap"] <= most_a_cast_costs(precision_named(name).unit)
    )
    judgement = Judgement.of(next((t for t in twins if t.sizes.healthy), None) or Twin(reference, coarsest))
    if judgement.residual <= MEANINGLESS < judgement.allowed:
        # The twin's 4 bits are coarser than a real quantiser's. So less is allowed than it shows.
        held = replace(judgement.sizes, allowed=MEANINGLESS)
        judgement = replace(judgement, sizes=held, resolution=MEANINGLESS)
    result = judgement.result(side="a" if served.name == "a" else "b")
    known = bool(served.precisions) or judgement.precision == "float32"
    if not result.findings and not known:
        return served.needs_precision(next(sizes(judgement.figures)), judgement.precision), judgement
    findings = [_of_a_server(finding, served, effect) for finding in result.findings]
    if served.precisions and precision_named(judgement.precision).quantised and judgement.explains_all:
        findings.append(served.quantisation(judgement.precision, {} if findings else effect))
        findings[-1] = replace(findings[-1], confirmed=result.status != "inconclusive")
    status = "differs" if findings and result.agrees else result.status
    reason = result.reason if status == result.status else None
    return replace(result, status=status, reason=reason, findings=findings), judgement


def _of_a_server(finding: Finding, served: Served, effect: dict[str, Any]) -> Finding:
    finding = replace(finding, evidence={**effect, **finding.evidence})
    if finding.kind != "unexplained":
        return finding
    fix = (
        f"See that {served.name} has loaded this model, with no adapter and no overridden setting. If it "
        "serves a GGUF file, compare that file, which names the tensor or setting. If it works in a "
        "narrower type, add that to its address as ,precision=."
    )
    return replace(finding, evidence={**finding.evidence, "when": "in the network"}, fix=fix)
