"""What each call costs, in plain forward passes of distilgpt2 on 1 x 128 tokens.

The calls take turns, each between two forward passes, and the median of the rounds is given.
usage: python scripts/dev.py bench speed [ROUNDS]
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import pytest_torch
import torch
import torchlens
import transformers
from zoo import print_table, quietly

import stillsame


def load(**settings):
    settings = {"attn_implementation": "eager", **settings}
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings).eval()


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def calls(model, tokens, folder):
    twin, fused, exact = (
        copy.deepcopy(model),
        load(attn_implementation="sdpa"),
        load(activation_function="gelu"),
    )
    retrained = copy.deepcopy(model)
    retrained.transformer.h[3].mlp.c_fc.weight.data.mul_(1.001)
    traced = copy.deepcopy(model)  # torchlens leaves its wrappers on
    return {
        "`compare`, identical models": lambda: stillsame.compare(model, twin, tokens),
        "`compare`, fused attention": lambda: stillsame.compare(model, fused, tokens),
        "`compare`, one changed weight, confirmed": lambda: stillsame.compare(model, retrained, tokens),
        "`compare`, exact GELU, named and confirmed": lambda: stillsame.compare(model, exact, tokens),
        "`record`": lambda: stillsame.record(model, tokens, folder / "trace"),
        "`summary`": lambda: stillsame.summary(model, tokens),
        "`check`": lambda: stillsame.check(model, tokens),
        "pytest-torch, `localize_divergence`": lambda: pytest_torch.localize_divergence(model, exact, tokens),
        "torchlens, `trace`": lambda: capture(traced, tokens),
    }


def capture(model, tokens):
    with torch.no_grad():
        torchlens.trace(model, tokens)


def start_up_ratio():
    def wall(*arguments):
        return timeit.timeit(
            lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), number=1
        )

    return statistics.median(wall("-m", "stillsame", "--help") / wall("-c", "import numpy") for _ in range(9))


def main(rounds, folder):
    quietly()
    model, tokens = load(), torch.randint(50257, (1, 128), generator=torch.Generator().manual_seed(0))
    forward = torch.no_grad()(lambda: model(tokens))
    work = calls(model, tokens, folder)
    ratios = {name: [] for name in work}
    forward()
    for _ in range(1 + rounds):
        for name, call in work.items():
            before, spent, after = seconds(forward), seconds(call), seconds(forward)
            ratios[name].append(2 * spent / (before + after))
    # The first round pays for imports.
    print_table(
        ["Call", "Forward passes"], ([name, f"{statistics.median(r[1:]):.1f}"] for name, r in ratios.items())
    )
    print(f"\nA forward pass takes {seconds(forward):.2f} s.")
    print(f"`stillsame --help` takes {start_up_ratio():.1f} times as long as importing NumPy.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(int(sys.argv[1]) if sys.argv[1:] else 3, Path(temporary))
