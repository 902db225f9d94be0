"""Judges whether randomness obeys the seed. It knows no framework: a `RngWatcher` makes the runs."""

from __future__ import annotations

from stillsame.core.capabilities.rng import RngWatcher
from stillsame.core.values import Opaque, output_name, same_tree
from stillsame.randomness import dropout, repeating, streams
from stillsame.randomness.runs import OTHER_SEED, SEED, SeedRuns
from stillsame.wording import listing


def of_function(rng_watcher: RngWatcher) -> SeedRuns:
    """Runs follow one another as in the user's program: whatever one leaves behind, the next one finds."""
    lab = SeedRuns(rng_watcher, model=False)
    rng_watcher.mark()

    if repeating.holds(lab, SEED, lab.run(SEED), lab.run(SEED)) and not lab.findings:
        # The other seed is 0, which `if seed:` takes for none.
        repeating.holds(lab, OTHER_SEED, lab.run(OTHER_SEED), lab.run(OTHER_SEED))
    return _finished(lab)


def of_model(rng_watcher: RngWatcher) -> SeedRuns:
    """Training mode changes a model's state on purpose, so only its generators go on from call to call."""
    lab = SeedRuns(rng_watcher, model=True)
    first, second = lab.run(SEED), lab.run(SEED)
    if not same_tree(first.result, second.result) or not streams.is_plain(first):
        lab.rewind_to_here()
        first, second = lab.run(SEED), lab.run(SEED)
    repeating.holds(lab, SEED, first, second)
    return _finished(lab)


def _finished(lab: SeedRuns) -> SeedRuns:
    one, other = lab.latest(SEED), lab.latest(OTHER_SEED)
    if lab.repeats:
        streams.judge(lab, one, other)
    dropout.judge(lab, one, other)
    unread = [output_name(path) for path, leaf in one.result.items() if isinstance(leaf, Opaque)]
    if len(unread) == len(one.result):
        lab.undecided = (
            "it returns nothing that can be compared; return the tensors, numbers or text it makes"
        )
    elif blind := one.blind or other.blind:
        lab.undecided = blind
    elif unread and not lab.model:
        lab.undecided = f"{listing(unread, limit=3)} cannot be compared; return tensors, numbers or text"
    return lab
