"""One seed gives one result in every process, whatever order its sets of strings have."""

from __future__ import annotations

from collections.abc import Callable

from stillsame.core.capabilities.rng import Sample, Take
from stillsame.core.values import same_tree
from stillsame.randomness.runs import SEED, SeedRuns

InNewProcess = Callable[[Take, int], Sample]
"""One run in a new process with this hash seed."""


def judge(lab: SeedRuns, run: InNewProcess, processes: int) -> None:
    take = Take(SEED, steps=True)
    first = run(take, 1)
    for hash_seed in range(2, processes + 1):
        if not same_tree(first.result, (other := run(take, hash_seed)).result):
            break
    else:
        return
    pairs = zip(first.steps, other.steps, strict=False)
    sites = [x.site for x, y in pairs if x.result != y.result][:1]
    place = f"; the values first differ in {sites[0].function}" if sites else ""
    if same_tree(first.result, run(take, 1).result):
        lab.report(
            sites,
            kind="hash-order",
            when="between two processes with one seed",
            message=f"the result depends on how strings hash, as the order of a set does{place}",
            fix="Sort the set before using its order, and use zlib.crc32 or hashlib in place of hash().",
            proof=f"PYTHONHASHSEED=1 and {hash_seed} give two results; with 1 in both, they agree",
            confirmed=True,
        )
    else:
        lab.report(
            sites,
            kind="unrepeatable",
            when="between two processes with one seed",
            message=f"each process gives another result, even with one hash seed{place}",
            fix="Look for draws made on import or before seeding, the process id, and objects ordered by id.",
        )
