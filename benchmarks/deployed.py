"""SmolLM2-135M-Instruct as GGUF files, healthy and with planted faults, beside a threshold on the KL.

usage: python benchmarks/deployed.py [files] [servers] [TYPE ...] [--keep FOLDER]

It runs both parts on F16, Q8_0 and Q4_K_M, unless some are named. It needs llama-quantize and llama-server on
the PATH, and Linux for its memory figures. Each healthy file is compared by the command in a new process,
which gives the time and the memory. `--keep` leaves the files in that folder, and takes those that are there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import transformers
from deployed.gguf_files import FAULTS, NAMED, SMOL, smol_file

import stillsame
from stillsame.backends.gguf.file import open_gguf
from stillsame.checks.gguf.network import figures
from stillsame.checks.gguf.pair import pair_with_source
from stillsame.targets.inputs.token_rows import PASSAGES

PARTS, TYPES = ("files", "servers"), ("F16", "Q8_0", "Q4_K_M")
MOST_SECONDS, MOST_COPIES = 60, 3
# As generous to the threshold as can be: it is told the healthy KL of each type, on these very texts.
THRESHOLD = 1.5


def by_the_command(file):
    command = [sys.executable, "-m", "stillsame", "compare", f"hf:{SMOL}", str(file), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return report, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def divergences(model, rows):
    """From a file to its KL from the original on the same token ids, as llama-perplexity measures it."""
    original = []

    def of(file):
        pair = pair_with_source(model, open_gguf(file), ("a", "b"))
        original[:] = original or [pair.twin.logits(pair.reference, rows)]
        return figures(original[0], pair.twin.logits(pair.file, rows))["predictions"]["kl"]

    return of


def files(kinds, folder):
    print("| File | Fault | KL from the original | The threshold | stillsame |\n|---|---|---|---|---|")
    costs, right = [], True
    for kind in kinds:  # before this process grows, since a child's peak starts from its parent's
        costs.append((kind, *by_the_command(smol_file(folder, kind))))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    kl_of = divergences(model, [tokenizer(text)["input_ids"][:64] for text in PASSAGES])
    for kind, report, *_ in costs:
        healthy, found = kl_of(smol_file(folder, kind)), [finding["kind"] for finding in report["findings"]]
        right &= found == ["quantisation"] or report["verdict"] == "same"
        print(
            f"| {kind} | none | {healthy:.2g} | passes | {', '.join(found) or report['verdict']} |",
            flush=True,
        )
        for fault in FAULTS if found else ():
            file = smol_file(folder, kind, fault)
            kl, findings = kl_of(file), stillsame.compare(model, file).findings
            named = [(f.kind, f.where) for f in findings if f.kind != "quantisation" and f.confirmed]
            right &= named == [NAMED[fault]] and len(findings) == 2
            said = ", ".join(f"`{name}` at `{where}`" for name, where in named) or "missed"
            seen = "fails" if kl > THRESHOLD * healthy else "passes"
            print(f"| {kind} | {fault} | {kl:.2g} | {seen} | {said} |", flush=True)

    size = 4 * model.num_parameters()
    print("\n| File | Wall time | CPU time | Peak memory | Times the float32 size |\n|---|---|---|---|---|")
    for kind, _, wall, cpu, peak in costs:
        print(f"| {kind} | {wall:.0f} s | {cpu:.0f} s | {peak / 1e6:,.0f} MB | {peak / size:.1f} |")
        right &= min(wall, cpu) < MOST_SECONDS and peak < MOST_COPIES * size
    return right


def servers(kinds, folder):
    script = Path(__file__).with_name("deployed_servers.py")
    return subprocess.call([sys.executable, script, *kinds, "--keep", folder]) == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts and types")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    asked = parser.parse_args()
    parts = [part for part in (files, servers) if part.__name__ in asked.names] or (files, servers)
    kinds = [name for name in asked.names if name not in PARTS] or TYPES
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := asked.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        sys.exit(sum(not part(kinds, folder) for part in parts))
