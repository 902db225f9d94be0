"""`repeat` and `batch`: does a server agree with itself?"""

from __future__ import annotations

from stillsame.checks.servers.agreement import NOISE_SLACK, Agreement, ceiling, status_of
from stillsame.checks.servers.session import AT_ONCE, OwnNoise
from stillsame.comparison.result import Result
from stillsame.report import Finding
from stillsame.wording import scientific


def judge_repeat(noise: OwnNoise, unit: float | None, name: str) -> Result:
    repeated, reread = noise.repeated, noise.reread
    if repeated.identical if repeated.gap is None else repeated.gap <= ceiling(unit):
        if reread is None or reread.typical <= ceiling(unit):
            size = f"its own noise is {scientific(noise.size)}" if noise.size else None
            return Result("rounding" if noise.size else "identical", size and f"{name}: {size}")
        message = f"{name} scores a token differently while it writes a text than when it reads that text"
        fix = "Turn off any quantised cache, sliding cache or speculative decoding, to see which is at fault."
        return _differs("repeat", "cache-mismatch", message, fix, reread)
    if repeated.gap is None and repeated.typical <= 0.5:
        return Result("rounding", f"{name}: asked twice, {repeated}")
    fix = "See that all replicas behind the address hold one model, and that temperature 0 is greedy."
    return _differs("repeat", "unrepeatable", f"{name} gives two answers to one request", fix, repeated)


def judge_batch(noise: OwnNoise, unit: float | None, name: str, due: float = 0.0) -> Result:
    """`due` is the noise that a twin of the server has."""
    if (found := noise.together) is None:
        return Result("skipped", f"{name} was not sent several requests at once")
    size = max(noise.size, min(due, ceiling(unit) / NOISE_SLACK))
    status = status_of(found, size, unit)
    if status == "differs":
        how = "in one request" if found.output == "embeddings" else f"{AT_ONCE} at a time"
        message = f"{name} answers differently when inputs come {how} than when they come singly"
        fix = "Serve one request at a time until the engine is fixed, and report it with this finding."
        return _differs("batch", "batch-dependence", message, fix, found)
    if status == "inconclusive":
        why = "which rounding may explain; compare it with its source model"
        return Result(status, f"{name}: with several requests at once, {found}, {why}")
    return Result(
        status, None if status == "identical" else f"{name}: with several requests at once, {found}"
    )


def _differs(check: str, kind: str, message: str, fix: str, found: Agreement) -> Result:
    evidence = {"when": "in the server", **found.evidence}
    finding = Finding(check=check, kind=kind, where=None, message=message, evidence=evidence, fix=fix)
    return Result("differs", findings=[finding])
