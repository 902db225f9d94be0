"""Reads, sets and seeds random generators, global and private."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from .framework import Framework

_NUMPY = (np.random.RandomState, getattr(np.random, "Generator", ()))  # the second came with NumPy 1.17


def is_generator(framework: Framework, value: object) -> bool:
    kinds: Any = (framework.generator_type, _NUMPY, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_all(frameworks: Iterable[Framework], seed: int) -> None:
    """Nothing is put back: the process is ours, and every step seeds anew."""
    random.seed(seed)
    np.random.seed(seed)
    for framework in frameworks:
        framework.seed(seed)
