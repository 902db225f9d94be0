"""Collects the clues to a fault from the runs that located it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.by_value.pool import is_informative
from stillsame.comparison.clues import constants, lines, steps
from stillsame.comparison.clues.relate import relation_between
from stillsame.comparison.clues.relation import Relation
from stillsame.comparison.clues.scales import line_in_words
from stillsame.comparison.clues.words import Clue, Clues
from stillsame.comparison.fault import Fault
from stillsame.core.run import Call, CallPair, Operator
from stillsame.core.values import Array

_MOST_ARRAYS = 2
# More layers than this between two agreements are a stretch of the model, and no one place.
_MOST_LAYERS = 8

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
                found = _source_lines(experiment, call) or fault.clues.lines or _lines_of(own)
                fault.clues = replace(fault.clues, lines=found)
        fault.operators = None  # their values are large


def _at_named_layer(experiment: Experiment, call: CallPair, reached: CallPair | None, logs: Logs) -> Clues:
    relations = (_relation(experiment, x, y) for x, y in _differing_arrays(experiment, call, reached))
    relation = next(filter(None, itertools.islice(relations, _MOST_ARRAYS)), None)
    found = _steps_in(experiment, call, reached, logs)
    layers = {side: {inner.key.path for inner in getattr(call, side).walk()} for side in "ab"}
    return Clues(
        "that input" if reached else "the result",
        relation,
        _behind_offsets(experiment, relation, layers),
        found,
        _source_lines(experiment, call) or _lines_of(found),
    )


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


def _own_operators(
    log: list[Operator], call: CallPair, reached: CallPair | None, side: str
) -> list[Operator]:
    """Those of its own code and of layers with no namesake, up to the layer that gets other inputs."""

    def keys(pair: CallPair) -> set[tuple[str, int]]:
        top: Call = getattr(pair, side)
        return {inner.key for inner in top.walk()}

    own, end = keys(call).difference(*map(keys, call.children)), keys(reached) if reached else set()
    before = itertools.takewhile(lambda op: (op.key.path, op.occurrence) not in end, log)
    return [op for op in before if (op.key.path, op.occurrence) in own]


def _source_lines(experiment: Experiment, call: CallPair) -> lines.Lines | None:
    code = (state.code(call.a.key.path, "forward") for state in experiment.states)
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
    layers = {side: {op.key.path for op in own} for side, own in zip("ab", fault.operators, strict=True)}
    if misfit := _other_weights(experiment, fault.side or "a", layers):
        return Clues(weights=misfit)
    relation = None
    if fault.sample is not None:
        relation = _relation(experiment, Array(fault.sample.a, ""), Array(fault.sample.b, ""))
    near = {side: own for side, own in layers.items() if len(own) <= _MOST_LAYERS}
    clues = Clues("the result", relation, _behind_offsets(experiment, relation, near))
    if by_layers:
        return clues
    found = steps.compared(*fault.operators, one_library=_is_one_library(experiment))
    # A mask that both sides build proves nothing by its values, so it is listed for one side alone.
    a, b = ([op for op in own if is_informative(op.value)] for own in found.only)
    found = replace(found, only=(a, b))
    # Two ways to write a layer differ in their operators anyway.
    if not found or (not found.arguments and relation and (relation.how != "part" or all(found.only))):
        return clues
    return replace(clues, steps=found, lines=_lines_of(found))


def _other_weights(experiment: Experiment, side: str, layers: dict[str, set[str]]) -> Clue | None:
    """Across several layers one may have been folded into another, and then its weights differ rightly."""
    index, runners = "ab".index(side), (experiment.a.runner, experiment.b.runner)
    if len(layers[side]) > 1 or (len(layers["ba"[index]]) > 1 and not runners[1 - index].info.exported):
        return None
    if not (ours := constants.tensors_in(experiment.states[index], layers[side])):
        return None
    theirs = constants.all_tensors(runners[1 - index], experiment.states[1 - index])
    return constants.misfit(ours, theirs, constants.rounding_between(*runners), side)


def _behind_offsets(
    experiment: Experiment, relation: Relation | None, layers: dict[str, set[str]]
) -> Clue | None:
    """The bias, in these layers of each side, that the offsets are a multiple of."""
    if relation is None or relation.offsets is None:
        return None
    for side, paths in layers.items():
        tensors = constants.tensors_in(experiment.states["ab".index(side)], paths)
        for name, times in constants.behind_offsets(relation, tensors):
            larger = f"larger by {abs(times):.7g} in {'{b}' if times > 0 else '{a}'}"
            return Clue(
                f"the offsets are {line_in_words(times, 0, name)} of {{{side}}}",
                f"Give that bias one factor on both sides: it is now {larger}.",
            )
    return None
