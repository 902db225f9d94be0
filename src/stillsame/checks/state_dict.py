"""`state-dict`: `torch.save(model.state_dict())`, loaded into a new instance."""

from __future__ import annotations

from stillsame.checks.results import Result
from stillsame.checks.round_trip import round_trip
from stillsame.checks.trial import Trial


def run(trial: Trial) -> Result:
    return round_trip(trial, "state-dict", "torch")
