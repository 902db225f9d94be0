"""Reads, sets and seeds random generators, global and private."""

from __future__ import annotations

import copy
import ctypes
import gc
import itertools
import random
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from stillsame.backends.torch import private

NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
GENERATORS = (torch.Generator, *NUMPY_GENERATORS, random.Random)

# A Mersenne Twister's state in C: 624 words and a position.
_TWISTER_BYTES = 625 * 4
_TWISTER_MULTIPLIER, _TWISTER_SEEDED_BY_ARRAY = 1812433253, 0x8000_0000
_TORCH_DEFAULT_SEED = torch.Generator().initial_seed()
# Taken now: while a run is watched, `np.random` holds wrappers.
_Twister, _RandomState = np.random.MT19937, np.random.RandomState


def is_generator(value: object) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return bits_of(generator).state
    if isinstance(generator, _RandomState):
        # The older form is that of a Mersenne Twister, and warns for any other.
        return (
            generator.get_state(legacy=True)
            if isinstance(bits_of(generator), _Twister)
            else generator.get_state(legacy=False)
        )
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits_of(generator).state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def copied(generator: Any) -> Any:
    """Another that gives the same draws. A global one stays itself: each run seeds it and puts it back."""
    with private.without_modes():
        return generator if is_global(generator) else copy.deepcopy(generator)


def is_blank(generator: torch.Generator | random.Random) -> bool:
    """It has never been given a seed."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() == _TORCH_DEFAULT_SEED
    return not hasattr(generator, "gauss_next")  # set once its first seeding is over


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        state = type(bits_of(generator))(seed).state
        set_state(generator, state)  # for a RandomState this also drops the normal that it holds in store


def bits_of(generator: Any) -> Any:
    """The bit generator inside any of NumPy's."""
    if isinstance(generator, _RandomState):
        return generator._bit_generator
    return getattr(generator, "bit_generator", generator)


def numpy_global() -> Any:
    return np.random.get_state.__self__  # type: ignore[attr-defined]


def all_of_numpy() -> list[Any]:
    """Every generator of NumPy's in the process, outermost first."""
    kinds = {*NUMPY_GENERATORS, *(kind for base in NUMPY_GENERATORS for kind in base.__subclasses__())}
    objects = gc.get_objects()
    found = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    return sorted(found, key=lambda value: isinstance(value, np.random.BitGenerator))


def library_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return "torch"
    return "Python" if isinstance(generator, random.Random) else "NumPy"


def identity(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return private.generator_key(generator)
    return id(generator if isinstance(generator, random.Random) else bits_of(generator))


def is_global(generator: Any) -> bool:
    python = random.getstate.__self__  # type: ignore[attr-defined]
    return identity(generator) in map(identity, (python, numpy_global(), *torch_generators()))


def numpy_reader(bits: Any) -> Callable[[], bytes]:
    if isinstance(bits, _Twister):  # its `state` takes 50 microseconds, too long to read after every line
        return partial(ctypes.string_at, bits.ctypes.state_address, _TWISTER_BYTES)
    return lambda: repr(bits.state).encode()


def newly_seeded(bits: Any, before: bytes, now: bytes) -> bool:
    """Whether `RandomState.seed` led from one reading to the other. It leaves a known first word or two."""
    if not isinstance(bits, _Twister) or before[:8] == now[:8]:
        return False
    first, second = struct.unpack_from("II", now)
    return bool(
        first == _TWISTER_SEEDED_BY_ARRAY
        or second == (_TWISTER_MULTIPLIER * (first ^ first >> 30) + 1) % 2**32
    )


def digest(state: bytes) -> int:
    """64 bits, so that no two of a run's states agree by chance."""
    return zlib.crc32(state) << 32 | zlib.adler32(state)


def fingerprint(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        with private.without_modes():
            return digest(generator.get_state().numpy().tobytes())
    if isinstance(generator, random.Random):
        return hash(super(random.Random, generator).getstate())  # the C class's, which works in `__init__`
    return digest(numpy_reader(bits_of(generator))())


def torch_generators() -> list[torch.Generator]:
    # Not torch.manual_seed: it leaves a seed queued for a GPU that has not been started yet.
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def seed_all(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    for generator in torch_generators():
        generator.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def kept() -> Iterator[None]:
    """Put those generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    states = [(generator, generator.get_state()) for generator in torch_generators()]
    mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)
        if mps is not None:
            torch.mps.set_rng_state(mps)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with kept():
        seed_all(seed)
        yield
