"""What every stage offers: its settings, answers to questions, and a copy with other settings."""

from __future__ import annotations

import copy
import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...errors import one_line, raise_if_out_of_resources


class Stage:
    """A question of kind `pad` is answered by the method `ask_pad`."""

    def settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def changed(self, settings: dict[str, Any]) -> Stage:
        """A copy with these settings put in. This one stays as it is."""
        raise NotImplementedError

    def answer(self, kind: str, arguments: list[Any]) -> Any:
        try:
            return getattr(self, "ask_" + kind)(*arguments)
        except ImportError:  # says nothing of the model
            raise
        except Exception as error:  # to refuse an input is behaviour too
            raise_if_out_of_resources(error)
            return {"error": one_line(error, 120)}


@contextmanager
def seeded(weight: Any = None) -> Iterator[None]:
    """Sampling and dither draw alike on both sides. The generators, with that of `weight`, are put back."""
    torch, state = sys.modules["torch"], np.random.get_state()
    gpus = [weight.device.index] if weight is not None and weight.is_cuda else []
    try:
        with torch.random.fork_rng(devices=gpus), torch.no_grad():
            np.random.seed(0)
            for generator in (torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus)):
                generator.manual_seed(0)
            yield
    finally:
        np.random.set_state(state)


def plain(value: Any) -> Any:
    """As JSON would bring it back, so that a live value equals a recorded one."""

    def simpler(item: Any) -> Any:
        for method in ("tolist", "to_dict"):
            if hasattr(item, method):
                return getattr(item, method)()
        if isinstance(item, (set, frozenset)):
            return sorted(item, key=str)
        if hasattr(item, "__dataclass_fields__"):
            return {name: part for name, part in vars(item).items() if part is not None}
        # The default text of an object holds its address.
        return type(item).__name__ if " at 0x" in str(item) else str(item)

    return json.loads(json.dumps(value, default=simpler), parse_constant=str)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def shallow_copy(original: Any) -> Any:
    """Its own attributes and containers, around the same large parts."""
    made = object.__new__(type(original))
    for name, value in vars(original).items():
        vars(made)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    return made
