"""Evidence from running two models: the measurements, and the searches that build on them."""

from __future__ import annotations

from stillsame.comparison.fault import Fault
from stillsame.comparison.live.black_boxes import BlackBoxes
from stillsame.comparison.live.formula import Float64Gap
from stillsame.comparison.live.measurements import Measurements
from stillsame.comparison.live.places import Places
from stillsame.comparison.result import Result


class LiveEvidence(Measurements):
    """The searches hold no state, and are made at each call so that no cycle keeps recorded runs alive."""

    def by_outputs_alone(self) -> Result | None:
        return BlackBoxes(self).by_outputs_alone()

    def change_within_rounding(self) -> Result | None:
        return BlackBoxes(self).change_within_rounding()

    def proven_change(self) -> Result | None:
        return Places(self).proven_change()

    def changed_formula(self) -> Result | None:
        return Float64Gap(self).change()

    def explained_change(self) -> Result | None:
        return Places(self).explained_change()

    def located_change(self) -> Result:
        return Places(self).located_change()

    def blamed(self, fault: Fault) -> Result:
        return Places(self).blamed(fault)
