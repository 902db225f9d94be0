"""Prints the table of docs/verdicts.md: a harmless and a real change of distilgpt2, at each precision.

usage: python benchmarks/rounding.py
"""

import torch
import transformers

CHANGES = {
    "Fused attention (harmless)": {"attn_implementation": "sdpa"},
    "Exact GELU for the tanh form": {"activation_function": "gelu"},
}
DTYPES = (torch.bfloat16, torch.float32, torch.float64)


@torch.no_grad()
def logits(dtype, **settings):
    settings = {"attn_implementation": "eager", **settings}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", dtype=dtype, **settings
    )
    return model(torch.randint(50257, (1, 32), generator=torch.Generator().manual_seed(0))).logits.double()


def main():
    originals = {dtype: logits(dtype) for dtype in DTYPES}
    print("| Change | bfloat16 | float32 | float64 |\n|---|---|---|---|")
    for name, settings in CHANGES.items():
        gaps = ((logits(dtype, **settings) - x).norm() / x.norm() for dtype, x in originals.items())
        print(f"| {name} |", *(f"{gap:.1e} |".replace("e-0", "e-") for gap in gaps))


if __name__ == "__main__":
    main()
