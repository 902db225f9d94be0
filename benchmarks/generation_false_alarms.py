"""How often does check_generation accuse a sound sampler?

Each seed makes a new language model, takes the next of the samplers below, and calls check_generation
with its default number of samples. The samplers share no code with stillsame.
"""

import argparse
import math
from collections import Counter

import numpy as np
import torch

import stillsame

VOCABULARY, NEW_TOKENS, END = 64, 16, 0
SAMPLERS = {
    "plain": {},
    "temperature": {"temperature": 0.7},
    "top-k": {"temperature": 0.8, "top_k": 8},
    "top-p": {"temperature": 1.2, "top_p": 0.85},
    "all filters": {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.03},
    "repetition penalty": {"top_k": 10, "repetition_penalty": 1.3},
    "end token not returned": {"top_p": 0.95},
    "bfloat16 logits": {"temperature": 0.8, "top_k": 8},
}


def in_bfloat16(logits):
    return torch.from_numpy(logits).bfloat16().float().numpy()


def draw(logits, ids, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    if repetition_penalty != 1:
        seen = logits[ids]
        logits[ids] = np.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]) / temperature)
    totals = weights.cumsum()
    size = np.count_nonzero((totals - weights < top_p * totals[-1]) & (weights >= min_p))
    return int(order[totals[:size].searchsorted(np.random.random() * totals[size - 1])])


def report_on(name, seed):
    """The logits follow from the last two tokens, and are flatter or steeper from seed to seed."""
    random = np.random.default_rng(seed)
    last, earlier = random.normal(0, random.uniform(0.7, 2.5), (2, VOCABULARY, VOCABULARY)).astype(np.float32)
    settings = SAMPLERS[name]

    def model(ids):
        row = np.asarray(ids)[0]
        return (last[row] + earlier[np.append(0, row[:-1])])[None]

    def generate(prompt):
        ids = list(prompt)
        for _ in range(NEW_TOKENS):
            logits = last[ids[-1]] + earlier[ids[-2]]
            token = draw(in_bfloat16(logits) if name == "bfloat16 logits" else logits, ids, **settings)
            if token == END and name == "end token not returned":
                break
            ids.append(token)
        return ids

    prompt = random.integers(1, VOCABULARY, 4).tolist()
    return stillsame.check_generation(model, prompt, generate=generate, seed=seed, **settings)


def upper_bound(alarms, calls):
    """The one-sided 95% bound of Clopper and Pearson."""
    low, high = alarms / calls, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        at_most = sum(math.comb(calls, k) * rate**k * (1 - rate) ** (calls - k) for k in range(alarms + 1))
        low, high = (rate, high) if at_most > 0.05 else (low, rate)
    return high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    seeds = parser.parse_args().seeds
    verdicts = {name: Counter() for name in SAMPLERS}
    for seed in range(seeds):
        name = list(SAMPLERS)[seed % len(SAMPLERS)]
        report = report_on(name, seed)
        verdicts[name][report.verdict] += 1
        if not report:
            print(f"seed {seed}, {name}:\n{report}\n", flush=True)
    for name, counts in verdicts.items():
        print(f"{name:<24}", ", ".join(f"{number} {verdict}" for verdict, number in counts.items()))
    alarms = sum(counts["differs"] for counts in verdicts.values())
    bound = upper_bound(alarms, seeds)
    print(f"{alarms} false alarms in {seeds:,} calls; at most {bound:.2%} with 95% confidence")


if __name__ == "__main__":
    main()
