"""Judges two servers, or one server on two days, by their transcripts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stillsame.checks.servers import agreement
from stillsame.checks.servers.agreement import Agreement, allowed_by, arithmetic_unit, status_of
from stillsame.checks.servers.language_model import context_lost
from stillsame.checks.servers.own_checks import judge_batch, judge_repeat
from stillsame.checks.servers.stages import by_counts
from stillsame.checks.servers.transcript import Transcript
from stillsame.comparison.quantisation.finding import quantisation_finding
from stillsame.comparison.result import Result
from stillsame.core.precision import precision_named
from stillsame.report import Finding
from stillsame.wording import count, listing, scientific

_WITH_THE_SOURCE = "compare each with its source model"
# Sums over ten times as many tokens as the noise was measured on have about three times the error.
_LONG_GROWTH = 3


def judge_transcripts(a: Transcript, b: Transcript, names: Sequence[str]) -> dict[str, Result]:
    """`tokenizer` is among them, and goes by the counts of tokens."""
    sides = list(zip(names, (a, b), strict=True))
    own = [(name, arithmetic_unit(t.precisions), noise) for name, t in sides for noise in t.noise.values()]
    results = {
        "outputs": Result.worst(_outputs(a, b, part, names) for part in {**a.noise, **b.noise}),
        "repeat": Result.worst(judge_repeat(noise, unit, name) for name, unit, noise in own),
        "batch": Result.worst(judge_batch(noise, unit, name) for name, unit, noise in own),
    }
    if a.answers and b.answers and a.chats_only == b.chats_only:
        counts = [(x.read or 0, x.read and y.read) for x, y in zip(a.answers, b.answers, strict=True)]
        results["tokenizer"] = by_counts(counts, a.prompts, names)
        if a.long_answer or b.long_answer:
            after = Result("skipped", "short prompts have to agree first")
            results["length"] = _length(a, b, names) if results["outputs"].agrees else after
    return results


def _outputs(a: Transcript, b: Transcript, part: str, names: Sequence[str]) -> Result:
    if part not in a.noise or part not in b.noise:
        what = "embeddings" if part == "vectors" else "text"
        return Result("inconclusive", f"only {names[part in b.noise]} gives {what}")
    if part == "vectors":
        return _judged("outputs", agreement.of_vectors(a.vectors, b.vectors), a, b, part, names)
    if a.chats_only != b.chats_only:
        return Result("inconclusive", f"{names[b.chats_only]} takes chats alone; {_WITH_THE_SOURCE}")
    # Prompts that came to other tokens say nothing of the networks.
    pairs = [
        (x, y)
        for x, y in zip(a.answers, b.answers, strict=True)
        if not (x.read and y.read) or x.read == y.read
    ]
    if not any(x.text or y.text or x.steps for x, y in pairs):
        return Result(
            "inconclusive", "there is no prompt that both sides tokenized the same way and answered"
        )
    return _judged("outputs", agreement.of_completions(*zip(*pairs, strict=True)), a, b, part, names)


def _length(a: Transcript, b: Transcript, names: Sequence[str]) -> Result:
    x, y = a.long_answer, b.long_answer
    if x is None or y is None or a.long_prompt != b.long_prompt:
        return Result(
            "inconclusive", "the long prompts are not the same, as after a change of the context size"
        )
    if x.read and y.read and x.read != y.read:
        fewer, more = sorted((x.read, y.read))
        if fewer < 0.9 * more:
            return Result("differs", findings=[context_lost(names[y.read == fewer], fewer, more)])
        return Result("inconclusive", "the long prompt gets different tokens on the two sides")
    found = agreement.of_completions([x], [y])
    when = f"after {count(x.read, 'token')}" if x.read else "after a long prompt"
    if found.gap is None and found.changed:  # one text may turn on one near-tie
        return Result("inconclusive", f"{when}, the texts differ; {_WITH_THE_SOURCE}")
    result = _judged("length", found, a, b, "answers", names)
    result.reason = None if result.findings else ", ".join(filter(None, [when, result.reason]))
    for finding in result.findings:
        finding.evidence["when"] = when
    return result


def _judged(
    check: str, found: Agreement, a: Transcript, b: Transcript, part: str, names: Sequence[str]
) -> Result:
    unit = arithmetic_unit([*a.precisions, *b.precisions]) if a.precisions and b.precisions else None
    own = a.noise[part], b.noise[part]
    noise = max(side.size for side in own)
    if part == "vectors":  # they have no second way to be read, so the batch is what changes the kernels
        noise = max(noise, min(side.together.typical if side.together else 0.0 for side in own))
    if check == "length":
        noise, unit = noise * _LONG_GROWTH, unit and unit * _LONG_GROWTH
    status = status_of(found, noise, unit)
    size = f"{found}, beside the servers' own noise of {scientific(noise)}" if found.gap else str(found)
    if status in ("identical", "rounding"):
        blind = ["Only texts could be compared, so a change that alters no token is not seen."] * (
            found.gap is None
        )
        resolution = None if found.gap is None or check != "outputs" else allowed_by(noise, unit)
        return Result(status, None if status == "identical" else size, notes=blind, resolution=resolution)
    if (quantised := _more_quantised(a, b)) is not None and found.changed <= found.total / 2:
        proof = f"two servers cannot show that this is all; {_WITH_THE_SOURCE}"
        schemes = (a, b)[quantised].precisions
        finding = quantisation_finding(found.evidence, {}, schemes, confirmed=False, proof=proof)
        message = f"{names[quantised]} is quantised to {listing(schemes)}, and {names[1 - quantised]} is not"
        fix = "If this effect is acceptable, accept quantisation."
        return Result("differs", findings=[replace(finding, check=check, message=message, fix=fix)])
    if status == "inconclusive":
        return Result(status, f"{size}; other rounding may explain that, so {_WITH_THE_SOURCE}")
    finding = Finding(
        check=check,
        kind="unexplained",
        where=None,
        message="the servers are further from each other than either is from itself",
        evidence={**found.evidence, "when": "in the network", **({"rounding": noise} if found.gap else {})},
        fix=f"To learn which is right and why, {_WITH_THE_SOURCE}.",
    )
    return Result("differs", findings=[finding])


def _more_quantised(a: Transcript, b: Transcript) -> int | None:
    """The side that has a quantiser which the other is not known to have."""
    held = [list(map(precision_named, side.precisions)) for side in (a, b)]
    units = [max((precision.unit for precision in side if precision.quantised), default=0.0) for side in held]
    return int(units[1] >= units[0]) if any(units) and held[0] != held[1] else None
