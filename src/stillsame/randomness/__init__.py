"""Judges whether randomness obeys the seed. It knows no framework: a `RngWatcher` makes the runs."""

from __future__ import annotations

from stillsame.core.capabilities.rng import RngWatcher
from stillsame.core.values import Opaque, output_name, same_tree
from stillsame.randomness import dropout, repeating, streams
from stillsame.randomness.runs import OTHER_SEED, SEED, SeedRuns
from stillsame.wording import listing


def of_function(rng_watcher: RngWatcher) -> SeedRuns:
    """Runs follow one another as in the user's program: whatever one leaves behind, the next one finds."""
    seed_runs = SeedRuns(rng_watcher, model=False)
    rng_watcher.mark()

    if repeating.holds(seed_runs, SEED, seed_runs.run(SEED), seed_runs.run(SEED)) and not seed_runs.findings:
        # The other seed is 0, which `if seed:` takes for none.
        repeating.holds(seed_runs, OTHER_SEED, seed_runs.run(OTHER_SEED), seed_runs.run(OTHER_SEED))
    return _finished(seed_runs)


def of_model(rng_watcher: RngWatcher) -> SeedRuns:
    """Training mode changes a model's state on purpose, so only its generators go on from call to call."""
    seed_runs = SeedRuns(rng_watcher, model=True)
    first, second = seed_runs.run(SEED), seed_runs.run(SEED)
    if not same_tree(first.result, second.result) or not streams.is_plain(first):
        seed_runs.rewind_to_here()
        first, second = seed_runs.run(SEED), seed_runs.run(SEED)
    repeating.holds(seed_runs, SEED, first, second)
    return _finished(seed_runs)


def _finished(seed_runs: SeedRuns) -> SeedRuns:
    one, other = seed_runs.latest(SEED), seed_runs.latest(OTHER_SEED)
    if seed_runs.repeats:
        streams.judge(seed_runs, one, other)
    dropout.judge(seed_runs, one, other)
    unread = [output_name(path) for path, leaf in one.result.items() if isinstance(leaf, Opaque)]
    if len(unread) == len(one.result):
        seed_runs.undecided = (
            "it returns nothing that can be compared; return the tensors, numbers or text it makes"
        )
    elif blind := one.blind or other.blind:
        seed_runs.undecided = blind
    elif unread and not seed_runs.model:
        seed_runs.undecided = (
            f"{listing(unread, limit=3)} cannot be compared; return tensors, numbers or text"
        )
    return seed_runs
