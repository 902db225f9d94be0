"""Plants a 20% slowdown in one layer of distilgpt2, and times it against the original and a sound copy.

usage: python benchmarks/timing.py
"""

import copy
import statistics
import time
import timeit

import torch
import transformers

import stillsame

LAYER = "transformer.h.3.mlp.act"


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(50257, (1, 32), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        delay = 0.2 * statistics.median(timeit.repeat(lambda: model(tokens), number=1, repeat=15))

    def spin(*_):
        end = time.perf_counter() + delay
        while time.perf_counter() < end:
            pass

    other = copy.deepcopy(model)
    print(f"A sound copy:\n{stillsame.compare(model, other, tokens, timing_budget=0.1)}\n")
    other.get_submodule(LAYER).register_forward_hook(spin)
    report = stillsame.compare(model, other, tokens, timing_budget=0.1)
    print(f"With {delay * 1000:.1f} ms planted in {LAYER}:\n{report}")
    return 0 if f"{LAYER} slowed most" in str(report) else 1


if __name__ == "__main__":
    raise SystemExit(main())
