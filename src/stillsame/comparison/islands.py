"""Kernels that run natively in a float64 run. Their rounding must not cover for the layers around them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from stillsame.comparison.by_name import undo
from stillsame.comparison.by_name.experiment import Experiment, reference_values
from stillsame.comparison.by_value.slips import activation
from stillsame.comparison.fault import Fault
from stillsame.comparison.noise import FLOAT32_UNIT, ROUNDING_SLACK, roots
from stillsame.core.run import CallPair, Island, Run
from stillsame.core.runner import Edits
from stillsame.core.values import unit_roundoff, within
from stillsame.wording import listing, scientific


def islands_of(*runs: Run) -> list[Island]:
    return sorted({island for run in runs for island in run.arithmetic.islands})


def island_unit(*runs: Run) -> float:
    """One rounding in the narrowest of their kernels, and at least one of a float32."""
    return max([FLOAT32_UNIT, *(unit_roundoff(island.dtype) for island in islands_of(*runs))])


def in_words(*runs: Run) -> str:
    kernels = listing(dict.fromkeys(f"{island.name} ({island.dtype})" for island in islands_of(*runs)), 4)
    return f"These have no float64 form, so they ran natively and their rounding was allowed for: {kernels}."


def change_beside_islands(experiment: Experiment) -> tuple[list[Fault], list[str]]:
    """For outputs within the kernels' rounding: layers with no kernel are held to float64, on equal inputs.

    A rewrite that another layer makes up for, such as permuted heads, changes a layer by far more than a
    kernel rounds. That gets a note, not a finding.
    """
    runs = experiment.reference, experiment.start
    places = {island.where for island in islands_of(*runs)}
    units = list(_without_islands(experiment.aligned(experiment.start), places))
    feed = Edits(feed={pair.b.key: reference_values(pair, "inputs") for pair in units})
    if not units or (fed := experiment.run(feed)).failure:
        return [], []
    large = []
    for unit in _differing(experiment, fed, feed):
        if (gap := experiment.noise.largest(unit)) > ROUNDING_SLACK * island_unit(*runs):
            large.append(f"{unit.a.key.path} ({scientific(gap)})")
        elif not _is_merged(experiment, unit) and _reaches_outputs(experiment, unit):
            return [_fault_in(experiment, unit, feed)], []
    words = (
        f"On equal inputs {listing(large, 3)} gave other results, yet the outputs are within that rounding."
    )
    return [], [words] if large else []


def _without_islands(pair: CallPair, places: set[str]) -> Iterator[CallPair]:
    for child in pair.children:
        if any(call.key.path in places for side in (child.a, child.b) for call in side.walk()):
            yield from _without_islands(child, places)
        else:
            yield child


def _differing(experiment: Experiment, run: Run, feed: Edits) -> list[CallPair]:
    fed = (pair for pair in experiment.aligned(run).walk() if pair.b.key in feed.feed)
    return [pair for pair in fed if experiment.noise.differ(pair) and experiment.inputs_equal(pair)]


def _is_merged(experiment: Experiment, unit: CallPair) -> bool:
    """One side has weights here that the other lacks, and merging them rounds."""
    own = (pair for pair in experiment.differences if within(pair.attribute.module, unit.a.key.path))
    return any(pair.attribute.saved and not (pair.a and pair.b) for pair in own)


def _reaches_outputs(experiment: Experiment, unit: CallPair) -> bool:
    """A softmax removes a bias of the keys, for one. That shows only if `a` has no kernel."""
    side, run, other = experiment.a, experiment.reference, CallPair(unit.b, unit.a, [])
    if run.arithmetic.islands:
        return True
    swap = Edits(swap={unit.a.key: reference_values(other, "outputs")})
    return experiment.noise.differ(roots(run, side.run(replace(experiment.plan, edits=swap))))


def _fault_in(experiment: Experiment, unit: CallPair, feed: Edits) -> Fault:
    suspect = next(experiment.suspects(unit, set()))
    if undoing := undo.transplant(experiment, suspect, feed):
        fault = undoing.fault
        fault.confirmed = not undoing.run.failure and not _differing(experiment, undoing.run, feed)
    elif functions := activation.names_at(suspect):
        fault = Fault("port", suspect.a.key.path, suspect, explanation=activation.in_words(*functions))
    else:
        fault = Fault("code", suspect.a.key.path, suspect)
    fault.input_equal = True
    fault.evidence["layer_gap"] = experiment.noise.largest(suspect)
    return fault
