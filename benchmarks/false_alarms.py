"""Looks for false alarms: `check`, and `compare` with a harmless rewrite, such as fused attention.

usage: python scripts/dev.py bench false_alarms [MODEL_TYPE or PRETRAINED_NAME or LIBRARY:[NAME] ...]
"""

import sys
from collections import Counter, defaultdict

import libraries
import peers
import torch
from zoo import ARCHITECTURES, PRETRAINED, cast, example, print_table, quietly

import stillsame

VERDICTS = ("same", "differs", "inconclusive", "crash")
PEERS = ("pytest-torch objects", "`assert_close` objects")


def calls(name):
    """Each with its arguments, and with the tests by which the peers pass the same work."""
    if name in libraries.BUILDERS:
        model, inputs = libraries.build(name)
        yield "`check`", stillsame.check, (model, inputs), []
        if (other := libraries.rewritten(model)) is not None:
            yield "Merged, or channels last", stillsame.compare, (model, other, inputs), []
        return
    yield "`check`", stillsame.check, example(name), [peers.keeps_contract]
    try:
        (a, inputs), (b, _) = example(name, "eager"), example(name, "sdpa")
    except ValueError:  # it has no fused attention
        return
    for dtype in (torch.float32, torch.bfloat16):
        work = f"Fused attention, {str(dtype).removeprefix('torch.')}"
        passes = [lambda *pair: peers.first_divergence(*pair) is None, peers.all_close]
        yield work, stillsame.compare, (a.to(dtype), b.to(dtype), cast(inputs, dtype)), passes


def outcome(call, arguments):
    try:
        report = call(*arguments)
    except Exception as error:
        return "crash", [f"{type(error).__name__}: {error}"]
    remarks = [f"{f.check}: {f.kind} at {f.where}: {f.message}" for f in report.findings]
    return report.verdict, remarks + [
        f"{c.name}: {c.reason}" for c in report.checks if c.status == "inconclusive"
    ]


def group(name):
    if name in libraries.BUILDERS:
        return name.partition(":")[0]
    return "Small" if name in ARCHITECTURES else "Pretrained"


def chosen(argument):
    return [name for name in libraries.BUILDERS if argument == f"{group(name)}:"] or [argument]


def main(names):
    quietly()
    totals = defaultdict(Counter)
    for name in names:
        for work, call, arguments, passes in calls(name):
            verdict, remarks = outcome(call, arguments)
            counts = totals[group(name), work]
            counts[verdict] += 1
            counts.update(
                {peer: int(not test(*arguments)) for peer, test in zip(PEERS, passes, strict=False)}
            )
            print(f"{name}: {work}: {verdict}", *(f"\n    {remark}" for remark in remarks), flush=True)
    rows = (
        [*key, *(counts[verdict] for verdict in VERDICTS), *(counts.get(peer, "") for peer in PEERS)]
        for key, counts in totals.items()
    )
    print_table(["Models", "Call", *VERDICTS, *PEERS], rows)


if __name__ == "__main__":
    named = [name for argument in sys.argv[1:] for name in chosen(argument)]
    main(named or [*ARCHITECTURES, *PRETRAINED, *libraries.BUILDERS])
