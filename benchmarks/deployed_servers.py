"""SmolLM2-135M-Instruct behind llama-server, healthy and with planted faults, beside a threshold on the KL.

usage: python benchmarks/deployed_servers.py TYPE ... --keep FOLDER

`deployed.py` runs this. Each healthy server gets all checks, from the command in a new process, which gives
the time and the memory. A faulty one gets the checks that its fault can reach. Reports go to standard error.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import transformers
from deployed.gguf_files import NAMED, SMOL, smol_file
from deployed.real_servers import llama_server

import stillsame

MOST_SECONDS, CORES = 180, 2
# As generous to the threshold as can be: it is told the healthy KL of each type.
THRESHOLD = 1.5
# With the kind that must be named. These leave the network alone, as it is sent token ids.
IN_STAGES = {fault: NAMED[fault][0] for fault in ("added-bos", "template", "pre-tokenizer")}
IN_NETWORK = {"rope-base": "rotary-base", "qk-order": None, "swapped": None, "epsilon": None}
BELOW_THE_NOISE = ("epsilon",)


def by_the_command(file):
    """The report, the wall time, the CPU time of the command and of the server, and the command's memory."""
    before = sum(os.times()[2:4])
    variables = {**os.environ, "OMP_NUM_THREADS": str(CORES)}
    with llama_server(file, threads=CORES) as address:
        command = [sys.executable, "-m", "stillsame", "compare", f"hf:{SMOL}", address, "--json"]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables
        ) as process:
            report = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(json.dumps(report), file=sys.stderr, flush=True)
    return report, wall, cpu, sum(os.times()[2:4]) - before - cpu, usage.ru_maxrss * 1024


def by_the_library(file, checks):
    with llama_server(file) as address:
        report = stillsame.compare(f"hf:{SMOL}", address, checks=checks)
    print(file.name, report, sep="\n", file=sys.stderr, flush=True)
    return report.to_dict()


def kl_in(report):
    measured = (f["evidence"].get("predictions") for f in report["findings"] if f["check"] == "outputs")
    return next((figures["kl"] for figures in measured if figures), None)


def print_row(kind, fault, report, healthy):
    kl = kl_in(report)
    seen = "fails" if kl and healthy and kl > THRESHOLD * healthy else "passes"
    said = ", ".join(
        f"`{f['kind']}`" + (f" at `{f['where']}`" if f["where"] else "") for f in report["findings"]
    )
    print(
        f"| {kind} | {fault} | {f'{kl:.2g}' if kl else ''} | {seen} | {said or report['verdict']} |",
        flush=True,
    )


def servers(kinds, folder):
    print("| Server | Fault | KL from the original | The threshold | stillsame |\n|---|---|---|---|---|")
    costs, quantised, right = [], {}, True
    for kind in kinds:  # before this process grows, since a child's peak starts from its parent's
        report, *cost = by_the_command(smol_file(folder, kind))
        print_row(kind, "none", report, None)
        print(kind, cost, file=sys.stderr, flush=True)
        costs.append((kind, *cost))
        found = [(finding["kind"], finding["confirmed"]) for finding in report["findings"]]
        right &= found in ([], [("quantisation", True)])
        right &= all(check["status"] != "inconclusive" for check in report["checks"])
        quantised |= {kind: kl_in(report)} if found else {}
    for fault, due in (IN_STAGES | IN_NETWORK).items():
        for kind, healthy in quantised.items():
            checks = ["tokenizer", "chat-template"] if fault in IN_STAGES else ["outputs"]
            report = by_the_library(smol_file(folder, kind, fault), checks)
            print_row(kind, fault, report, healthy)
            found = [finding["kind"] for finding in report["findings"] if finding["kind"] != "quantisation"]
            right &= found == [due] if due else bool(found) or fault in BELOW_THE_NOISE

    print("\n| Server | Wall time | CPU time | The server's CPU time | Peak memory |\n|---|---|---|---|---|")
    for kind, wall, cpu, served, peak in costs:
        print(f"| {kind} | {wall:.0f} s | {cpu:.0f} s | {served:.0f} s | {peak / 1e6:,.0f} MB |")
        right &= min(wall, cpu + served) < MOST_SECONDS
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="+", metavar="TYPE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", required=True)
    asked = parser.parse_args()
    transformers.logging.disable_progress_bar()
    sys.exit(not servers(asked.types, asked.keep))
