"""Another activation function, or another form of the same one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from stillsame.backends.protocol import Seen
from stillsame.judge.ports.pool import Values
from stillsame.judge.ports.site import Site, Variant
from stillsame.trace.gap import measure
from stillsame.trace.run import Call, CallKey
from stillsame.trace.values import Array

Function = Callable[[Values], Values]

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Values) -> Values:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


_FUNCTIONS: dict[str, Function] = {
    "the exact form of GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "the tanh form of GELU": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "the sigmoid (quick) form of GELU": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    **{
        f"leaky ReLU with slope {s}": partial(lambda s, x: np.where(x > 0, x, s * x), s)
        for s in (0.01, 0.1, 0.2, 0.3)
    },
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard sigmoid with slope 1/6": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard sigmoid with slope 0.2": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}
# The closest two of them differ by about 1e-4, and float32 rounds each by about 1e-7.
_SAME_FUNCTION = 3e-6
_SAMPLES = 2048


def variants(site: Site) -> Iterator[Variant]:
    for index, x, operand_of in _elementwise_steps(site):
        ours = _named(x, site.graph.values(index))
        if ours is None:
            continue
        rejoins = site.rejoin is not None and site.rejoin[0] == index
        known = _named(x, site.rejoin[1]) if site.rejoin and rejoins else None
        for theirs, function in _FUNCTIONS.items():
            if theirs != ours and (theirs == known if rejoins else site.is_new_there(index, function(x))):
                yield Variant(
                    "activation-variant",
                    f"{{ours}} computes {ours}, {{theirs}} {theirs}",
                    f"Use {ours} in {{theirs}}, or {theirs} in {{ours}}.",
                    index,
                    site.new_result(index, partial(lambda f, get, seen: f(get(seen)), function, operand_of)),
                )


def _elementwise_steps(site: Site) -> Iterator[tuple[int, Values, Callable[[Seen], Values]]]:
    """Each with its input: a single operator, or a module that spells the function out."""
    graph, calls = site.graph, site.graph.run.calls()
    last_of_call = {
        CallKey(op.key.path, op.occurrence): index for index, op in site.operators() if not op.view
    }
    for index, operator in site.operators():
        key = CallKey(operator.key.path, operator.occurrence)
        if operator.view or not graph.informative[index]:
            continue
        x = _first_input(calls[key]) if last_of_call[key] == index and key.path and key in calls else None
        if x is not None and x.shape == graph.values(index).shape:
            yield index, x, lambda seen: np.asarray(_first_input(seen.call))
        if len(operator.parents) == 1 and graph.informative[operator.parents[0]]:
            x = graph.values(operator.parents[0])
            if x.shape == graph.values(index).shape:
                yield index, x, lambda seen: np.asarray(seen.operand and seen.operand.data)


def _first_input(call: Call) -> Values | None:
    return next(
        (leaf.data for leaf in call.inputs.values() if isinstance(leaf, Array) and leaf.inexact), None
    )


def _named(x: Values, y: Values) -> str | None:
    # The extremes too, since a cap shows nowhere else.
    places = np.r_[np.arange(0, x.size, max(1, x.size // _SAMPLES)), x.argmin(), x.argmax()]
    x, y = x.ravel()[places].astype(np.float64), y.ravel()[places]
    gaps = {
        name: measure(Array(function(x), ""), Array(y, "")).relative for name, function in _FUNCTIONS.items()
    }
    best = min(gaps, key=gaps.__getitem__)
    return best if gaps[best] < _SAME_FUNCTION else None
