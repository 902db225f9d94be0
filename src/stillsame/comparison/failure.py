"""One of two models raises: which of its attributes is behind that?"""

from __future__ import annotations

from dataclasses import replace

from stillsame.comparison.by_name.attributes import blame_order, differing_attributes, smallest_cure
from stillsame.comparison.fault import Fault
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.run import Failure
from stillsame.core.runner import NATIVE, Edits, Plan
from stillsame.core.values import within


def failure_fault(failure: Failure, failing: Side, sound: Side | None, plan: Plan = NATIVE) -> Fault:
    fault = Fault("raises", failure.where, failure=failure)
    if failure.is_about_indices:
        counted = failing.run(replace(plan, bounds="check")).failure
        if counted is not None and counted.evidence:
            fault.failure, fault.evidence = counted, dict(counted.evidence)
            fault.confirmed = failing.run(replace(plan, bounds="mend")).failure is None
            return fault
    if sound is not None:
        differences = differing_attributes(state_of(sound.runner), state_of(failing.runner))
        differences.sort(
            key=lambda p: (not within(p.attribute.module, failure.where or ""), blame_order(p.attribute))
        )
        fault.attributes = smallest_cure(
            differences, lambda some: not failing.run(replace(plan, edits=Edits(tuple(some)))).failure
        )
        if fault.attributes:
            fault.where, fault.confirmed = fault.attributes[0].attribute.path, True
    return fault
