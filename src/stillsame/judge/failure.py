"""One of two models raises: which of its attributes is behind that?"""

from __future__ import annotations

from dataclasses import replace

from stillsame.backends.protocol import NATIVE, Edits, Plan
from stillsame.judge.differences import blame_order, differing_slots, smallest_cure
from stillsame.judge.fault import Fault
from stillsame.judge.side import Side
from stillsame.trace.run import Failure
from stillsame.trace.values import within


def failure_fault(failure: Failure, failing: Side, sound: Side | None, plan: Plan = NATIVE) -> Fault:
    fault = Fault("raises", failure.where, failure=failure)
    if failure.is_about_indices:
        counted = failing.run(replace(plan, bounds="check")).failure
        if counted is not None and counted.evidence:
            fault.failure, fault.evidence = counted, dict(counted.evidence)
            fault.confirmed = failing.run(replace(plan, bounds="mend")).failure is None
            return fault
    if sound is not None:
        differences = differing_slots(sound.subject.census(), failing.subject.census())
        differences.sort(key=lambda p: (not within(p.slot.module, failure.where or ""), blame_order(p.slot)))
        fault.slots = smallest_cure(
            differences, lambda some: not failing.run(replace(plan, edits=Edits(tuple(some)))).failure
        )
        if fault.slots:
            fault.where, fault.confirmed = fault.slots[0].slot.path, True
    return fault
