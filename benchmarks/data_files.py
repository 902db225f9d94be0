"""What `compare` costs on a file of short prompts and two equal distilgpt2, in plain passes over them.

usage: python scripts/dev.py bench data_files [PROMPTS]
"""

import copy
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import stillsame

NAME = "distilbert/distilgpt2"
ROWS = 32


def main(count=1000):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    draws, words = (
        random.Random(0),
        [
            "the",
            "ship",
            "left",
            "port",
            "at",
            "dawn",
            "with",
            "a",
            "load",
            "of",
            "salt",
            "and",
            "two",
            "cats",
        ],
    )
    prompts = [" ".join(draws.choices(words, k=draws.randint(4, 12))) for _ in range(count)]

    def plain(prompts):
        start = time.process_time()
        with torch.inference_mode():
            for first in range(0, len(prompts), ROWS):
                model(**tokenizer(prompts[first : first + ROWS], padding=True, return_tensors="pt"))
        return time.process_time() - start

    other = copy.deepcopy(model)
    plain(prompts[:ROWS])
    in_order, by_length = plain(prompts), plain(sorted(prompts, key=lambda text: text.count(" ")))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "prompts.csv")).write_text("\n".join(["text", *prompts]))
        start = time.process_time()
        report = stillsame.compare(model, other, file, column="text")
        seconds = time.process_time() - start
    print(report)
    print(f"{seconds:.1f} s: {seconds / in_order:.2f} plain passes in batches of {ROWS},", end=" ")
    print(f"or {seconds / by_length:.2f} with the prompts sorted by length")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
    return 0 if report and seconds <= 2.5 * in_order else 1


if __name__ == "__main__":
    raise SystemExit(main(*map(int, sys.argv[1:])))
