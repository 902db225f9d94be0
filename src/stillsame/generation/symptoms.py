"""Puts into words what is wrong with the texts, short of why."""

from __future__ import annotations

from stillsame.generation.bets import EVENTS, Excess
from stillsame.generation.sampling import SampleTest
from stillsame.generation.words import finding, named
from stillsame.report import Finding
from stillsame.wording import count

_REUSE = ("echo", "same-luck", "same-place")
# Other faults also make such draws somewhat more common. Reused numbers make them the rule.
_MOSTLY = 0.5


def of(hearing: SampleTest) -> Finding:
    return _impossible(hearing) if hearing.impossible else _misfit(hearing)


def _impossible(hearing: SampleTest) -> Finding:
    reference, first = hearing.reference, hearing.impossible[0]
    token = first.text[-1]
    allowed = "only the best is" if first.allowed == 1 else f"the best {first.allowed:,} are"
    why = "is ruled out there" if first.banned else f"has rank {first.rank:,} where {allowed} allowed"
    return finding(
        reference,
        "impossible-token",
        f"{len(hearing.impossible):,} of {count(hearing.tokens, 'token')} cannot come "
        f"from {hearing.settings}; at step {first.step}, {named(reference, token)} {why}",
        "Check the loop's filters, and that its model, cache and positions give the logits of a full pass.",
        {
            "step": first.step,
            "token": token,
            "rank": None if first.banned else first.rank,
            "text": reference.decoder.spelling(token),
            "impossible": len(hearing.impossible),
            "samples": hearing.tokens,
        },
    )


def _misfit(hearing: SampleTest) -> Finding:
    winners = hearing.bets.winners()
    reused = _reuse(hearing, winners)
    excess = reused or next((winner for winner in winners if winner.event not in _REUSE), winners[0])
    kind, fix = "distribution", "Check what the loop does to the logits, and how it draws from them."
    evidence = {"samples": hearing.tokens, "seen": excess.seen, "expected": excess.expected}
    if excess.event == "heat":
        way = "unlikely" if excess.seen > excess.expected else "likely"
        message = f"in {count(hearing.tokens, 'token')}, {way} ones come too often for {hearing.settings}"
    else:
        what = EVENTS[excess.event] if excess.token is None else named(hearing.reference, excess.token)
        came = f"came {count(round(excess.seen), 'time')}" if excess.seen else "never came"
        message = (
            f"in {count(hearing.tokens, 'token')}, {what} {came}, "
            f"where {hearing.settings} should give about {excess.expected:,.0f}"
        )
        if excess.token is not None:
            evidence["token"] = excess.token
        if not excess.seen:
            kind, fix = (
                "never-drawn",
                "Look for a mask or a filter that takes out more than the settings say.",
            )
    if reused:
        kind = "reused-randomness"
        fix = "Seed once, outside the loop and outside generate, and draw new numbers for each token."
        if len(set(hearing.texts)) == 1:
            message = f"all {count(len(hearing.texts), 'call')} gave one text, whatever the seed: {message}"
    return finding(hearing.reference, kind, message, fix, evidence)


def _reuse(hearing: SampleTest, winners: list[Excess]) -> Excess | None:
    for excess in winners:
        if excess.event == "echo" and len(set(hearing.texts)) <= len(hearing.texts) * _MOSTLY:
            if excess.seen > excess.expected:
                return excess
        elif excess.event in _REUSE and excess is winners[0] and excess.seen > excess.expected:
            return excess
    return None
