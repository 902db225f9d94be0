"""Kernels that run natively in a float64 run. Their rounding must not cover for the model around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from stillsame.comparison.by_name import undo
from stillsame.comparison.by_name.attributes import blame_order, smallest_cure
from stillsame.comparison.by_name.experiment import Experiment, reference_values
from stillsame.comparison.by_value.slips import activation
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK, NoiseBudget, roots
from stillsame.core.run import CallPair, Island, Run
from stillsame.core.runner import Edits
from stillsame.core.state import AttributePair
from stillsame.core.values import Array, unit_roundoff, within
from stillsame.wording import listing, scientific

# Undoing a slip leaves the gap as it is, or narrows it. Undoing half of a rewrite widens it.
_MOST_WORSENING = 1.5


def islands_of(*runs: Run) -> list[Island]:
    return sorted({island for run in runs for island in run.arithmetic.islands})


def island_unit(*runs: Run) -> float:
    """One rounding in the narrowest of their kernels, and at least one of a float32."""
    return max([FLOAT32_UNIT, *(unit_roundoff(island.dtype) for island in islands_of(*runs))])


def in_words(*runs: Run) -> str:
    kernels = listing(dict.fromkeys(f"{island.name} ({island.dtype})" for island in islands_of(*runs)), 4)
    return f"These kernels cannot run in float64, and their rounding explains the remaining gap: {kernels}."


def change_beside_islands(
    experiment: Experiment, rerounding: Callable[[], NoiseBudget]
) -> tuple[Fault | None, list[str]]:
    """For outputs within the kernels' rounding: a fault that hides there, or else notes.

    The experiment allows for float64's own noise alone. `rerounding` measures, with no slack, how far the
    outputs move when the kernels only round otherwise.
    """
    notes = [in_words(experiment.reference, experiment.start)]
    if fault := _other_values(experiment, rerounding):
        return fault, []
    fault, large = _other_code(
        experiment, ROUNDING_SLACK * island_unit(experiment.reference, experiment.start)
    )
    if large:
        notes.append(f"On equal inputs {listing(large, 3)} gave different results, to no effect beyond that.")
    return fault, [] if fault else notes


def cause_beside_islands(
    experiment: Experiment, rerounding: Callable[[], NoiseBudget], allowed: NoiseBudget
) -> Fault | None:
    """For outputs beyond what is `allowed`: a fault whose undoing brings them within it.

    At its own layer it may be smaller than the rounding that earlier kernels left. It then first shows in a
    later layer, which must not get the blame.
    """
    fault = _other_values(experiment, rerounding) or _other_code(experiment, math.inf)[0]
    if fault is None or not fault.confirmed:
        return None
    places = [] if fault.attributes else [fault.where, *fault.also_at]
    calls = (pair for pair in experiment.aligned(experiment.start).walk() if pair.a.key.path in places)
    swap = {pair.b.key: reference_values(pair, "outputs") for pair in calls}
    undone = experiment.run(Edits(tuple(fault.attributes), swap=swap))
    return None if allowed.differ(roots(experiment.reference, undone)) else fault


def _other_values(experiment: Experiment, rerounding: Callable[[], NoiseBudget]) -> Fault | None:
    """Weights and numbers that differ are put into one side, by choice one that has no kernel."""
    if any(map(_is_one_sided_weight, experiment.differences)):
        return None
    pairs = sorted(filter(_holds_numbers, experiment.differences), key=lambda p: blame_order(p.attribute))
    into_a = not experiment.reference.arithmetic.islands
    side, own, other = (
        (experiment.a, experiment.reference, experiment.start)
        if into_a
        else (experiment.b, experiment.start, experiment.reference)
    )

    def with_values(some: list[AttributePair]) -> Run:
        edits = Edits(tuple(AttributePair(p.b, p.a) if into_a else p for p in some))
        return side.run(replace(experiment.plan, layers=False, edits=edits))

    if not pairs or (edited := with_values(pairs)).failure:
        return None
    noise = experiment.noise
    if noise.largest(roots(other, edited)) > _MOST_WORSENING * noise.largest(roots(other, own)):
        return None
    if own.arithmetic.islands and len({pair.attribute.module for pair in pairs}) > 1:
        noise = rerounding()  # they may make up for one another, and still change what is rounded
    if not noise.differ(roots(own, edited)):
        return None

    def cures(some: list[AttributePair]) -> bool:
        rest = [pair for pair in pairs if pair not in some]
        return not rest or not noise.differ(roots(own, with_values(rest)))

    guilty = smallest_cure(pairs, cures)
    where, *also_at = (pair.attribute.path for pair in guilty)
    calls = experiment.aligned(experiment.start).walk()
    call = [pair for pair in calls if within(guilty[0].attribute.module, pair.a.key.path)][-1]
    return Fault("state", where, call, attributes=guilty, also_at=also_at, confirmed=True)


def _is_one_sided_weight(pair: AttributePair) -> bool:
    """As after merging an adapter, which rounds the weights that are left."""
    return pair.attribute.saved and not (pair.a and pair.b)


def _holds_numbers(pair: AttributePair) -> bool:
    """Not a flag or a block size, which may only pick another kernel."""
    trees = [held.read(None) for held in (pair.a, pair.b) if held and held.role != "method"]
    return len(trees) == 2 and all(
        tree and all(isinstance(leaf, Array) and leaf.inexact for leaf in tree.values()) for tree in trees
    )


def _other_code(experiment: Experiment, largest_slip: float) -> tuple[Fault | None, list[str]]:
    """Layers with no kernel in them are held to float64, on equal inputs.

    A rewrite that another layer makes up for, such as permuted heads, changes a layer by far more than a
    kernel rounds. Layers whose gap is over `largest_slip` are only listed.
    """
    runs = experiment.reference, experiment.start
    places = {island.where for island in islands_of(*runs)}
    units = list(_without_islands(experiment.aligned(experiment.start), places))
    feed = Edits(feed={pair.b.key: reference_values(pair, "inputs") for pair in units})
    if not units or (fed := experiment.run(feed)).failure:
        return None, []
    large, differing = [], _differing(experiment, fed, feed)
    for unit in differing:
        suspect = next(experiment.suspects(unit, set()))
        inside = [p for p in experiment.differences if within(p.attribute.module, suspect.a.key.path)]
        if (gap := experiment.noise.largest(unit)) > largest_slip:
            large.append(f"{unit.a.key.path} ({scientific(gap)})")
        elif not any(pair.attribute.saved for pair in inside) and _reaches_outputs(experiment, unit):
            return _fault_at(experiment, suspect, differing, feed), []
    return None, large


def _without_islands(pair: CallPair, places: set[str]) -> Iterator[CallPair]:
    for child in pair.children:
        if any(call.key.path in places for side in (child.a, child.b) for call in side.walk()):
            yield from _without_islands(child, places)
        else:
            yield child


def _differing(experiment: Experiment, run: Run, feed: Edits) -> list[CallPair]:
    fed = (pair for pair in experiment.aligned(run).walk() if pair.b.key in feed.feed)
    return [pair for pair in fed if experiment.noise.differ(pair) and not experiment.other_inputs(pair)]


def _reaches_outputs(experiment: Experiment, unit: CallPair) -> bool:
    """A later norm removes a scale, for one. That shows only if `a` has no kernel."""
    if experiment.reference.arithmetic.islands:
        return True
    swap = Edits(swap={unit.a.key: reference_values(CallPair(unit.b, unit.a, []), "outputs")})
    swapped = experiment.a.run(replace(experiment.plan, edits=swap))
    return experiment.noise.differ(roots(experiment.reference, swapped))


def _fault_at(experiment: Experiment, suspect: CallPair, differing: list[CallPair], feed: Edits) -> Fault:
    """Confirmed if, with it undone, no other layer differs on equal inputs."""
    if undoing := undo.transplant(experiment, suspect, feed):
        fault, run, undone = undoing.fault, undoing.run, set()
    else:
        suspects = (next(experiment.suspects(unit, set())) for unit in differing)
        places = [pair for pair in suspects if pair is suspect or undo.are_twins(pair, suspect)]
        swap = {pair.b.key: reference_values(pair, "outputs") for pair in places}
        where, *also_at = dict.fromkeys(pair.a.key.path for pair in (suspect, *places))
        fault = Fault("code", where, suspect, also_at=also_at)
        if functions := activation.names_at(suspect):
            fault.nature, fault.explanation = "port", activation.in_words(*functions[::-1])
        run, undone = experiment.run(feed | Edits(swap=swap)), set(swap)
    left = [unit for unit in _differing(experiment, run, feed) if unit.b.key not in undone]
    fault.confirmed, fault.input_equal = not (run.failure or left), experiment.inputs_equal(suspect)
    fault.evidence["layer_gap"] = experiment.noise.largest(suspect)
    return fault
