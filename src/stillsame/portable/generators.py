"""Reads, sets and seeds random generators, global and private."""

from __future__ import annotations

import copy
import random
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from .framework import Framework
from .nested import leaves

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


def copied(generator: Any) -> Any:
    """Another that gives the same draws."""
    if not hasattr(generator, "manual_seed"):
        return copy.deepcopy(generator)
    # Older versions of torch cannot copy theirs.
    made = type(generator)(generator.device)
    made.set_state(generator.get_state())
    return made


def reseed(generator: Any, seed: int) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)


def fingerprint(generator: Any) -> int:
    state = state_of(generator)
    if isinstance(generator, random.Random):
        return hash(state[1])
    if isinstance(generator, np.random.RandomState) and isinstance(state, tuple):
        return zlib.crc32(state[1].tobytes(), state[2])
    if isinstance(state, (dict, tuple)):
        return zlib.crc32(repr([np.asarray(part).tolist() for _, part in leaves(state)]).encode())
    return zlib.crc32(state.numpy().tobytes())


def library_of(framework: Framework, generator: Any) -> str:
    kinds: Any = _NUMPY
    return (
        "Python"
        if isinstance(generator, random.Random)
        else "NumPy"
        if isinstance(generator, kinds)
        else framework.title
    )


def seed_all(frameworks: Iterable[Framework], seed: int) -> None:
    """Nothing is put back: the process is ours, and every step seeds anew."""
    random.seed(seed)
    np.random.seed(seed)
    for framework in frameworks:
        framework.seed(seed)
