"""Changes the side that has module names, one cause after another, until it computes what the other does."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import TypeVar

from stillsame.comparison.by_value import twins
from stillsame.comparison.by_value.between import ExtraSteps, placed_between, placed_by_names
from stillsame.comparison.by_value.graph import Graph, Identity, identity, measured_noise, noise_along
from stillsame.comparison.by_value.ignored_inputs import as_ignored_input
from stillsame.comparison.by_value.operands import with_other_operand
from stillsame.comparison.by_value.pool import ValueIndex, Values, is_informative
from stillsame.comparison.by_value.site import Region, Rename, Slip, same_place
from stillsame.comparison.by_value.slips import QUICK, SLIPS
from stillsame.comparison.by_value.swap import Swap, described, swaps
from stillsame.comparison.exhibits import sample_of
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import NoiseBudget, roots
from stillsame.comparison.side import Side
from stillsame.core.capabilities import AcrossFrameworks, state_of
from stillsame.core.gap import measure
from stillsame.core.progress import announce
from stillsame.core.run import Call, CallKey, CallPair, Operator, Run
from stillsame.core.runner import Edits, Plan
from stillsame.core.values import Array
from stillsame.report.exhibit import Sample
from stillsame.wording import count

T = TypeVar("T")

_MOST_ROUNDS = 8
_MOST_SITES = 4
_MOST_SWAPS = 14
_MOST_SLIPS = 40
# Guesses that fail cost a run each. Without a bound, the side with more operators costs far more.
_MOST_FAILED_GUESSES = 60
# How many operators past a change its effect is looked for.
_LOOK_AHEAD = 60


@dataclass
class _Step:
    region: Region
    slip: Slip
    swap: Swap | None = None

    @property
    def where(self) -> str:
        at = self.region.graph.operators[self.slip.at].key.path
        return at if self.slip.where is None else self.slip.where


class ValueSearch:
    def __init__(
        self, sides: dict[str, Side], named: str, plan: Plan, noise: NoiseBudget, mended: Edits
    ) -> None:
        """`named`: the side to change. `mended`: what is known to be wrong in `b` already."""
        self.named, other = named, "b" if named == "a" else "a"
        self._side, self._noise = sides[named], noise
        self._plan = replace(plan, layers=True, operators=True)
        self._other_is_exported = sides[other].runner.info.exported
        known = {"a": Edits(), "b": mended}
        self._edits = known[named]
        self._other = sides[other].run(replace(self._plan, edits=known[other]))
        start = self._side.run(replace(self._plan, edits=self._edits))
        self.logs = {named: _log_of(start), other: _log_of(self._other)}
        """By side, the operators that it runs before any change, without their values."""
        self.by_layers = start.steps is not None or self._other.steps is not None
        """One side shows values only where a layer takes or gives them."""
        self._operator_noise = self._noise_of(named, self._side, start, known[named])
        measured = self._noise_of(other, sides[other], self._other, known[other])
        self._floor = 10 * noise.floor
        self._pool = ValueIndex(
            self._other.operators, noise_along(self._other.operators, measured, 0.0), noise.padding
        )
        self._graph = self._graph_of(start)
        self._model_state = cache(partial(state_of, self._side.runner))
        self._waiting: list[tuple[_Step, list[Rename]]] = []
        """Named causes, each with the later blocks where another fault may have hidden it."""
        self._guesses_left = _MOST_FAILED_GUESSES
        self._from_other_side = partial(ValueSearch, sides, other, plan, noise, mended)

    def _noise_of(self, name: str, side: Side, run: Run, edits: Edits) -> dict[Identity, float]:
        measured: dict[Identity, float] = {}
        for plans, slack in self._noise.sources[name]:
            recording = [replace(plan, layers=True, operators=True) for plan in plans]
            one, again = (
                run if plan == self._plan else side.run(replace(plan, edits=edits)) for plan in recording
            )
            for key, gap in measured_noise(one, again, slack).items():
                measured[key] = max(measured.get(key, 0.0), gap)
        return measured

    def _graph_of(self, run: Run) -> Graph:
        return Graph(run, self._operator_noise, self._floor, self._pool)

    def _beside_other(self, run: Run) -> CallPair:
        return roots(run, self._other) if self.named == "a" else roots(self._other, run)

    def _differing_outputs(self, run: Run) -> list[str]:
        excesses = self._noise.excesses(self._beside_other(run), "outputs")
        return [excess.path_a if self.named == "a" else excess.path_b for excess in excesses]

    def faults(self) -> list[Fault]:
        """Empty if the values do not tell."""
        start, edits = self._beside_other(self._graph.run), self._edits
        found = self._own_faults()
        if self._other_is_exported:
            return as_ignored_input(found, self._side, self._other, partial(self._closes, start, edits))
        if not isinstance(self._side.runner, AcrossFrameworks) or all(map(is_proven_by_name, found)):
            return found
        # Each framework has its own operators, and a cause may be known only by those of the other.
        places = [fault for fault in found if fault.nature != "remainder"]
        theirs = self._from_other_side()._own_faults()
        if len(theirs) != len(places) or not all(map(is_proven_by_name, theirs)):
            return found
        return [
            replace(fault, where=place.where, call=place.call, also_at=place.also_at)
            for fault, place in zip(theirs, places, strict=True)
        ]

    def _closes(self, start: CallPair, edits: Edits, side: Side) -> bool:
        run = side.run(replace(self._plan, edits=edits, operators=False))
        return not run.failure and self._noise.closes(start, self._beside_other(run))

    def _own_faults(self) -> list[Fault]:
        found: list[Fault] = []
        if self._graph.run.failure or self._other.failure or not self._other.operators:
            return found
        start = self._beside_other(self._graph.run)
        for _ in range(_MOST_ROUNDS):
            outputs = self._differing_outputs(self._graph.run)
            lost = self._graph.lost(outputs) if outputs else []
            sites = [
                self._site(first, lost) for first in itertools.islice(self._graph.frontier(lost), _MOST_SITES)
            ]
            if not sites:
                break
            editable = self._side.runner.info.editable
            step = next(filter(None, (self._step_at(site, sites) for site in sites if editable)), None)
            _merge(found, self._take(step) if step else self._unproven(sites[0]))
            if step is None:
                kept = _without_guesses(found)
                return kept if len(kept) == len(found) else [*kept, Fault("remainder", None)]
            for fault in self._in_later_blocks():
                _merge(found, fault)
        order = {call.key.path: number for number, call in enumerate(self._graph.run.root.walk())}
        closed = self._noise.closes(start, self._beside_other(self._graph.run))
        for fault in found:
            fault.confirmed = closed
            fault.also_at.sort(key=lambda place: order.get(place, len(order)))
        return found if closed or not found else [*_without_guesses(found), Fault("remainder", None)]

    def unmatched_note(self) -> str | None:
        """With the causes undone: the layers whose results the other side never has."""
        graph = self._graph
        leaves = {call.key.path for call in graph.run.root.walk() if not call.children and call.key.path}
        computing = {op.key.path for i, op in enumerate(graph.operators) if graph.informative[i]} & leaves
        matched = {op.key.path for i, op in enumerate(graph.operators) if graph.matches(i)} & computing
        if not computing:
            return None
        share = f"{len(computing - matched)} of {count(len(computing), 'layer')} of {self.named}"
        return (
            f"Layers were aligned by their values: {share} had no match, being fused, folded or past a fault."
        )

    def _site(self, first: int, lost: list[int]) -> Region:
        return Region(
            self._graph, self._pool, first, lost, self._other_is_exported, self._model_state, self._rerun
        )

    def _rerun(self, edits: Edits, index: int) -> Graph | None:
        later = self._graph.operators[index + _LOOK_AHEAD : index + 2 * _LOOK_AHEAD]
        last = max(later, key=lambda operator: operator.key.path.count("."), default=None)
        until = CallKey(last.key.path, last.occurrence) if last and last.key.path else None
        run = self._side.run(replace(self._plan, edits=self._edits | edits, until=until))
        return None if run.failure else self._graph_of(run)

    def _step_at(self, region: Region, sites: list[Region]) -> _Step | None:
        announce(f"testing {self._graph.operators[region.first].key.path or 'the top level'}")
        if quick := next(
            (v for module in QUICK for v in module.slips(region) if self._mends(region, v)), None
        ):
            return _Step(region, quick)
        tried = itertools.islice(swaps(region), _MOST_SWAPS)
        swap = next((s for s in tried if self._mends(region, s.slip())), None)
        if swap is not None:
            sources = self._graph.ancestors([swap.index])
            later = (site.first for site in sites if site.first > region.first)
            if region.first not in sources and not sources.isdisjoint(later):
                return None  # the fault is in another branch, and this one is only written differently
            region.rejoin = swap.index, swap.values
        guesses = itertools.islice((v for module in SLIPS for v in module.slips(region)), _MOST_SLIPS)
        if slip := next((slip for slip in guesses if self._mends(region, slip)), None):
            return _Step(region, slip)
        if between := placed_between(region, swap):
            region.rejoin = between[1].index, between[1].values
            return _Step(region, *between)
        return _Step(region, with_other_operand(region, swap), swap) if swap else None

    def _mends(self, region: Region, slip: Slip) -> bool:
        mends = self._guesses_left > 0 and self._goes_further(region, slip)
        self._guesses_left -= not mends
        return mends

    def _goes_further(self, region: Region, slip: Slip) -> bool:
        """With the change, this side goes on to compute something that only the other side had."""
        before = self._graph
        edits = slip.edits(same_place)
        after = self._rerun(edits, max(slip.at, region.first))
        if after is None:
            return False
        if after.run.root.outputs is not None and not self._differing_outputs(after.run):
            return True
        put_in = [i for i, operator in enumerate(after.operators) if operator.key in edits.rewrites]
        trivial = before.matched_there.union(*map(after.matches, put_in))
        # A half-right guess mends a step or two, but not all the way to where the sides rejoin.
        start = region.first if region.rejoin is None or slip.measured else region.rejoin[0]
        lost = {identity(before.operators[index]) for index in before.descendants([start])}
        later = (i for i, operator in enumerate(after.operators) if identity(operator) in lost)
        return any(after.matches(i) and trivial.isdisjoint(after.matches(i)) for i in later)

    def _take(self, step: _Step) -> Fault:
        """Make the change, and make it in every later block that it mends too."""
        before, slip = self._graph, step.slip
        renames = [r for r in twins.later_twins(before, slip.at) if step.swap is None or step.swap.suits(r)]
        graph = self._with(slip, renames)
        kept = list(
            itertools.takewhile(lambda rename: graph is not None and _holds(step, graph, rename), renames)
        )
        if graph is None or len(kept) < len(renames):
            graph = self._with(slip, kept)
        assert graph is not None, "the change alone has run before"
        edits, self._edits = self._edits, self._edits | _in_all(slip, kept)
        self._graph = graph
        if step.swap is None:
            self._waiting.append((step, renames[len(kept) :]))
        path, where = before.operators[slip.at].key.path, step.where
        if step.swap is not None:
            kept = self._needed(step, [rename for rename in kept if rename(path) in step.swap.changed], edits)
        fault = self._fault(before, where, slip)
        fault.also_at = [place for rename in kept if (place := rename(where)) != where]
        changed = graph.places.get(identity(before.operators[slip.at]))
        if rejoin := step.region.rejoin or (
            changed is not None and before.informative[slip.at] and (slip.at, graph.values(changed))
        ):
            ours = Array(before.values(rejoin[0]), "")
            keep = self._noise.padding.keep(ours)
            if gap := measure(ours, Array(rejoin[1], ""), keep).relative:
                fault.evidence["layer_gap"] = gap
                fault.sample = self._sample(fault, ours.data, rejoin[1])
        return fault

    def _in_later_blocks(self) -> Iterator[Fault]:
        """Where each block has several faults, none of them shows as mended there until all are."""
        changes = [(step, rename) for step, renames in self._waiting for rename in renames]
        if len(self._waiting) < 2 or not changes:
            return
        edits = reduce(Edits.__or__, (step.slip.edits(rename) for step, rename in changes), self._edits)
        graph = self._graph_of(self._side.run(replace(self._plan, edits=edits)))
        if graph.run.failure or not all(_holds(step, graph, rename) for step, rename in changes):
            return
        self._edits, self._graph, self._waiting = edits, graph, []
        for step, rename in changes:
            yield self._fault(graph, rename(step.where), step.slip)

    def _sample(self, fault: Fault, ours: Values, theirs: Values) -> Sample:
        a, b = (Array(values, values.dtype.name) for values in self._as_a_and_b((ours, theirs)))
        return sample_of(fault.call.a.inputs if fault.call else {}, a, b)

    def _as_a_and_b(self, both: tuple[T, T]) -> tuple[T, T]:
        return both if self.named == "a" else (both[1], both[0])

    def _needed(self, step: _Step, renames: list[Rename], earlier: Edits) -> list[Rename]:
        """A result that the other side has fused away is replaced in every block, sound ones included."""
        if not renames or isinstance(step.swap, ExtraSteps):
            return renames
        alone = self._graph_of(
            self._side.run(replace(self._plan, edits=earlier | step.slip.edits(same_place)))
        )
        key, occurrence = identity(step.region.graph.operators[step.slip.at])
        places = (alone.places.get((key._replace(path=rename(key.path)), occurrence)) for rename in renames)
        return [rename for rename, place in zip(renames, places, strict=True) if place not in alone.settled]

    def _with(self, slip: Slip, renames: list[Rename]) -> Graph | None:
        run = self._side.run(replace(self._plan, edits=self._edits | _in_all(slip, renames)))
        return None if run.failure and renames else self._graph_of(run)

    def _unproven(self, region: Region) -> Fault:
        graph, pool = region.graph, region.pool
        where = graph.operators[region.first].key.path
        ours = [graph.operators[i] for i in region.window if graph.operators[i].key.path == where]
        unmatched = [i for i in region.nearby_there if i not in graph.matched_there]
        agreed = [match for i in region.last_agreed for match in graph.matches(i)]
        theirs = [
            pool.operators[i] for i in unmatched if not set(agreed).isdisjoint(pool.operators[i].parents)
        ]
        slip = placed_by_names(region, described(region.first, ours, theirs, lambda rename: Edits()), theirs)
        fault = self._fault(graph, where if slip.where is None else slip.where, slip)
        if graph.informative[region.first] and (near := region.counterparts(region.first)):
            values = graph.values(region.first)
            arranged = pool.arranged(near[0], values.shape)
            fault.evidence["layer_gap"] = measure(Array(values, ""), Array(arranged, "")).relative
            fault.sample = self._sample(fault, values, arranged)
        fault.tried = False
        return fault

    def _fault(self, graph: Graph, where: str, slip: Slip) -> Fault:
        call = next((call for call in graph.run.root.walk() if call.key.path == where), None)
        # No layer tells where in the top level's code it is.
        line = None if where or slip.operators else graph.operators[slip.at].line
        return Fault(
            "port",
            where,
            CallPair(call, call, []) if call else None,
            side="a" if self.named == "a" else "b",
            explanation=(slip.kind, slip.message + (f" ({line.place})" if line else ""), slip.fix),
            evidence=dict(slip.evidence),
            operators=slip.operators and self._as_a_and_b(slip.operators),
            input_equal=call is not None and self._has_equal_input(graph, call),
        )

    def _has_equal_input(self, graph: Graph, call: Call) -> bool:
        """Values are matched in any order. Here the other side must go on from them in this one."""
        given = next(
            (leaf for leaf in call.inputs.values() if isinstance(leaf, Array) and is_informative(leaf)), None
        )
        index = graph.maker_of(given)
        if given is None or index is None:
            return False
        operators, keep = self._pool.operators, self._noise.padding.keep(given)
        going_on = (
            op for i, op in enumerate(operators) if i not in graph.matched_there and is_informative(op.value)
        )
        matches = set(graph.matches(index))
        used = matches.intersection(parent for operator in going_on for parent in operator.parents)

        def in_order(match: int) -> bool:
            values = self._pool.values(match)
            return values.size == given.data.size and (
                measure(given, Array(values.reshape(given.data.shape), ""), keep).relative
                <= graph.noise[index] + self._pool.noise[match]
            )

        return bool(used) and not call.children and all(map(in_order, used))


def _log_of(run: Run) -> list[Operator]:
    return [replace(operator, value=None) for operator in run.operators] if run.steps is None else run.steps


def is_proven_by_name(fault: Fault) -> bool:
    return fault.confirmed and _is_named(fault)


def _without_guesses(found: list[Fault]) -> list[Fault]:
    """The gap is still open, so a difference with no name may be half undone, and show again further on."""
    vague = [fault for fault in found if not _is_named(fault)]
    return [fault for fault in found if _is_named(fault) or fault is vague[0]]


def _is_named(fault: Fault) -> bool:
    return fault.explanation is not None and fault.explanation[0] != "computation"


def _in_all(slip: Slip, renames: list[Rename]) -> Edits:
    return reduce(Edits.__or__, map(slip.edits, renames), slip.edits(same_place))


def _holds(step: _Step, graph: Graph, rename: Rename) -> bool:
    """In that block too, agreed values go in and agreed values come out."""
    before = step.region.graph

    def twin(index: int) -> int | None:
        key = before.operators[index].key
        return graph.places.get((key._replace(path=rename(key.path)), before.operators[index].occurrence))

    if step.swap is None:  # a changed branch may run other operators, so the first that is left counts
        left = next((found for found in map(twin, step.region.window) if found is not None), None)
        return left in graph.settled
    first, changed = twin(step.region.first), twin(step.slip.at)
    if first is None or changed is None or not graph.matches(changed):
        return False
    return any(graph.matches(parent) for parent in graph.operators[first].parents)


def _merge(found: list[Fault], new: Fault) -> None:
    for known in found:
        alike = twins.pattern(known.where or "") == twins.pattern(new.where or "")
        if (alike or _is_named(new)) and known.explanation == new.explanation:
            places = dict.fromkeys([*known.also_at, new.where or "", *new.also_at])
            known.also_at = [place for place in places if place != known.where]
            return
    found.append(new)
