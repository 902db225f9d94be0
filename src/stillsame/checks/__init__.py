"""The checks of `check`. Each is one file with a `run(trial)` function, named in `BATTERY`."""

from __future__ import annotations

from collections.abc import Callable

from stillsame.checks import repeat, state_dict
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial

BATTERY: dict[str, Callable[[Trial], Result]] = {
    "repeat": repeat.run,
    "state-dict": state_dict.run,
}
