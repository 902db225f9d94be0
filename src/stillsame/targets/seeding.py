"""Builds models under a known seed."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Not a seed that people pick: a `fresh` that seeds itself with 0 or 42 must still give other weights.
BUILD_SEED = 730_211


@contextmanager
def seeded(seed: int = BUILD_SEED) -> Iterator[None]:
    """Seed Python, NumPy and torch, and put their generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking for a GPU's state would start CUDA in a run that never uses it.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
