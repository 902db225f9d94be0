"""Another activation function, or another form of the same one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from stillsame.comparison.by_value.pool import Values
from stillsame.comparison.by_value.site import Region, Rename, Slip
from stillsame.comparison.noise import FLOAT64_NOISE
from stillsame.core.gap import measure
from stillsame.core.run import Call, CallKey, CallPair
from stillsame.core.runner import Edits, Seen
from stillsame.core.values import Array

Function = Callable[[Values], Values]
Step = tuple[int, Values, Callable[[Function], Callable[[Rename], Edits]]]
"""An operator, the input of the function that ends there, and how to put another function in its place."""

_ERF_STEPS = 4096
_ERF_IS_ONE = 6


@cache
def _erf_table() -> tuple[Values, Values]:
    grid = np.arange(_ERF_IS_ONE * _ERF_STEPS + 1) / _ERF_STEPS
    return np.array([math.erf(x) for x in grid]), 2 / math.sqrt(math.pi) * np.exp(-grid * grid)


def _erf(x: Values) -> Values:
    """NumPy has none, and Python's is slow. Three Taylor terms from a table are exact to float64."""
    size = np.fmin(np.abs(x, dtype=np.float64), _ERF_IS_ONE)
    index = np.rint(size * _ERF_STEPS).astype(np.intp)
    near = index / _ERF_STEPS
    step, (value, slope) = size - near, _erf_table()
    rest = step * (1 + step * (step * (2 * near * near - 1) / 3 - near))
    return np.asarray(np.copysign(value[index] + slope[index] * rest, x))


def _sigmoid(x: Values) -> Values:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


_FUNCTIONS: dict[str, Function] = {
    "the exact form of GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "the tanh form of GELU": lambda x: (
        x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    ),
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
_LONGEST_FORMULA = 16


def slips(region: Region) -> Iterator[Slip]:
    for index, x, applying in (*_elementwise_steps(region), *_spelled_out(region)):
        ours = name_of(x, region.graph.values(index))
        if ours is None:
            continue
        rejoins = region.rejoin is not None and region.rejoin[0] == index
        known = name_of(x, region.rejoin[1]) if region.rejoin and rejoins else None
        for theirs, function in _FUNCTIONS.items():
            if theirs != ours and (theirs == known if rejoins else region.is_new_there(index, function(x))):
                yield Slip(
                    *in_words(ours, theirs),
                    index,
                    applying(function),
                )


def _elementwise_steps(region: Region) -> Iterator[Step]:
    """Each with its input: a single operator, or a module that spells the function out."""
    graph, calls = region.graph, region.graph.run.calls()
    last_of_call = {
        CallKey(op.key.path, op.occurrence): index for index, op in region.operators() if not op.view
    }
    for index, operator in region.operators():
        key = CallKey(operator.key.path, operator.occurrence)
        if operator.view or not graph.informative[index]:
            continue
        x = _first_input(calls[key]) if last_of_call[key] == index and key.path and key in calls else None
        if x is not None and x.shape == graph.values(index).shape:
            yield index, x, partial(_applied, region, index, lambda seen: np.asarray(_first_input(seen.call)))
        if len(operator.parents) == 1 and graph.informative[operator.parents[0]]:
            x = graph.values(operator.parents[0])
            if x.shape == graph.values(index).shape:
                yield index, x, partial(_applied, region, index, _operand)


def _spelled_out(region: Region) -> Iterator[Step]:
    """Several operators in the middle of a module, as every activation of JAX's is."""
    if region.rejoin is None:
        return
    graph, end = region.graph, region.rejoin[0]
    last = graph.operators[end]
    chain = [i for i in sorted(graph.ancestors([end])) if graph.operators[i].key.path == last.key.path]
    starts: dict[int, int] = {}  # by each agreed value, the first of them to work on it
    for index in chain[-_LONGEST_FORMULA:-1]:
        for source in graph.operators[index].parents[:1]:
            if graph.matches(source) and graph.values(source).shape == graph.values(end).shape:
                starts.setdefault(source, index)
    for source, start in starts.items():
        yield end, graph.values(source), partial(_applied_from, region, start, end)


def _operand(seen: Seen) -> Values:
    return np.asarray(seen.operand and seen.operand.data)


def _applied(
    region: Region, index: int, input_of: Callable[[Seen], Values], function: Function
) -> Callable[[Rename], Edits]:
    return region.new_result(index, lambda seen: function(input_of(seen)))


def _applied_from(region: Region, start: int, end: int, function: Function) -> Callable[[Rename], Edits]:
    given: list[Values] = []

    def remember(seen: Seen) -> Values:
        given[:] = [_operand(seen)]
        return seen.value

    at_start, at_end = region.new_result(start, remember), _applied(region, end, lambda _: given[0], function)
    return lambda rename: at_start(rename) | at_end(rename)


def _first_input(call: Call) -> Values | None:
    return next(
        (leaf.data for leaf in call.inputs.values() if isinstance(leaf, Array) and leaf.inexact), None
    )


def name_of(x: Values, y: Values) -> str | None:
    # The extremes too, since a cap shows nowhere else.
    places = np.r_[np.arange(0, x.size, max(1, x.size // _SAMPLES)), x.argmin(), x.argmax()]
    x, y = x.ravel()[places].astype(np.float64), y.ravel()[places]
    gaps = {
        name: measure(Array(function(x), ""), Array(y, "")).relative for name, function in _FUNCTIONS.items()
    }
    best = min(gaps, key=gaps.__getitem__)
    return best if gaps[best] < _SAME_FUNCTION else None


def names_at(pair: CallPair) -> tuple[str, str] | None:
    """The two functions, if each side's call is a known one of its one input, and they are not the same."""
    names = []
    for call in (pair.a, pair.b):
        arrays = [*call.inputs.values(), *(call.outputs or {}).values()]
        if call.children or len(call.inputs) != 1 or len(arrays) != 2:
            return None
        x, y = (
            leaf.data if isinstance(leaf, Array) and leaf.data.dtype.kind == "f" else None for leaf in arrays
        )
        if x is None or y is None or x.shape != y.shape or not x.size:
            return None
        with np.errstate(all="ignore"):
            name = name_of(x, y)
            # The name comes from a sample, and the proof needs every element.
            if name is None or measure(Array(_FUNCTIONS[name](x), ""), Array(y, "")).relative > FLOAT64_NOISE:
                return None
        names.append(name)
    return (names[0], names[1]) if names[0] != names[1] else None


def in_words(ours: str, theirs: str) -> tuple[str, str, str]:
    return (
        "activation-variant",
        f"{{ours}} computes {ours}, {{theirs}} {theirs}",
        f"Use {ours} in {{theirs}}, or {theirs} in {{ours}}.",
    )
