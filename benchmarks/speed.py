"""What each call costs, in plain forward passes of distilgpt2 on 1 x 128 tokens, timed before and after it.

usage: python benchmarks/speed.py
"""

import copy
import tempfile
import time
from pathlib import Path

import torch
import transformers

import stillsame


def load(**settings):
    settings = {"attn_implementation": "eager", **settings}
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings).eval()


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def main(folder):
    model, tokens = load(), torch.randint(50257, (1, 128), generator=torch.Generator().manual_seed(0))
    forward = torch.no_grad()(lambda: model(tokens))
    twin, fused, exact = (
        copy.deepcopy(model),
        load(attn_implementation="sdpa"),
        load(activation_function="gelu"),
    )
    calls = {
        "`compare`, identical models": lambda: stillsame.compare(model, twin, tokens),
        "`compare`, fused attention": lambda: stillsame.compare(model, fused, tokens),
        "`compare`, exact GELU: located, named and confirmed": lambda: stillsame.compare(
            model, exact, tokens
        ),
        "`record`": lambda: stillsame.record(model, tokens, folder / "trace"),
        "`summary`": lambda: stillsame.summary(model, tokens),
        "`check`": lambda: stillsame.check(model, tokens),
    }
    stillsame.summary(model, tokens)  # imports are paid once, and not counted
    forward()
    print("| Call | Forward passes |\n|---|---|")
    for name, call in calls.items():
        before, spent, after = seconds(forward), seconds(call), seconds(forward)
        print(f"| {name} | {2 * spent / (before + after):.1f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
