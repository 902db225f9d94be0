"""Compares 1.6 GB checkpoints of facebook/bart-large-cnn, against the time to read and hash both.

usage: python benchmarks/checkpoints.py

It writes 4.9 GB of temporary files, and needs Linux for its memory figures.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import xxhash
from huggingface_hub import hf_hub_download

MOST_HASHES, MOST_MEMORY = 3, 1e9


def write_tuned(path):
    """Adds noise of 1% to every tensor of a float32 safetensors file, in place."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    data, generator = np.memmap(path, np.float32, "r+", 8 + length), np.random.default_rng(0)
    for entry in header.values():
        values = data[entry["data_offsets"][0] // 4 : entry["data_offsets"][1] // 4]
        size = 0.035 * (values[:100_000].std() or 1)
        values += (generator.random(len(values), np.float32) - 0.5) * size


def hashing_time(paths, algorithm):
    start = time.process_time()
    for path in paths:
        digest = algorithm()
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return time.process_time() - start


def in_new_process(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def convert(source, target):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(source), target)


def measure(a, b):
    def memory(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def watch():
        while True:
            own.append(memory("RssAnon"))
            time.sleep(0.02)

    import stillsame
    import stillsame.api.compare_weights

    own, imports = [], time.process_time()
    threading.Thread(target=watch, daemon=True).start()
    report = stillsame.compare(a, b)
    print(report, file=sys.stderr)
    seconds = time.process_time() - imports
    return [report.verdict, seconds, imports, max(own), memory("VmHWM")]


def main():
    original = Path(hf_hub_download("facebook/bart-large-cnn", "model.safetensors"))
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        copy, tuned = (Path(shutil.copyfile(original, f"{folder}/{name}.safetensors")) for name in "ab")
        write_tuned(tuned)
        in_new_process("convert", tuned, pickled := Path(folder, "b.pt"))
        cases = [
            ("equal", copy, "same"),
            ("all moved", tuned, "differs"),
            ("all moved, .pt", pickled, "differs"),
        ]
        for name, other, expected in cases:
            hashing_time((original, other), xxhash.xxh3_64)  # so that every figure is from the page cache
            fast, sha = (hashing_time((original, other), how) for how in (xxhash.xxh3_64, hashlib.sha256))
            verdict, seconds, imports, own, resident = in_new_process("measure", original, other)
            print(
                f"{name}: {verdict} in {seconds:.1f} s after {imports:.1f} s of imports; "
                f"{seconds / sha:.1f} x SHA-256 ({sha:.1f} s), {seconds / fast:.1f} x XXH3 ({fast:.1f} s); "
                f"{own / 1e6:,.0f} MB of its own, {resident / 1e6:,.0f} MB with mapped files\n",
                flush=True,
            )
            passed &= verdict == expected and seconds <= MOST_HASHES * sha and own < MOST_MEMORY
    return 0 if passed else 1


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({"convert": convert, "measure": measure}[sys.argv[1]](*sys.argv[2:])))
    else:
        raise SystemExit(main())
