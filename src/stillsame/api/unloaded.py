"""Weights that a checkpoint left without values are a finding on that side."""

from __future__ import annotations

from dataclasses import replace

from stillsame.report import AcceptRules, Finding, Report
from stillsame.targets.target import Target
from stillsame.wording import listing

# Past weights without values, a search for other code finds only what they did.
_FOLLOWING = ("computation", "non-finite", "unexplained")


def blame_unloaded_weights(report: Report, a: Target, b: Target, accept: AcceptRules) -> Report:
    """Adds to the targets' findings, and returns the report less the findings that those replace.

    Weights that both sides lack, and draw alike, stay a note.
    """
    for name, target, other in (("b", b, a), ("a", a, b)):
        unloaded = {key for key, loaded in target.loaded.items() if not loaded}
        blamed = [f for f in report.findings if f.kind == "parameter" and _keys(f) <= unloaded]
        keys = [key for finding in blamed for key in sorted(_keys(finding), key=finding.where.__ne__)]
        keys += sorted(key for key in unloaded.difference(keys) if other.loaded.get(key))
        if keys:
            both = all(other.loaded.get(key) is False for key in keys)
            finding = _finding("on both sides" if both else f"in {name}", target, keys, blamed)
            rest = [f for f in report.findings if f not in blamed]
            if not accept.covers(finding):
                rest = [f for f in rest if f.kind not in _FOLLOWING]
            target.findings.append(finding)
            report = replace(report, findings=rest)
    return report


def _keys(finding: Finding) -> set[str]:
    evidence = finding.evidence
    return {finding.where or "", *evidence.get("also_at", ()), *evidence.get("attributes", ())}


def _finding(side: str, target: Target, keys: list[str], blamed: list[Finding]) -> Finding:
    """It keeps what was measured and proved of these weights."""
    finding = Finding(
        check="state-dict",
        kind="missing-keys",
        where=keys[0],
        message=f"{side}, {listing(keys, limit=3)} got no values from the checkpoint of "
        f"{target.spec.label}, and {'holds' if len(keys) == 1 else 'hold'} random or uninitialised numbers",
        fix="Save the checkpoint with these keys. If they are meant to be tied to another weight, set "
        "tie_word_embeddings in the config, or use a release that ties them.",
    )
    if blamed:
        first = blamed[0]
        kept = {
            name: value for name, value in first.evidence.items() if name not in ("also_at", "attributes")
        }
        finding = replace(
            finding, source=first.source, confirmed=first.confirmed, evidence=kept, exhibit=first.exhibit
        )
    return replace(finding, evidence={**finding.evidence, **({"also_at": keys[1:]} if keys[1:] else {})})
