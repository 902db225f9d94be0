"""Replays public bugs on the releases that had them, and scores what stillsame says of each."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from real_bugs.case import NotReproduced
from real_bugs.cases import CASES, HELD_OUT

FIRST = Path(__file__).with_name("first_results.json")


def main():
    parser = argparse.ArgumentParser(prog="real_bugs", description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to run; all by default")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep each case's files and reports here; a step whose result is there is not run again",
    )
    parser.add_argument("--only", choices=("proof", "bug", "twin"), help="stop at, or run only, this step")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(CASES)):
        parser.error(f"no case is called {unknown[0]}. The cases are: {', '.join(CASES)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sides = [side for side in ("bug", "twin") if options.only in (None, side)]
    marks = {}
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.keep or Path(temporary)).absolute()
        for name in options.names or CASES:
            try:
                witness, marks[name] = replay(CASES[name], root / name, sides)
                print(f"{name}: {witness}\n    {json.dumps(marks[name])}", flush=True)
            except NotReproduced as why:
                print(f"{name}: NOT REPRODUCED: {why}", flush=True)
    first = json.loads(FIRST.read_text())
    for title, held_out in (("Mended for", False), ("Held out", True)):
        if names := [name for name in marks if (name in HELD_OUT) == held_out]:
            print(f"{title}, at first: {totals([first[name] for name in names if name in first])}")
            print(f"{title}, now: {totals([marks[name] for name in names])}")
    return 0 if len(marks) == len(options.names or CASES) else 1


def replay(case, folder, sides):
    folder.mkdir(parents=True, exist_ok=True)
    before, reports = Path.cwd(), {}
    with contextlib.ExitStack() as stack:
        os.chdir(folder)
        stack.callback(os.chdir, before)
        proof = Path("proof.txt")
        if not proof.exists():
            proof.write_text(case.prove())
        for side in sides:
            if command := getattr(case, side):
                kept = Path(f"{side}.json")
                if not kept.exists():
                    kept.write_text(json.dumps(command.report(), indent=1))
                reports[side] = json.loads(kept.read_text())
        return proof.read_text(), case.score(reports)


def totals(marks):
    shares = []
    for name in ("found", "located", "named"):
        scored = [each[name] for each in marks if name in each]
        shares.append(f"{name} {sum(scored)} of {len(scored)}")
    twins = [each["twin"] for each in marks if "twin" in each]
    alarms, undecided = twins.count("differs"), len(twins) - twins.count("differs") - twins.count("same")
    return (
        f"{', '.join(shares)}; of {len(twins)} sound pairs, {alarms} false alarms and {undecided} undecided"
    )


if __name__ == "__main__":
    sys.exit(main())
