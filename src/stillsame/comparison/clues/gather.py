"""Collects the clues to a fault from the runs that located it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.by_value.pool import is_informative
from stillsame.comparison.clues import lines, steps
from stillsame.comparison.clues.relate import relation_between
from stillsame.comparison.clues.relation import Relation
from stillsame.comparison.clues.weights import Weights
from stillsame.comparison.clues.words import Clues
from stillsame.comparison.fault import Fault
from stillsame.core.run import INPUT, CallKey, CallPair, Operator
from stillsame.core.values import Array

_MOST_ARRAYS = 2

Logs = Mapping[str, list[Operator]]


def add_clues(experiment: Experiment, faults: list[Fault], logs: Logs, *, by_layers: bool) -> None:
    """`logs`: by side, every operator that it ran. `by_layers`: a fault's `operators` are whole layers."""
    pairs = reversed(list(experiment.aligned(experiment.start).walk()))
    namesakes = {pair.a.key.path: pair for pair in pairs}
    for fault in faults:
        if fault.nature == "code" and fault.call is not None:
            fault.clues = _at_named_layer(experiment, fault.call, fault.reached, logs)
        elif fault.explanation is not None:
            fault.clues = _between_equal_values(experiment, fault, by_layers=by_layers)
            if call := namesakes.get(fault.where or ""):
                # At the top level of a port, all layers are without a namesake.
                own = _steps_in(experiment, call, fault.reached, logs) if fault.where else None
                in_layers = any(op.key.path for side in fault.operators or () for op in side)
                written = _source_lines(experiment, call) if fault.where or not in_layers else None
                found = written or fault.clues.lines or _lines_of(own)
                fault.clues = replace(fault.clues, lines=found)
        fault.operators = None  # their values are large


def _at_named_layer(experiment: Experiment, call: CallPair, reached: CallPair | None, logs: Logs) -> Clues:
    weights = Weights(experiment, {side: {key.path for key in _own_calls(call, side)} for side in "ab"})
    # Weights of one name were put in already, and did not explain it.
    is_renamed = call.a.key.path != call.b.key.path
    if reached is None and (clue := (weights.differing("a") if is_renamed else None) or weights.one_sided()):
        return Clues(weights=clue)
    relations = (_relation(experiment, x, y) for x, y in _differing_arrays(experiment, call, reached))
    relation = next(filter(None, itertools.islice(relations, _MOST_ARRAYS)), None)
    found = _steps_in(experiment, call, reached, logs)
    subject, shown = "that input" if reached else "the result", _source_lines(experiment, call)
    return Clues(subject, relation, weights.behind(relation), found, shown or _lines_of(found))


def _differing_arrays(
    experiment: Experiment, call: CallPair, reached: CallPair | None
) -> Iterator[tuple[Array, Array]]:
    a, b = (reached.a.inputs, reached.b.inputs) if reached else (call.a.outputs or {}, call.b.outputs or {})
    for excess in experiment.noise.excesses(reached or call, "inputs" if reached else "outputs"):
        x, y = a[excess.path_a], b[excess.path_b]
        if isinstance(x, Array) and isinstance(y, Array) and id(x) not in experiment.harmless:
            yield x, y


def _relation(experiment: Experiment, x: Array, y: Array) -> Relation | None:
    return relation_between(x.data, y.data, experiment.noise.padding.keep(x))


def _is_one_library(experiment: Experiment) -> bool:
    return experiment.a.runner.info.framework == experiment.b.runner.info.framework


def _steps_in(
    experiment: Experiment, call: CallPair, reached: CallPair | None, logs: Logs
) -> steps.Steps | None:
    if not (logs["a"] and logs["b"] and _is_one_library(experiment)):
        return None
    return steps.compared(
        *(_own_operators(logs[side], call, reached, side) for side in "ab"), one_library=True
    )


def _own_calls(call: CallPair, side: str) -> set[CallKey]:
    """Itself, and the layers within it that have no namesake."""
    return _calls(call, side).difference(*(_calls(child, side) for child in call.children))


def _calls(pair: CallPair, side: str) -> set[CallKey]:
    return {inner.key for inner in (pair.a if side == "a" else pair.b).walk()}


def _own_operators(
    log: list[Operator], call: CallPair, reached: CallPair | None, side: str
) -> list[Operator]:
    """Up to the layer that gets other inputs."""
    own, end = _own_calls(call, side), _calls(reached, side) if reached else set()
    before = itertools.takewhile(lambda op: (op.key.path, op.occurrence) not in end, log)
    return [op for op in before if (op.key.path, op.occurrence) in own]


def _source_lines(experiment: Experiment, call: CallPair) -> lines.Lines | None:
    a, b = experiment.states
    code = a.code(call.a.key.path, "forward"), b.code(call.b.key.path, "forward")
    return lines.differing(*map(lines.statements, code))


def _lines_of(found: steps.Steps | None) -> lines.Lines | None:
    """The lines that ran the differing operators."""
    if not found:
        return None
    a, b = (list(dict.fromkeys(op.line for op in found.operators(side) if op.line)) for side in (0, 1))
    same_text = [line.text for line in a] == [line.text for line in b]
    return None if same_text or max(len(a), len(b)) > lines.MOST_LINES else (a, b)


def _between_equal_values(experiment: Experiment, fault: Fault, *, by_layers: bool) -> Clues:
    """A cause that has a name brings no operators, and needs no clue."""
    if fault.operators is None:
        return Clues()
    layers = {
        side: {op.key.path for op in own if op.key.name != INPUT}
        for side, own in zip("ab", fault.operators, strict=True)
    }
    weights = Weights(experiment, layers)
    if clue := weights.differing(fault.side) or weights.differing_part(fault.side) or weights.one_sided():
        return Clues(weights=clue)
    relation = None
    if fault.sample is not None:
        relation = _relation(experiment, Array(fault.sample.a, ""), Array(fault.sample.b, ""))
    clues = Clues("the result", relation, weights.behind(relation))
    if by_layers:
        return clues
    layer_type = fault.call.a.layer_type if fault.call else ""
    found = steps.compared(*fault.operators, one_library=_is_one_library(experiment), layer_type=layer_type)
    # A mask that both sides build proves nothing by its values, so it is listed for one side alone.
    a, b = ([op for op in own if is_informative(op.value)] for own in found.only)
    found = replace(found, only=(a, b))
    # Two ways to write a layer differ in their operators anyway, and most relations say more.
    if not found or (not found.arguments and relation and relation.how not in ("part", "border")):
        return clues
    return replace(clues, steps=found, lines=_lines_of(found))
