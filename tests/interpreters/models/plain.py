"""Targets that need NumPy alone, so that their process starts at once."""

import ctypes
import importlib.util
import os
import sys
import time

import numpy as np

WEIGHTS = np.random.RandomState(0).normal(size=(4, 3)).astype(np.float32)
X = np.random.RandomState(1).normal(size=(5, 4)).astype(np.float32)
LOGITS = np.random.RandomState(2).normal(0, 2, 30).astype(np.float32)


def build(scale=1.0):
    assert importlib.util.find_spec("stillsame") is None
    return lambda x: np.tanh(x @ WEIGHTS) * scale, X


def noisy():
    def model(x):
        print("a print", end="")
        os.write(1, b'[]\n["done", null]\n')
        assert sys.stdin.read() == ""
        return x @ WEIGHTS

    return model, X


def dying(how):
    def model(x):
        if how == "segfault":
            ctypes.string_at(0)
        elif how == "hang":
            time.sleep(600)
        elif how == "exit":
            os._exit(7)
        sys.exit(0)

    return model, X


def raising():
    return 1 / 0


class Scaled:
    def __init__(self, x):
        self.x, self.scale = x, 2


def with_own_object():
    return lambda batch: batch.x @ WEIGHTS * batch.scale, Scaled(X)


def drawing(seeded):
    def model(x):
        source = np.random if seeded else np.random.default_rng()
        return x * source.uniform(size=x.shape)

    return model, X


def sampler(top_k):
    def generate(prompt):
        best = np.argsort(-LOGITS)[:top_k]
        odds = np.exp(LOGITS[best].astype(np.float64))
        return [*prompt, *np.random.choice(best, 24, p=odds / odds.sum())]

    def logits(ids):
        return np.broadcast_to(LOGITS, (*ids.shape, len(LOGITS)))

    return {"model": logits, "prompt": [3], "generate": generate, "settings": {"top_k": 4}}
