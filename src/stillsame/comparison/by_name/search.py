"""Finds each place where a difference is made, undoing one after another until none is left."""

from __future__ import annotations

import math

from stillsame.comparison.by_name import undo
from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.by_name.undo import Undoing
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import roots
from stillsame.core.progress import announce
from stillsame.core.run import ROOT, CallKey, CallPair, Run
from stillsame.core.runner import Edits

_MOST_FAULTS = 6
_MOST_SUSPECTS = 24
# Undoing one of two real faults may widen the gap a little. Undoing half of a harmless rewrite wrecks it.
_MOST_WORSENING = 2


def faults(experiment: Experiment) -> list[Fault]:
    """The faults in execution order; confirmed if, with all of them undone, the outputs agree."""
    return _Search(experiment).faults()


class _Search:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._edits = Edits()
        self._run = experiment.start
        self._undone: set[CallKey] = set()
        self._suspects_left = _MOST_SUSPECTS

    def faults(self) -> list[Fault]:
        experiment = self._experiment
        found: list[Fault] = []
        while len(found) < _MOST_FAULTS and (undoing := self._next_undoing()):
            assert undoing.fault.call is not None
            layer_gap = experiment.noise.largest(undoing.fault.call)
            undoing.fault.evidence.update({"layer_gap": layer_gap} if undoing.fault.where else {})
            undoing.fault.input_equal = experiment.inputs_equal(undoing.fault.call)
            _merge(found, undoing.fault)
            self._edits, self._run = undoing.edits, undoing.run
            self._undone |= undoing.undone
            if undoing.run.failure:
                break
        closed, proven = experiment.closes(self._run), experiment.proves(self._edits, self._run)
        for fault in found:
            fault.confirmed = proven
        found.sort(key=self._moment)
        if not closed and ROOT not in self._undone:
            found.append(Fault("remainder", None))
        return found

    def _next_undoing(self) -> Undoing | None:
        experiment = self._experiment
        tree = experiment.aligned(self._run)
        cleared: set[CallKey] = set()
        while self._suspects_left:
            suspect = next(
                (s for s in experiment.suspects(tree, self._undone) if s.b.key not in cleared), None
            )
            if suspect is None:
                return None
            self._suspects_left -= 1
            announce(f"testing {suspect.a.key.path or 'the top level'}")
            child = undo.first_misfed_child(experiment, suspect)
            if child is not None and undo.inputs_are_harmless(experiment, child, self._edits):
                experiment.harmless.update(experiment.other_inputs(child))
                continue
            undoing = (
                undo.transplant(experiment, suspect, self._edits)
                or undo.break_tie(experiment, suspect, self._edits)
                or undo.swap_result(experiment, suspect, tree, self._edits)
            )
            if suspect is tree or self._is_hidden(tree, suspect) or self._matters(undoing.run):
                closed = experiment.closes(undoing.run)
                return undoing if closed else undo.whole_checkpoint(experiment, undoing, self._edits)
            cleared.add(suspect.b.key)
        return None

    def _is_hidden(self, tree: CallPair, suspect: CallPair) -> bool:
        """Inside a call whose output is already swapped, undoing it cannot show at the model's output."""
        return any(pair.b.key in self._edits.swap and suspect in pair.walk() for pair in tree.walk())

    def _matters(self, after: Run) -> bool:
        noise, reference = self._experiment.noise, self._experiment.reference
        before = noise.largest(roots(reference, self._run))
        if after.failure or before == math.inf:
            return before == math.inf
        moved = noise.differ(roots(self._run, after)) or not noise.differ(roots(reference, after))
        return moved and noise.largest(roots(reference, after)) <= _MOST_WORSENING * before

    def _moment(self, fault: Fault) -> int:
        """When the difference first shows: on entering a misfed child, else on leaving the call."""
        assert fault.call is not None
        calls = list(self._experiment.reference.root.walk())
        if fault.reached is not None:
            return 2 * calls.index(fault.reached.a)
        return 2 * (calls.index(fault.call.a) + sum(1 for _ in fault.call.a.walk())) - 1


def _merge(found: list[Fault], new: Fault) -> None:
    """A module that is called twice, or a twin that another fault hid, is not a new fault."""
    for known in found:
        if known.nature == new.nature != "state" and _same_code(known, new):
            places = [*known.also_at, new.where or "", *new.also_at]
            known.also_at = [place for place in dict.fromkeys(places) if place != known.where]
            return
    found.append(new)


def _same_code(x: Fault, y: Fault) -> bool:
    assert x.call is not None and y.call is not None
    return x.where == y.where or undo.are_twins(x.call, y.call)
