"""Dropout that is configured really acts."""

from __future__ import annotations

from collections import defaultdict

from stillsame.core.capabilities.rng import Dropout, RngSample
from stillsame.core.values import same_tree
from stillsame.randomness.runs import SeedRuns

_MESSAGES = {
    "single-layer": (
        "it acts only between stacked layers, and there is one",
        "Set it to 0, and apply a dropout layer to the output if one is wanted.",
    ),
    "not-training": (
        "the function is called with training=False",
        "Pass training=self.training, or a rate of 0 if none is wanted.",
    ),
    "thrown-away": (
        "its result is never used",
        "Go on with what it returns, as in x = dropout(x).",
    ),
    None: (
        "the layer draws nothing",
        "See that the rate reaches the dropout in training mode, and that its mask is not kept.",
    ),
}


def judge(seed_runs: SeedRuns, one: RngSample, other: RngSample) -> None:
    varies = not same_tree(one.result, other.result)
    dropouts = [*one.dropouts, *other.dropouts]
    # A layer may skip its work at random, so one draw in either run clears it.
    alive = {(d.site, d.why) for d in dropouts if d.drew or (d.drew is None and varies)}
    dead = [d for d in dropouts if (d.site, d.why) not in alive]
    named = {(d.site.module, d.site.function) for d in dead if d.why}
    alike: dict[tuple[str | None, ...], list[Dropout]] = defaultdict(list)
    for dropout in dead:
        if dropout.why or (dropout.site.module, dropout.site.function) not in named:
            alike[dropout.site.layer_type, dropout.setting, dropout.why].append(dropout)
    for first, *others in alike.values():
        setting = f"{first.setting}={first.rate:g}"
        why, fix = _MESSAGES[first.why]
        seed_runs.report(
            [dropout.site for dropout in (first, *others)],
            kind="dead-dropout",
            when="from its settings in training mode",
            message=f"the dropout of {first.site.layer_type} ({setting}) does nothing: {why}",
            fix=fix,
            rate=first.rate,
        )
